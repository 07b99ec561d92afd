//! pitcher beside an application that holds locks, and statements and rows that would burden its
//! database.

use crate::support::*;

on_servers!(
    the_application_is_no_deadlock_victim,
    a_mark_skips_locked_rows_and_on_result_runs_once,
    locked_rows_delay_nothing_and_are_no_failures,
    a_one_shot_run_says_that_rows_are_locked,
    a_row_that_is_freed_during_a_pause_is_removed_after_it,
    a_lock_behind_a_foreign_key_keeps_only_its_row,
    a_statement_past_its_deadline_is_cancelled,
);
on_every_database!(an_oversize_row_is_not_fetched);

/// Starts a daemon on `rows`, and returns once it has begun to send them. It gets no answer until
/// the dial is set.
fn start_sending(world: &World, rows: std::ops::RangeInclusive<i64>) -> (Process, Dial) {
    world.insert(rows);
    let gate = world.gateway.stall();
    let daemon = world.serve();
    world.gateway.await_count(1);
    (daemon, gate)
}

/// Opens a transaction that holds the rows with these ids, and no gap between rows.
fn lock(world: &World, ids: impl IntoIterator<Item = i64>) -> Db {
    let application = world.source.another();
    application.run(world.source.kind.pick(
        "",
        "BEGIN",
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; BEGIN",
    ));
    for id in ids {
        application.rows(&format!(
            "SELECT id FROM send_request WHERE id = {id} FOR UPDATE"
        ));
    }
    application
}

/// Has pitcher log in to the source as a user who may only read and delete.
fn grant_only_select_and_delete(world: &World) {
    let Db { kind, url, .. } = &world.source;
    let user = url.rsplit('/').next().unwrap();
    let account = kind.pick(
        String::new(),
        user.to_owned(),
        format!("{user}@'127.0.0.1'"),
    );
    world.source.run(&format!(
        "CREATE USER {account}; GRANT SELECT, DELETE ON send_request TO {account}"
    ));
    let url = url.replace(kind.pick("", "postgres@", "root@"), &format!("{user}@"));
    world.source_is(&format!("url = '{url}'"));
}

fn await_results(world: &World, count: usize) {
    until("the results are stored", || {
        world.repository.count("pitcher_result") == count
    });
}

fn the_application_is_no_deadlock_victim(kind: Kind) {
    let world = World::new(kind);
    grant_only_select_and_delete(&world);
    let (_daemon, gate) = start_sending(&world, 1..=50);
    let application = lock(&world, [7]);
    gate.set(1);
    await_results(&world, 50);
    assert_eq!(world.source.rows("SELECT id FROM send_request"), ["7"]);
    application.run(
        "UPDATE send_request SET msg = 'late' WHERE id = 3; \
         UPDATE send_request SET msg = 'edited' WHERE id = 7; COMMIT",
    );
    await_results(&world, 51);
    world.await_drained();
    assert_eq!(world.gateway.count(), 51);
    assert_has(&world.gateway.requests()[50].body, &["edited"]);
}

fn a_row_that_is_freed_during_a_pause_is_removed_after_it(kind: Kind) {
    let world = World::new(kind);
    let (mut daemon, gate) = start_sending(&world, 1..=5);
    let application = lock(&world, [3]);
    gate.set(1);
    await_results(&world, 5);
    world.run("pause pitch", 0);
    daemon.await_log("paused");
    application.run("COMMIT");
    // This is time for several tries. A removal now could not be recorded before the kill.
    sleep_ms(1500);
    daemon.kill();
    assert_eq!(world.source.rows("SELECT id FROM send_request"), ["3"]);
    world.expire_leases();
    world.run("resume pitch", 0);
    let _daemon = world.serve();
    world.await_drained();
    world.gateway.assert_once(1..=5);
}

fn a_mark_skips_locked_rows_and_on_result_runs_once(kind: Kind) {
    let world = World::new(kind);
    world
        .source
        .run("ALTER TABLE send_request ADD done VARCHAR(30); CREATE TABLE log (id BIGINT)");
    // Nothing in the payload tells a marked row from one that waits.
    world.source_is(
        "columns = ['id', 'phone', 'msg']\nwhere = 'done IS NULL'\nmark = { done = '{{ now }}' }\n\
         on_result = 'INSERT INTO log VALUES (:id)'",
    );
    let (_daemon, gate) = start_sending(&world, 1..=20);
    let application = lock(&world, [15, 4]);
    gate.set(1);
    await_results(&world, 20);
    let unmarked = "SELECT id FROM send_request WHERE done IS NULL ORDER BY id";
    assert_eq!(world.source.rows(unmarked), ["4", "15"]);
    application.run("COMMIT");
    until("the queue is empty", || {
        world.repository.count("pitcher_chunk") == 0
    });
    assert!(world.source.rows(unmarked).is_empty());
    assert_eq!(world.source.count("log"), 20);
    world.gateway.assert_once(1..=20);
}

