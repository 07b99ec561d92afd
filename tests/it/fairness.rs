//! No job or route makes another wait, and none costs more as its backlog grows.

use std::time::Duration;

use crate::support::*;

on_every_database!(two_masters_share_one_rate);

/// Rows from this id on are the other job's.
const OTHER: i64 = 1_000_000;

/// Adds a job `other` that polls a table of its own, and shares the gateway.
fn add_other_job(world: &World) {
    world
        .source
        .run("CREATE TABLE other_request (id BIGINT PRIMARY KEY, phone VARCHAR(20))");
    world.set("jobs.other", "gateway = 'main'\npoll_interval = '20ms'");
    world.set(
        "jobs.other.source",
        &format!("url = '{}'\ntable = 'other_request'", world.source.url),
    );
}

fn insert_other(world: &World, ids: std::ops::Range<i64>) {
    let rows: Vec<_> = ids.map(|id| format!("({}, '010')", OTHER + id)).collect();
    world.source.run(&format!(
        "INSERT INTO other_request VALUES {}",
        rows.join(",")
    ));
}

/// Has the other job send one message, and returns how many requests went out before it meanwhile.
fn requests_before_other(world: &World, id: i64) -> usize {
    insert_other(world, id..id + 1);
    let before = world.gateway.count();
    let position = || {
        world
            .gateway
            .requests()
            .iter()
            .position(|request| request.id() == OTHER + id)
    };
    until("the other job's message is sent", || position().is_some());
    position().unwrap().saturating_sub(before)
}

#[test]
fn one_message_does_not_wait_for_another_jobs_campaign() {
    for (job, gateway) in [
        ("schedule = '* * * * * *'", ""),
        ("", "rate = 100"),
        ("", "on_unknown = 'hold'"),
    ] {
        let world = World::new(Kind::Sqlite);
        world.job_is(job);
        world.gateway_is(gateway);
        world.gateway.delay(50);
        world.insert(1..=12_000);
        add_other_job(&world);
        let _daemon = world.serve();
        world.gateway.await_count(50);
        // The gateway takes at most 160 requests a second, and the machine may be busy.
        let fewest = (0..5)
            .map(|id| requests_before_other(&world, id))
            .min()
            .unwrap();
        assert!(fewest < 40, "{job}{gateway}: {fewest}");
    }
}

