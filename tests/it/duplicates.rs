//! Promise 2: nothing is sent twice, except under the same id when its outcome cannot be known.

use std::time::Duration;

use crate::support::*;

on_every_database!(
    d1_a_lost_answer_is_resent_under_the_same_id,
    d1_under_hold_a_lost_answer_ends_as_unknown,
    d2_a_bad_row_does_not_make_its_neighbours_repeat,
    d3_a_row_that_cannot_be_deleted_is_not_sent_again,
    d4_a_slow_gateway_does_not_cost_the_lease,
    no_request_starts_while_outcomes_cannot_be_committed,
);
on_servers!(a_commit_whose_answer_is_lost_is_harmless);

fn first_answer_to_row_2_comes_late(world: &World) {
    world.gateway_is("timeout = '2s'");
    world.insert(1..=3);
    let tries = Dial::default();
    world.gateway.answer(move |request| {
        if request.id() == 2 && tries.add(1) == 1 {
            sleep_ms(4000);
        }
        Answer::ok()
    });
}

fn d1_a_lost_answer_is_resent_under_the_same_id(kind: Kind) {
    let world = World::new(kind);
    first_answer_to_row_2_comes_late(&world);
    world.run("run-job pitch", 0);
    assert_eq!(world.gateway.repeats(1..=3), 1);
    let result = world
        .repository
        .rows("SELECT message_id, status, attempts FROM pitcher_result WHERE source_key = '2'");
    assert_eq!(result, [format!("{}|SENT|2", world.gateway.taken()[&2][0])]);
}

fn d1_under_hold_a_lost_answer_ends_as_unknown(kind: Kind) {
    let world = World::new(kind);
    world.gateway_is("on_unknown = 'hold'");
    first_answer_to_row_2_comes_late(&world);
    world.run("run-job pitch", 0);
    world.gateway.assert_once(1..=3);
    assert_eq!(world.results(), ["SENT|2", "UNKNOWN|1"]);
}

fn d2_a_bad_row_does_not_make_its_neighbours_repeat(kind: Kind) {
    let world = World::new(kind);
    world.insert(1..=5);
    world.gateway.answer(|request| {
        if request.id() == 4 {
            Answer::status(422)
        } else {
            Answer::ok()
        }
    });
    (0..3).for_each(|_| _ = world.run("run-job pitch", 0));
    world.gateway.assert_once([1, 2, 3, 5]);
    assert_eq!(world.gateway.count(), 5);
}

fn d3_a_row_that_cannot_be_deleted_is_not_sent_again(kind: Kind) {
    let world = World::new(kind);
    world.insert(1..=9);
    // Row 3 is refused with an error. Row 7 is kept in silence, where the database can do that.
    world.source.run(kind.pick(
        "CREATE TRIGGER keep BEFORE DELETE ON send_request WHEN OLD.id IN (3, 7) \
         BEGIN SELECT CASE OLD.id WHEN 3 THEN RAISE(ABORT, 'kept') ELSE RAISE(IGNORE) END; END",
        "CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN \
         IF OLD.id = 3 THEN RAISE 'kept'; END IF; RETURN CASE WHEN OLD.id <> 7 THEN OLD END; END $$; \
         CREATE TRIGGER keep BEFORE DELETE ON send_request FOR EACH ROW EXECUTE FUNCTION keep()",
        "CREATE TRIGGER keep BEFORE DELETE ON send_request FOR EACH ROW \
         IF OLD.id IN (3, 7) THEN SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'kept'; END IF",
    ));
    assert_has(
        &world.run("run-job pitch", 1),
        &["2 row(s) cannot be removed", "row 3", "kept"],
    );
    world.insert(10..=10);
    (0..3).for_each(|_| _ = world.run("run-job pitch", 1));
    assert_has(&world.run("run-job pitch", 1), &["not due yet"]);
    assert_eq!(
        (world.waiting(), world.results()),
        (2, vec!["SENT|10".to_owned()])
    );
    world.source.run(kind.pick(
        "DROP TRIGGER keep",
        "DROP TRIGGER keep ON send_request",
        "DROP TRIGGER keep",
    ));
    world.run("restart-failed", 0);
    world.assert_delivered(1..=10);
}

