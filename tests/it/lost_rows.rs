//! Promises 1, 3 and 6: no row is lost, a bad row hurts only itself, and the queue is bounded.

use crate::launch::go_down_after;
use crate::support::*;

on_servers!(
    l1_a_row_that_commits_late_is_still_sent,
    only_select_and_delete_are_needed
);
on_every_database!(
    l1_a_row_behind_the_cursor_is_sent_during_a_backlog,
    l2_rows_that_tie_on_part_of_the_key_survive_page_edges,
    l3_a_restart_goes_by_each_rows_own_state,
    l4_a_key_that_comes_back_is_a_new_message,
    l5_only_the_rows_that_were_read_are_deleted,
    l6_bad_rows_at_the_front_starve_nothing,
    a_row_withdrawn_during_an_outage_is_cancelled,
    a_full_queue_slows_the_reader,
);

fn l1_a_row_that_commits_late_is_still_sent(kind: Kind) {
    let world = World::new(kind);
    let slow = world.source.another();
    slow.run("BEGIN; INSERT INTO send_request VALUES (7, '', '')");
    world.insert((1..=6).chain(8..=700));
    world.run("run-job pitch", 0);
    slow.run("COMMIT");
    world.run("run-job pitch", 0);
    world.assert_delivered(1..=700);
}

fn l1_a_row_behind_the_cursor_is_sent_during_a_backlog(kind: Kind) {
    let world = World::new(kind);
    world.insert(2..=50_000);
    world.gateway.delay(50);
    let _daemon = world.serve();
    world.gateway.await_count(100);
    world.insert(1..=1);
    until("row 1 arrives", || world.gateway.taken().contains_key(&1));
    assert!(world.waiting() > 25_000);
}