fn locked_rows_delay_nothing_and_are_no_failures(kind: Kind) {
    let world = World::new(kind);
    grant_only_select_and_delete(&world);
    world.insert(1..=1300);
    // These are more than the rows that may be stuck.
    let application = lock(&world, 101..=1200);
    let daemon = world.serve();
    await_results(&world, 1300);
    daemon.await_log("waiting for it");
    world.insert(1301..=1310);
    await_results(&world, 1310);
    assert_eq!(world.waiting(), 1100);
    assert_eq!(
        world
            .repository
            .count("BATCH_JOB_EXECUTION WHERE STATUS = 'FAILED'"),
        0
    );
    application.run("ROLLBACK");
    world.await_drained();
    world.assert_delivered(1..=1310);
    let instances = world.repository.count("BATCH_JOB_INSTANCE");
    assert!(world.executions().len() <= 3 * instances);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn more_cycles_than_may_run_at_once_can_have_locked_rows() {
    let world = World::new(Kind::Postgres);
    let application = lock(&world, []);
    let (gate, _daemon) = (Dial::default(), world.serve());
    let seen = gate.clone();
    world.gateway.answer(move |request| {
        until("the row is locked", || seen.get() >= request.id());
        Answer::ok()
    });
    for id in 1..=66 {
        world.insert([id]);
        world.gateway.await_count(id as usize);
        application.run(&format!(
            "UPDATE send_request SET msg = msg WHERE id = {id}"
        ));
        gate.set(id);
    }
    await_results(&world, 66);
    application.run("COMMIT");
    world.await_drained();
    world.assert_delivered(1..=66);
}

fn a_one_shot_run_says_that_rows_are_locked(kind: Kind) {
    let world = World::new(kind);
    world.insert(1..=5);
    let application = lock(&world, [2, 4]);
    assert_has(&world.run("run-job pitch", 1), &["2 row(s) are locked"]);
    assert_eq!(
        (world.waiting(), world.executions()),
        (2, vec!["STOPPED".to_owned()])
    );

    let mut run = world.spawn("run-job pitch");
    until("the restart has met the locks", || {
        world.executions() == ["STOPPED", "STOPPED"]
    });
    application.run("COMMIT");
    run.exits(0);
    world.assert_delivered(1..=5);
}

fn a_lock_behind_a_foreign_key_keeps_only_its_row(kind: Kind) {
    let world = World::new(kind);
    world.insert(1..=4);
    world.source.run(
        "CREATE TABLE note (id INT PRIMARY KEY, request BIGINT, body TEXT, \
         FOREIGN KEY (request) REFERENCES send_request (id) ON DELETE CASCADE); \
         INSERT INTO note VALUES (1, 3, '')",
    );
    let application = lock(&world, []);
    application.run("UPDATE note SET body = 'read' WHERE id = 1");
    let _daemon = world.serve();
    until("the other rows are gone", || world.waiting() == 1);
    await_results(&world, 4);
    application.run("COMMIT");
    world.await_drained();
    world.assert_delivered(1..=4);
    assert!(!world.executions().contains(&"FAILED".to_owned()));
}

#[test]
fn a_long_read_of_a_sqlite_file_is_not_made_to_block_others() {
    let world = World::new(Kind::Sqlite);
    world.insert(1..=3);
    let reader = world.source.another();
    reader.run("BEGIN");
    reader.rows("SELECT id FROM send_request");
    let _daemon = world.serve();
    until("the results are stored", || {
        world.repository.has("pitcher_result")
    });
    assert_eq!(world.waiting(), 3);
    reader.run("COMMIT");
    world.await_drained();
    world.assert_delivered(1..=3);
}

fn a_statement_past_its_deadline_is_cancelled(kind: Kind) {
    let world = World::new(kind);
    // MySQL notices by itself that a client has left a wait for a table, but not that it has left
    // a wait for a row.
    world
        .source
        .run("CREATE TABLE gate (id INT PRIMARY KEY); INSERT INTO gate VALUES (1)");
    world.insert([1]);
    world.source_is("where = 'id = (SELECT id FROM gate FOR UPDATE)'");
    let waiting = kind.pick(
        "",
        "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'",
        "SELECT ID FROM information_schema.PROCESSLIST \
         WHERE DB = DATABASE() AND INFO LIKE '%FROM gate%' AND ID <> CONNECTION_ID() AND TIME > 1",
    );
    let application = lock(&world, []);
    application.rows("SELECT id FROM gate FOR UPDATE");
    let _daemon = world.spawn("serve");
    let mut first = Vec::new();
    until("a statement waits", || {
        first = world.source.rows(waiting);
        !first.is_empty()
    });
    until("it is tried again", || {
        let now = world.source.rows(waiting);
        now.iter().any(|session| !first.contains(session))
    });
    // The server's own limit on the wait would end the session too, but only after 50 s.
    let tried_again = std::time::Instant::now();
    until("the first session has ended", || {
        !world.source.rows(waiting).contains(&first[0])
    });
    assert!(tried_again.elapsed().as_secs() < 30);
}

fn an_oversize_row_is_not_fetched(kind: Kind) {
    let world = World::new(kind);
    world.insert(1..=3);
    // MariaDB makes no value over 16 MB by default, so the row has several.
    let text = kind.pick(
        "printf('%.15000000c', 'x')",
        "repeat('x', 15000000)",
        "repeat('x', 15000000)",
    );
    for column in ["a", "b", "c", "d", "e", "f"] {
        world.source.run(&format!(
            "ALTER TABLE send_request ADD {column} {}",
            kind.pick("TEXT", "TEXT", "LONGTEXT")
        ));
    }
    let values = ["a", "b", "c", "d", "e", "f"].map(|column| format!("{column} = {text}"));
    world.source.run(&format!(
        "UPDATE send_request SET {} WHERE id = 2",
        values.join(", ")
    ));
    let daemon = world.serve();
    daemon.await_log("row 2 is over 8 MiB");
    world.insert(4..=200);
    until("the other rows are gone", || world.waiting() == 1);
    let megabytes = peak_megabytes(daemon.pid());
    assert!(megabytes < 120.0, "{megabytes} MB");

    world
        .source
        .run("UPDATE send_request SET a = '', b = '', c = '', d = '', e = '', f = ''");
    world.await_drained();
    world.assert_delivered(1..=200);
}
