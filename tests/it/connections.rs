//! All the jobs of a process share a few connections and threads, and none can take them all.

use crate::support::*;

on_servers!(
    two_hundred_relays_share_ten_connections,
    slow_steps_and_a_locked_table_leave_connections_for_other_jobs,
    a_locked_lease_costs_no_other_job_its_own,
    sources_in_different_zones_share_connections,
);

fn insert_one(world: &World, job: usize) {
    world.source.run(&format!(
        "INSERT INTO job{job} (id, phone, msg) VALUES ({job}, '01000000000', 'hello')"
    ));
}

fn two_hundred_relays_share_ten_connections(kind: Kind) {
    let world = World::new(kind);
    world.unset("repository", "lease");
    world.add_relays(199);
    let [mut master, standby] = ["is master", "standing by"].map(|line| {
        let node = world.spawn("serve");
        until("every job has started", || {
            assert!(node.connections_to(&world.source) <= 10);
            node.log().matches(line).count() >= 200
        });
        assert!(node.threads() <= 250, "{} threads", node.threads());
        node
    });
    until("every standby is seen", || {
        world
            .repository
            .count("pitcher_node WHERE role = 'standby'")
            == 200
    });
    master.stop();
    (1..200).for_each(|job| insert_one(&world, job));
    world.insert([200]);
    until("every job has sent", || {
        assert!(standby.connections_to(&world.source) <= 10);
        world.repository.count("pitcher_result") == 200
    });
    world.gateway.assert_once(1..=200);
}

fn slow_steps_and_a_locked_table_leave_connections_for_other_jobs(kind: Kind) {
    let world = World::new(kind);
    world.add_relays(1);
    // The smaller value holds.
    world.set("repository", "max_connections = 20");
    world.source_is("max_connections = 7");
    let sleep = kind.pick("", "SELECT pg_sleep(600)", "SELECT SLEEP(600)");
    for number in 0..8 {
        world.set(
            &format!("jobs.slow{number}"),
            &format!("schedule = '* * * * * *'\ntimezone = 'UTC'\nsteps = [{{ name = 'wait', sql = '{sleep}' }}]"),
        );
    }
    world.set("jobs.job1", "poll_interval = '50ms'");
    let mut daemon = world.serve();
    until("every step has started", || {
        let started = "SELECT 1 FROM BATCH_STEP_EXECUTION WHERE STEP_NAME = 'wait'";
        (world.repository.try_rows(started)).is_ok_and(|rows| rows.len() >= 8)
    });
    until("both relays have started", || {
        daemon.log().matches("is master").count() >= 10
    });
    let application = world.source.another();
    application.run(kind.pick("", "BEGIN; LOCK TABLE job1", "LOCK TABLES job1 WRITE"));
    for id in 1..=5 {
        world.insert([id]);
        world.await_drained();
        assert!(daemon.connections_to(&world.source) <= 7);
    }
    world.gateway.assert_once(1..=5);
    drop(application);
    daemon.stop();
}

fn a_locked_lease_costs_no_other_job_its_own(kind: Kind) {
    let world = World::new(kind);
    world.add_relays(2);
    let daemon = world.serve();
    until("every job has started", || {
        daemon.log().matches("is master").count() >= 3
    });
    let stuck = world.repository.another();
    stuck.run("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED");
    stuck.run("BEGIN");
    stuck.rows("SELECT 1 FROM pitcher_lease WHERE job_name = 'job1' FOR UPDATE");
    let expiry =
        stuck.rows("SELECT expires_ms FROM pitcher_node WHERE job_name = 'job2' FOR UPDATE");
    let renewed = format!(
        "pitcher_node WHERE job_name = 'pitch' AND seen_ms > {}",
        expiry[0]
    );
    until("the third lease outlives the locked ones", || {
        world.repository.has(&renewed)
    });
    world.insert(1..=3);
    world.await_drained();
    stuck.run("COMMIT");
    for job in [1, 2] {
        let renewed = renewed.replace("'pitch'", &format!("'job{job}'"));
        until("the locked lease is renewed again", || {
            world.repository.has(&renewed)
        });
    }
    assert!(!daemon.log().contains("took over"));
}

fn sources_in_different_zones_share_connections(kind: Kind) {
    let world = World::new(kind);
    world.add_relays(6);
    world.set("repository", "max_connections = 5");
    let offset = kind.pick(
        "",
        "extract(timezone_hour FROM now())",
        "TIMESTAMPDIFF(HOUR, UTC_TIMESTAMP(), NOW())",
    );
    // Each job sees its row only in a session that has its own zone, and else sees a wrong one.
    for job in 1..=6 {
        world.set(&format!("jobs.job{job}"), "poll_interval = '50ms'");
        world.set(
            &format!("jobs.job{job}.source"),
            &format!("timezone = 'Etc/GMT-{job}'\nwhere = '(id = {job}) = ({offset} = {job})'"),
        );
        insert_one(&world, job);
        world
            .source
            .run(&format!("INSERT INTO job{job} (id) VALUES (100)"));
    }
    let daemon = world.serve();
    until("every job has sent", || {
        assert!(daemon.connections_to(&world.source) <= 5);
        world.repository.count("pitcher_result") >= 6
    });
    world.await_poll();
    world.gateway.assert_once(1..=6);
}

#[test]
fn too_few_or_too_many_connections_are_refused() {
    let world = World::new(Kind::Sqlite);
    world.source_is("max_connections = 4");
    assert_has(
        &world.run("check", 2),
        &["max_connections", "at least 5", "renews the leases"],
    );
    for wrong in ["4294967296", "501", "-1", "5.5"] {
        world.source_is(&format!("max_connections = {wrong}"));
        assert_has(&world.run("check", 2), &["a whole number from 5 to 500"]);
    }
    world.source_is("max_connections = '10'");
    world.run("check", 0);
}