#[test]
fn d3_sending_stops_when_no_row_can_be_deleted() {
    let world = World::new(Kind::Sqlite);
    world.job_is("max_queue_size = 4000");
    world.gateway.delay(10);
    world.insert(1..=20_000);
    world.source.run(
        "CREATE TRIGGER keep BEFORE DELETE ON send_request BEGIN SELECT RAISE(ABORT, 'kept'); END",
    );
    world.run("run-job pitch", 1);
    assert!(world.gateway.count() <= 4000);
}

fn d4_a_slow_gateway_does_not_cost_the_lease(kind: Kind) {
    let world = World::new(kind);
    world.gateway.delay(5000);
    let _nodes = (world.serve(), world.serve());
    world.insert(1..=4);
    world.await_drained();
    world.assert_delivered(1..=4);
}

fn no_request_starts_while_outcomes_cannot_be_committed(kind: Kind) {
    let world = World::new(kind);
    world.set("repository", "lease = '60s'");
    world.insert(1..=200);
    let gate = world.gateway.stall();
    let mut run = world.spawn("run-job pitch all=1");
    world.gateway.await_count(8);
    let locker = world.repository.another();
    locker.run(kind.pick(
        "BEGIN IMMEDIATE",
        "BEGIN; LOCK pitcher_journal",
        "LOCK TABLES pitcher_journal WRITE",
    ));
    world.gateway.delay(30);
    gate.set(1);
    // Senders that wait show no sign of it, so they are given time to send too much.
    sleep_ms(1500);
    // The limit is the stalled requests, plus what eight senders start in 50 ms at 30 ms each.
    assert!(world.gateway.count() <= 8 + 16, "{}", world.gateway.count());
    locker.run(kind.pick("COMMIT", "COMMIT", "UNLOCK TABLES"));
    run.exits(0);
    world.assert_delivered(1..=200);
}

fn a_commit_whose_answer_is_lost_is_harmless(kind: Kind) {
    let world = World::new(kind);
    world.run("run-job pitch", 0);
    let proxy = Proxy::start(world.source.port());
    // The proxy must be able to read the statements.
    let plain = kind.pick("", "sslmode=disable", "ssl-mode=disabled");
    let url = format!("url = '{}?{plain}'", world.source.url_at(proxy.port));
    world.set("repository", &url);
    world.source_is(&url);
    world.job_is("max_queue_size = 100");
    let mut daemon = world.serve();
    proxy.set(Mode::LoseCommitAnswers(7));
    world.insert(1..=500);
    world.await_drained();
    proxy.set(Mode::Pass);
    daemon.stop();
    world.assert_delivered(1..=500);
    assert!(
        proxy.commits.get() > 70
            && world
                .executions()
                .iter()
                .all(|status| status == "COMPLETED")
    );
}

#[test]
fn h1_a_connection_that_the_gateway_closed_while_idle_is_not_used() {
    let world = World::new(Kind::Sqlite);
    world.gateway_is("on_unknown = 'hold'\nconcurrency = 1\nkeep_alive = '60s'");
    world.gateway.close_idle_after(Duration::from_millis(500));
    let _daemon = world.serve();
    for id in 1..=3 {
        world.insert(id..=id);
        world.await_drained();
        world.gateway.await_disconnected();
    }
    world.assert_delivered(1..=3);
}

#[test]
fn h1_a_connection_closed_after_the_request_is_an_unknown_outcome() {
    for (mode, repeats, results) in [("resend", 1, "SENT|1"), ("hold", 0, "UNKNOWN|1")] {
        let world = World::new(Kind::Sqlite);
        world.gateway_is(&format!("on_unknown = '{mode}'"));
        world.insert(1..=1);
        let tries = Dial::default();
        world.gateway.answer(move |_| {
            if tries.add(1) == 1 {
                Answer::status(0)
            } else {
                Answer::ok()
            }
        });
        world.run("run-job pitch", 0);
        assert_eq!(
            (world.gateway.repeats(1..=1), world.results()),
            (repeats, vec![results.to_owned()])
        );
    }
}
