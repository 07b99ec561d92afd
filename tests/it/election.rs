//! Two nodes, one master.

use std::time::{Duration, Instant};

use crate::support::*;

on_every_database!(
    e4_a_standby_takes_over_from_a_killed_master,
    a_clean_stop_hands_over_without_waiting_for_the_lease,
    e2_a_frozen_master_that_wakes_does_nothing_more,
    a_second_repository_on_the_same_table_is_refused,
);
on_servers!(
    e1_a_node_with_a_wrong_clock_does_not_take_a_live_lease,
    e2_a_master_frozen_inside_a_transaction_does_not_block_its_successor,
    e3_the_lease_outlives_its_connections,
);

/// Returns whether any session in the database is waiting for a table's lock.
fn waits_for_a_lock(db: &Db) -> bool {
    if db.kind == Kind::Postgres {
        return db.has(
            "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'",
        );
    }
    // MySQL cannot read information_schema.processlist while a statement has binary data.
    let name = db.rows("SELECT DATABASE()").remove(0);
    let sessions = db.rows("SHOW PROCESSLIST");
    sessions
        .iter()
        .any(|session| session.contains(&name) && session.contains("Waiting for table"))
}

fn roles(world: &World) -> Vec<String> {
    world
        .repository
        .rows("SELECT role, pid FROM pitcher_node ORDER BY role")
}

fn two_nodes(world: &World) -> (Process, Process) {
    let (master, standby) = (world.serve(), world.serve());
    let expected = [
        format!("master|{}", master.pid()),
        format!("standby|{}", standby.pid()),
    ];
    until("both nodes show their role", || roles(world) == expected);
    (master, standby)
}

fn e4_a_standby_takes_over_from_a_killed_master(kind: Kind) {
    let world = World::new(kind);
    let (mut master, standby) = two_nodes(&world);
    world.gateway.delay(20);
    world.insert(1..=600);
    world.gateway.await_count(100);
    master.kill();
    world.await_drained();
    // Only what was in flight, and what eight senders finish in 50 ms, may be repeated.
    assert!(world.gateway.repeats(1..=600) <= 8 + 24);
    assert_eq!(
        (roles(&world), world.results()),
        (
            vec![format!("master|{}", standby.pid())],
            vec!["SENT|600".to_owned()]
        )
    );
}

fn a_clean_stop_hands_over_without_waiting_for_the_lease(kind: Kind) {
    let world = World::new(kind);
    world.set("repository", "lease = '1h'");
    let (mut master, _standby) = two_nodes(&world);
    world.gateway.delay(20);
    world.insert(1..=600);
    world.gateway.await_count(100);
    master.stop();
    world.await_drained();
    world.assert_delivered(1..=600);
    assert!(world.executions().contains(&"STOPPED".to_owned()));
}

fn e2_a_frozen_master_that_wakes_does_nothing_more(kind: Kind) {
    let world = World::new(kind);
    world.gateway_is("timeout = '60s'");
    let (master, _standby) = two_nodes(&world);
    let gate = world.gateway.stall();
    world.insert(1..=30);
    world.gateway.await_count(8);
    // A process frozen inside a SQLite write would lock the file for everyone.
    world
        .repository
        .run(kind.pick("BEGIN IMMEDIATE", "BEGIN", "BEGIN"));
    master.freeze();
    world.repository.run("COMMIT");
    gate.set(1);
    world.await_drained();
    assert_eq!(world.gateway.repeats(1..=30), 8);

    // The same rows are inserted again. The old master has answers for eight of them, and must not
    // delete them.
    world
        .gateway
        .answer_all(Answer::status(503).header("Retry-After", "200"));
    world.insert(1..=30);
    until("the new master is told to wait", || {
        world.gateway.count() > 38
    });
    master.signal(Signal::SIGCONT);
    master.await_log("standing by");
    let old_ids = world
        .repository
        .rows("SELECT message_id FROM pitcher_result");
    assert!(
        world.gateway.requests()[38..]
            .iter()
            .all(|request| !old_ids.contains(&request.headers["idempotency-key"]))
    );
    assert_eq!((world.waiting(), old_ids.len()), (30, 30));
    until("the old master is a standby", || {
        roles(&world).get(1) == Some(&format!("standby|{}", master.pid()))
    });
}