fn l2_rows_that_tie_on_part_of_the_key_survive_page_edges(kind: Kind) {
    let world = World::new(kind);
    world
        .source
        .run("CREATE TABLE daily (day DATE, seq INT, id INT, PRIMARY KEY (day, seq))");
    let rows: Vec<_> = (0..15)
        .map(|id| format!("('2024-01-0{}', {}, {id})", 1 + id / 5, 8 + id % 5))
        .collect();
    world
        .source
        .run(&format!("INSERT INTO daily VALUES {}", rows.join(",")));
    world.source_is("table = 'daily'");
    world.job_is("max_queue_size = 8");
    world.run("run-job pitch", 0);
    world.gateway.assert_once(0..15);
    assert_eq!(world.source.count("daily"), 0);
    assert!(
        world
            .repository
            .has(r#"pitcher_result WHERE source_key = '["2024-01-02","10"]'"#)
    );
}

fn l3_a_restart_goes_by_each_rows_own_state(kind: Kind) {
    let world = World::new(kind);
    world.insert(1..=20);
    go_down_after(&world, 1);
    world.run("run-job pitch", 1);
    assert_eq!(world.waiting(), 19);
    world.gateway.answer_all(Answer::ok());
    world.run("run-job pitch", 0);
    world.assert_delivered(1..=20);
}

fn l4_a_key_that_comes_back_is_a_new_message(kind: Kind) {
    let world = World::new(kind);
    let _daemon = world.serve();
    for _ in 0..3 {
        world.insert(1..=1);
        world.await_drained();
    }
    let mut ids = world.gateway.taken().remove(&1).unwrap();
    ids.dedup();
    assert_eq!((ids.len(), world.results()), (3, vec!["SENT|3".to_owned()]));
}

fn l5_only_the_rows_that_were_read_are_deleted(kind: Kind) {
    let world = World::new(kind);
    world.insert([1, 3, 4, 5, 6, 7]);
    let gate = world.gateway.stall();
    let mut run = world.spawn("run-job pitch");
    world.gateway.await_count(6);
    world.insert(2..=2);
    world
        .source
        .run("UPDATE send_request SET msg = 'CODE 3' WHERE id = 3");
    world
        .source
        .run("UPDATE send_request SET msg = msg WHERE id = 4");
    world
        .source
        .run("DELETE FROM send_request WHERE id IN (5, 6); INSERT INTO send_request VALUES (5, '', 'new')");
    world
        .source
        .run("ALTER TABLE send_request ADD note VARCHAR(5) DEFAULT 'x'");
    gate.set(1);
    run.exits(0);
    assert_eq!(
        world.source.rows("SELECT id FROM send_request ORDER BY id"),
        ["2", "3", "5"]
    );
    world.run("run-job pitch", 0);
    assert_eq!(
        (world.waiting(), world.results()),
        (0, vec!["SENT|9".to_owned()])
    );
}

fn l6_bad_rows_at_the_front_starve_nothing(kind: Kind) {
    let world = World::new(kind);
    world.job_is("max_queue_size = 40\nsave_results = false");
    world.insert(1..=11);
    world.gateway.answer(|request| {
        if request.id() <= 10 {
            Answer::status(400).body("bad number")
        } else {
            Answer::ok()
        }
    });
    assert_has(&world.run("run-job pitch", 0), &["1 sent, 10 rejected"]);
    assert_eq!(
        (world.gateway.count(), world.waiting(), world.results()),
        (11, 0, vec!["REJECTED|10".to_owned()])
    );
    let first = "SELECT job_name, gateway, attempts, response, payload FROM pitcher_result WHERE source_key = '1'";
    let expected =
        r#"pitch|main|1|HTTP 400: bad number|{"id":1,"phone":"01000000001","msg":"code 1"}"#;
    assert_eq!(world.repository.rows(first), [expected]);
    assert_eq!(
        world
            .repository
            .rows("SELECT SUM(WRITE_SKIP_COUNT) FROM BATCH_STEP_EXECUTION"),
        ["10"]
    );
}

fn a_row_withdrawn_during_an_outage_is_cancelled(kind: Kind) {
    let world = World::new(kind);
    world.insert(1..=3);
    go_down_after(&world, 0);
    world.run("run-job pitch", 1);
    world
        .source
        .run("DELETE FROM send_request WHERE id = 1; UPDATE send_request SET msg = 'edited' WHERE id = 2");
    world.gateway.answer_all(Answer::ok());
    world.run("run-job pitch", 0);
    world.gateway.assert_once(2..=3);
    assert_eq!(
        (world.waiting(), world.results()),
        (0, vec!["CANCELLED|2".to_owned(), "SENT|2".to_owned()])
    );
    assert!(
        world
            .repository
            .has("pitcher_result WHERE status = 'SENT' AND payload LIKE '%edited%'")
    );
}

fn a_full_queue_slows_the_reader(kind: Kind) {
    let world = World::new(kind);
    world.job_is("max_queue_size = 40");
    world.gateway_is("concurrency = 64");
    world.insert(1..=300);
    let gate = world.gateway.stall();
    let mut run = world.spawn("run-job pitch");
    world.gateway.await_count(40);
    // A full queue stops the polls, so the reader is given time to read too much.
    sleep_ms(300);
    assert_eq!(
        world
            .repository
            .rows("SELECT SUM(unsettled) FROM pitcher_chunk"),
        ["40"]
    );
    gate.set(1);
    run.exits(0);
    world.assert_delivered(1..=300);
}

fn only_select_and_delete_are_needed(kind: Kind) {
    let world = World::new(kind);
    let name = world.source.url.rsplit('/').next().unwrap();
    let user = if kind != Kind::Postgres {
        format!("{name}@localhost")
    } else {
        name.to_owned()
    };
    world.source.run(&format!(
        "CREATE USER {user}; GRANT SELECT ON send_request TO {user}"
    ));
    let mut url = url::Url::parse(&world.source.url).unwrap();
    url.set_username(name).unwrap();
    world.source_is(&format!("url = '{url}'"));
    world.insert(1..=3);
    assert_has(&world.run("run-job pitch", 2), &["denied", "DELETE"]);
    assert_eq!(world.gateway.count(), 0);
    world
        .source
        .run(&format!("GRANT DELETE ON send_request TO {user}"));
    world.run("run-job pitch", 0);
    world.assert_delivered(1..=3);
}

#[test]
fn a_row_with_no_key_is_reported_and_not_skipped_in_silence() {
    let world = World::new(Kind::Sqlite);
    world.source.run(
        "CREATE TABLE loose (code TEXT PRIMARY KEY, id INT); INSERT INTO loose VALUES (NULL, 1), ('a', 2)",
    );
    world.source_is("table = 'loose'");
    assert_has(&world.run("run-job pitch", 1), &["NULL in its key `code`"]);
    world.gateway.assert_once([2]);
    assert_eq!(world.source.rows("SELECT id FROM loose"), ["1"]);
}