#[test]
fn a_job_whose_messages_all_fail_does_not_stop_another() {
    for status in [401, 502] {
        let world = World::new(Kind::Sqlite);
        world
            .gateway
            .answer(move |request| Answer::status(if request.id() < OTHER { status } else { 200 }));
        world.gateway.answer_checks(502);
        world.insert(1..=500);
        add_other_job(&world);
        let daemon = world.serve();
        daemon.await_log("is not taking messages");
        for id in 0..20 {
            requests_before_other(&world, id);
        }
        // Each of the twenty would have had to wait for a probe, or for a minute of health checks.
        let failed = world
            .gateway
            .requests()
            .iter()
            .filter(|request| request.id() < OTHER)
            .count();
        assert!(
            failed + world.gateway.checks().len() < 40,
            "{status}: {failed}"
        );
        assert_has(&world.run("status other", 0), &["other"]);
        assert!(!world.run("status other", 0).contains("failing"));
    }
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn a_locked_table_stops_no_other_job() {
    let world = World::new(Kind::Postgres);
    world.job_is("schedule = '* * * * * *'");
    world.gateway.delay(50);
    world.insert(1..=12_000);
    add_other_job(&world);
    let _daemon = world.serve();
    world.gateway.await_count(50);
    let locker = world.source.another();
    locker.run("BEGIN; LOCK send_request");
    until("the campaign waits for the lock", || {
        world
            .source
            .has("pg_locks WHERE NOT granted AND relation = 'send_request'::regclass")
    });
    for id in 0..5 {
        requests_before_other(&world, id);
    }
    // Its statement would have been given up after 8 s, and the lock is still there.
    assert!(
        world
            .source
            .has("pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation'")
    );
    assert!(world.gateway.count() < 12_000);
}

fn two_masters_share_one_rate(kind: Kind) {
    let world = World::new(kind);
    world.gateway_is("rate = 50");
    add_other_job(&world);
    world.run("run-job pitch", 0);
    world.insert(1..=75);
    insert_other(&world, 0..75);
    for mut run in [world.spawn("run-job pitch"), world.spawn("run-job other")] {
        run.exits(0);
    }
    let requests = world.gateway.requests();
    let took = requests[149].arrived - requests[0].arrived;
    assert!(took > Duration::from_millis(2700), "{took:?}");
}

#[test]
fn a_slow_route_does_not_slow_the_others() {
    for command in ["run-job pitch", "serve"] {
        let world = World::new(Kind::Sqlite);
        let slow = world.add_gateway("slow");
        world.set("gateways.slow", "rate = 20");
        world.job_is("route = \"{{ 'slow' if id is even else 'main' }}\"");
        world.insert(1..=4000);
        let _run = world.spawn(command);
        world.gateway.await_count(2000);
        assert!(slow.count() < 500, "{command}: {}", slow.count());
        world.gateway.assert_once((1..=4000).step_by(2));
        until("only a few of the slow rows are queued", || {
            let queued = world
                .repository
                .rows("SELECT SUM(unsettled) FROM pitcher_chunk");
            queued[0].parse().unwrap_or(0) < 200
        });
        assert!(slow.count() < 1000, "{command}: {}", slow.count());
    }
}

#[test]
fn a_route_that_fell_behind_still_gets_each_of_its_rows_once() {
    let world = World::new(Kind::Sqlite);
    let slow = world.add_gateway("slow");
    world.set("gateways.slow", "rate = 300");
    world.job_is("route = \"{{ 'slow' if id % 3 == 0 else 'main' }}\"");
    world.insert(1..=3000);
    world.run("run-job pitch", 0);
    slow.assert_once((3..=3000).step_by(3));
    assert_eq!((world.gateway.count(), world.waiting()), (2000, 0));
}

#[test]
fn a_run_over_the_whole_table_takes_no_more_memory_for_more_rows() {
    let peak = |rows: i64| {
        let world = World::new(Kind::Sqlite);
        world.gateway_is("batch = 1000\nbody = { id = '{{ id | tojson }}' }");
        world.job_is("save_results = false");
        world.source.run(&format!(
            "DROP TABLE send_request; CREATE TABLE send_request (id TEXT PRIMARY KEY); \
             WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {rows}) \
             INSERT INTO send_request SELECT printf('%0200d', i) FROM n"
        ));
        let mut run = world.spawn("run-job pitch day=1");
        let mut peak = 0.0_f64;
        until("the run ends", || {
            peak = peak.max(peak_megabytes(run.pid()));
            !run.is_running()
        });
        run.exits(0);
        peak
    };
    // The keys of the further rows alone would take 25 MB.
    let (small, large) = (peak(40_000), peak(140_000));
    assert!(large < small + 15.0, "{small} MB, then {large} MB");
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn costly_polls_are_spaced_out_and_the_log_names_an_index() {
    let world = World::new(Kind::Postgres);
    // The function stands for a scan of millions of marked rows, and counts the scans.
    world.source.run(
        "ALTER TABLE send_request ADD state INT DEFAULT 1; CREATE SEQUENCE scans; \
         CREATE FUNCTION slowly(state INT) RETURNS INT LANGUAGE sql AS \
         'SELECT state FROM nextval(''scans''), pg_sleep(0.2)'",
    );
    world.insert([1]);
    world.source_is("where = 'slowly(state) = 0'");
    let daemon = world.serve();
    daemon.await_log("to spare the database");
    assert_has(&daemon.log(), &["CREATE INDEX", "state"]);
    let scans = || {
        world.source.rows("SELECT last_value FROM scans")[0]
            .parse::<u32>()
            .unwrap()
    };
    let (before, started) = (scans(), std::time::Instant::now());
    until("there have been three more polls", || scans() >= before + 3);
    assert!(
        started.elapsed() > Duration::from_millis(1800),
        "{:?}",
        started.elapsed()
    );
}