fn e2_a_master_frozen_inside_a_transaction_does_not_block_its_successor(kind: Kind) {
    let world = World::new(kind);
    let (master, standby) = two_nodes(&world);
    let locker = world.repository.another();
    let gate = world.gateway.stall();
    world.insert(1..=5);
    world.gateway.await_count(5);
    locker.run(kind.pick(
        "",
        "BEGIN; LOCK pitcher_journal",
        "LOCK TABLES pitcher_journal WRITE",
    ));
    gate.set(1);
    until("the master waits for the journal", || {
        waits_for_a_lock(&world.repository)
    });
    master.freeze();
    locker.run(kind.pick("", "COMMIT", "UNLOCK TABLES"));
    standby.await_log("this node is master");
    world.await_drained();
    master.signal(Signal::SIGCONT);
    master.await_log("standing by");
    assert!(world.gateway.repeats(1..=5) <= 5);
    assert_eq!(world.results(), ["SENT|5"]);
}

fn e1_a_node_with_a_wrong_clock_does_not_take_a_live_lease(kind: Kind) {
    let world = World::new(kind);
    let master = world.serve();
    let library = std::fs::read_dir("/usr/lib")
        .unwrap()
        .map(|entry| entry.unwrap().path().join("faketime/libfaketimeMT.so.1"));
    let mut fast = world.command("serve");
    fast.env(
        "LD_PRELOAD",
        library
            .into_iter()
            .find(|path| path.exists())
            .expect("libfaketime is installed"),
    );
    fast.envs([
        ("FAKETIME", "+3d"),
        ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
        ("TZ", "Pacific/Kiritimati"),
    ]);
    let standby = world.start(fast);
    standby.await_log("standing by");
    let year_and_day = |log: String| log[..10].parse::<chrono::NaiveDate>().unwrap();
    assert!(
        (year_and_day(standby.log()) - year_and_day(master.log())).num_days() >= 3,
        "the clock is not wrong"
    );
    world.insert(1..=20);
    let expiry = world
        .repository
        .rows("SELECT MAX(expires_ms) FROM pitcher_node")
        .remove(0);
    let seen_later = format!("pitcher_node WHERE seen_ms > {expiry}");
    until("both nodes have run for a whole lease", || {
        world.repository.count(&seen_later) == 2
    });
    world.await_drained();
    assert!(!standby.log().contains("this node is master"));
    world.assert_delivered(1..=20);
}

fn e3_the_lease_outlives_its_connections(kind: Kind) {
    let world = World::new(kind);
    world.set("repository", "lease = '10s'");
    let (_master, standby) = two_nodes(&world);
    world.gateway.delay(20);
    world.insert(1..=1000);
    let (killer, started, mut killed) = (world.source.another(), Instant::now(), 0);
    while started.elapsed() < Duration::from_secs(4) || killed == 0 {
        // MySQL fails to list them when one is in the middle of a statement with binary data.
        let sessions = killer.try_rows(kind.pick(
            "",
            "SELECT 'SELECT pg_terminate_backend(' || pid || ')' FROM pg_stat_activity \
             WHERE datname = current_database() AND application_name = 'pitcher'",
            "SELECT CONCAT('KILL ', id) FROM information_schema.processlist WHERE db = DATABASE() AND id <> CONNECTION_ID()",
        ));
        killed += sessions
            .iter()
            .flatten()
            .filter(|kill| killer.try_rows(kill).is_ok())
            .count();
        sleep_ms(500);
    }
    world.await_drained();
    world.assert_delivered(1..=1000);
    assert!(!standby.log().contains("this node is master"));
}

fn a_second_repository_on_the_same_table_is_refused(kind: Kind) {
    let world = World::new(kind);
    let mut master = world.serve();
    let gate = world.gateway.stall();
    world.insert(1..=3);
    world.gateway.await_count(3);
    world.set("repository", "url = 'sqlite:own.db'");
    world.source_is(&format!(
        "table = '{}'",
        kind.pick("SEND_REQUEST", "public.SEND_REQUEST", "`send_request`")
    ));
    for command in ["serve", "run-job pitch"] {
        assert_has(&world.run(command, 2), &["another pitcher", "[repository]"]);
    }
    gate.set(1);
    world.await_drained();
    world.assert_delivered(1..=3);
    master.stop();
    world.insert(4..=4);
    world.run("run-job pitch", 0);
}
