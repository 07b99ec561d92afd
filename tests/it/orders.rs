//! `cancel`, `replay`, `abandon`, `stop` and `prune`, with a daemon and without.

use std::fs::File;

use crate::flows::{WAITS, flow_is, step, touch, trace};
use crate::support::*;

on_every_database!(
    cancel_needs_no_daemon_and_takes_rows_that_are_not_due,
    a_replay_sends_once_and_leaves_the_source_alone,
    a_message_in_doubt_is_replayed_under_its_id,
    prune_asks_and_removes_only_what_is_old,
);

/// Leaves `count` rows in the queue of a failed cycle.
fn fail_a_cycle(world: &World, count: i64) {
    world
        .gateway
        .answer_all(Answer::status(503).header("retry-after", "60"));
    world.insert(1..=count);
    world.run("run-job pitch day=1", 1);
    world.gateway.answer_all(Answer::ok());
}

fn cancel_needs_no_daemon_and_takes_rows_that_are_not_due(kind: Kind) {
    let world = World::new(kind);
    world.source.run(&format!(
        "ALTER TABLE send_request ADD due {}",
        kind.pick("TEXT", "TIMESTAMP", "DATETIME")
    ));
    world
        .source
        .run("ALTER TABLE send_request ADD state VARCHAR(10)");
    world.source_is("send_at = 'due'\nmark = { state = '{{ result.status }}' }");
    world.job_is("ordered = true");
    fail_a_cycle(&world, 4);
    world.insert(5..=8);
    world
        .source
        .run("UPDATE send_request SET due = '2099-01-01 00:00:00' WHERE id = 8");
    assert_has(
        &world.cancel("idd = 1", 2),
        &["--where", "The columns are id"],
    );
    assert_has(
        &world.cancel("id % 2 = 0 -- the even ones", 0),
        &["4 message(s) cancelled"],
    );
    assert_has(&world.cancel("id % 2 = 0", 0), &["no waiting row matches"]);
    world.run("run-job pitch", 0);
    world.gateway.assert_once([1, 3, 5, 7]);
    assert_eq!(
        world
            .source
            .rows("SELECT state FROM send_request ORDER BY id"),
        ["SENT", "CANCELLED"].repeat(4)
    );
    assert_eq!(world.results(), ["CANCELLED|4", "SENT|4"]);
}

#[test]
fn a_cancel_that_is_killed_is_finished_before_anything_is_sent() {
    let world = World::new(Kind::Sqlite);
    world.run("run-job pitch", 0);
    world.insert(1..=30_000);
    let mut cancel = world.spawn("cancel pitch --yes --where id>1");
    until("it has begun", || world.repository.has("pitcher_result"));
    cancel.kill();
    world.expire_leases();
    world.run("run-job pitch", 0);
    world.gateway.assert_once([1]);
    assert_eq!(
        (world.waiting(), world.results()),
        (0, vec!["CANCELLED|29999".to_owned(), "SENT|1".to_owned()])
    );
}

#[test]
fn a_cancel_halts_a_daemon_that_is_sending() {
    let world = World::new(Kind::Sqlite);
    world.gateway_is("rate = 200");
    world.job_is("ordered = 'phone'");
    world.source_is("urgent = 'id > 5000'");
    world.insert(1..=10_000);
    let _daemon = world.serve();
    world.gateway.await_count(10);
    world.cancel("id % 1000 <> 0", 0);
    world.await_drained();
    let sent = world.gateway.count();
    assert_eq!(
        world.results(),
        [
            format!("CANCELLED|{}", 10_000 - sent),
            format!("SENT|{sent}")
        ]
    );
    assert!((1..=10).all(|thousand| world.gateway.taken()[&(thousand * 1000)].len() == 1));
}

fn a_replay_sends_once_and_leaves_the_source_alone(kind: Kind) {
    let world = World::new(kind);
    world
        .gateway
        .answer(|request| Answer::status(if request.id() % 3 == 0 { 400 } else { 200 }));
    world.insert(1..=900);
    world.run("run-job pitch", 0);
    // The same row again is a message of its own.
    world.insert([3]);
    world
        .gateway
        .answer(|request| Answer::status(if request.id() == 6 { 400 } else { 200 }));
    assert_has(
        &world.run("replay pitch --status rejected", 2),
        &["send 300 REJECTED message(s)"],
    );
    assert_has(
        &world.run("replay pitch --status rejected --since 1ms", 0),
        &["nothing to replay"],
    );
    let mut answered = world.command("replay pitch --status rejected");
    std::fs::write(world.path("answer"), "Y\n").unwrap();
    answered.stdin(File::open(world.path("answer")).unwrap());
    assert_has(
        &world.start(answered).exits(0),
        &["300 message(s) replayed", "299 sent, 1 rejected"],
    );
    assert_has(
        &world.run("replay pitch --status rejected --yes", 0),
        &["nothing to replay", "--again"],
    );
    assert_eq!((world.gateway.count(), world.waiting()), (1200, 1));

    world.source.run("DELETE FROM send_request");
    world.gateway.answer_all(Answer::ok());
    let _daemon = world.serve();
    let twice = [(); 2].map(|()| world.spawn("replay pitch --status rejected --again --yes"));
    twice.into_iter().for_each(|mut replay| _ = replay.exits(0));
    world.gateway.assert_once(1..=900);
    assert_eq!(world.results(), ["REJECTED|301", "SENT|900"]);
    assert_eq!(
        world
            .repository
            .count("pitcher_result WHERE replay_of IS NOT NULL"),
        301
    );
}

fn a_message_in_doubt_is_replayed_under_its_id(kind: Kind) {
    let world = World::new(kind);
    world.gateway_is("on_unknown = 'hold'");
    world
        .gateway
        .answer(|request| Answer::status(if request.id() == 2 { 0 } else { 200 }));
    world.insert(1..=3);
    world.run("run-job pitch", 0);
    world.gateway.answer_all(Answer::ok());
    assert_has(
        &world.run("replay pitch --status unknown --yes", 0),
        &["may have arrived already"],
    );
    assert_eq!(
        (world.gateway.repeats(1..=3), world.results()),
        (1, vec!["SENT|3".to_owned()])
    );
    assert_eq!(world.json("messages --key 2").as_array().unwrap().len(), 1);
    assert_has(
        &world.run("replay pitch --status delivered --yes", 2),
        &["possible values"],
    );
}

#[test]
fn a_replay_survives_a_crash_and_can_be_stopped() {
    let world = World::new(Kind::Sqlite);
    world.insert(1..=3000);
    world.cancel("id > 0", 0);
    world.gateway_is("rate = 100");
    let kill_a_replay = || {
        let (mut replay, sent) = (
            world.spawn("replay pitch --status cancelled --again --yes"),
            world.gateway.count(),
        );
        world.gateway.await_count(sent + 20);
        replay.kill();
        world.expire_leases();
        world.gateway.await_disconnected();
        world.gateway.count()
    };
    let sent = kill_a_replay();
    assert_has(&world.run("stop pitch", 0), &["stopping"]);
    world.run("run-job pitch", 0);
    assert_eq!(world.gateway.count(), sent);

    let sent = kill_a_replay();
    let mut daemon = world.serve();
    world.gateway.await_count(sent + 200);
    world.run("stop pitch", 0);
    assert_has(&world.run("stop pitch", 1), &["pitcher pause pitch"]);
    daemon.stop();
    assert!(world.gateway.count() < 3000);
    world.gateway_is("rate = 100000");
    world.run("replay pitch --status cancelled --again --yes", 0);
    // These were about to go out at the first crash.
    assert!(
        world
            .repository
            .count("pitcher_result WHERE status = 'UNKNOWN'")
            < 20
    );
    world.run("replay pitch --status unknown --again --yes", 0);
    assert!(world.gateway.repeats(1..=3000) < 40);
    assert_eq!(world.results(), ["SENT|3000"]);
}

#[test]
fn rows_that_cannot_be_removed_never_let_the_rest_of_a_cancel_go_out() {
    for (kept, outcome) in [
        ("OLD.id = 5", "all 3000 message(s) are cancelled, but"),
        ("1", "so `pitch` is paused"),
    ] {
        let world = World::new(Kind::Sqlite);
        world.source.run(&format!("CREATE TRIGGER keeps BEFORE DELETE ON send_request WHEN {kept} BEGIN SELECT RAISE(ABORT, 'no'); END"));
        world.insert(1..=3000);
        assert_has(&world.cancel("id > 0", 1), &[outcome]);
        world.source.run("DROP TRIGGER keeps");
        world.run("run-job pitch", 0);
        assert_eq!(world.gateway.count(), 0);
    }
}

#[test]
fn a_doubt_outlives_a_cancel_and_a_replay_that_is_rejected() {
    let world = World::new(Kind::Sqlite);
    let spare = world.add_gateway("spare");
    world.job_is("fallback = 'spare'");
    world.gateway.answer_all(Answer::status(400));
    spare.answer_all(Answer::status(500).header("retry-after", "60"));
    world.insert([1]);
    world.run("run-job pitch", 1);
    world.cancel("id = 1", 0);
    assert_eq!(world.results(), ["UNKNOWN|1"]);
    spare.answer_all(Answer::status(400));
    world.run("replay pitch --status unknown --yes", 0);
    assert_eq!(world.results(), ["UNKNOWN|1"]);
    spare.answer_all(Answer::ok());
    world.run("replay pitch --status unknown --again --yes", 0);
    assert_eq!(
        (world.gateway.count(), world.stored("status, gateway")),
        (1, vec!["SENT|spare".to_owned()])
    );
    assert!(
        spare
            .requests()
            .windows(2)
            .all(|pair| pair[0].messages() == pair[1].messages())
    );
}

#[test]
fn a_named_run_says_that_a_pause_kept_it_from_its_work() {
    let world = World::new(Kind::Sqlite);
    world.run("pause pitch", 0);
    assert_has(
        &world.run("run-job pitch day=1", 1),
        &["paused, so this instance is not complete"],
    );
    assert_has(&world.run("pause pitch --except-urgent", 2), &["`urgent`"]);
}

#[test]
fn what_the_application_withdrew_or_could_not_be_read_is_not_replayed() {
    let world = World::new(Kind::Sqlite);
    fail_a_cycle(&world, 1);
    world
        .source
        .run("UPDATE send_request SET msg = CAST(x'ff' AS TEXT)");
    world.run("run-job pitch", 0);
    assert_has(
        &world.run("replay pitch --status cancelled --yes", 0),
        &["1 left out: withdrawn"],
    );
    assert_has(
        &world.run("replay pitch --status rejected --yes", 0),
        &["1 left out: unsendable"],
    );
    assert!(world.gateway.taken().is_empty());
}

#[test]
fn abandoning_a_cycle_cancels_what_it_holds() {
    let world = World::new(Kind::Sqlite);
    fail_a_cycle(&world, 3);
    world.insert([4]);
    assert_has(&world.run("abandon 1", 2), &["3 message(s)"]);
    world.run("abandon 1 --yes", 0);
    world.run("abandon 1 --yes", 3);
    world.run("run-job pitch day=1", 3);
    world.run("run-job pitch", 0);
    world.gateway.assert_once([4]);
    assert_eq!(
        [world.results(), world.executions()].concat(),
        ["CANCELLED|3", "SENT|1", "FAILED", "ABANDONED", "COMPLETED"]
    );
}

#[test]
fn stop_ends_a_run_and_the_next_resumes_it() {
    let world = World::new(Kind::Sqlite);
    flow_is(
        &world,
        &[step("a", "", ""), step("b", WAITS, ""), step("c", "", "")],
    );
    let mut run = world.spawn("run-job flow");
    until("it holds the lock", || world.path("lock").exists());
    world.run("stop 1", 0);
    assert_has(&run.exits(0), &["execution 1 STOPPED"]);
    assert_has(&world.run("stop 1", 2), &["not running"]);
    touch(&world, "go");
    world.run("run-job flow", 0);
    assert_eq!(trace(&world), "a b b c");

    assert_has(&world.run("stop pitch", 0), &["pitch is not running"]);
    world.gateway_is("rate = 10");
    world.insert(1..=1000);
    let mut run = world.spawn("run-job pitch");
    world.gateway.await_count(1);
    world.run("stop pitch", 0);
    run.exits(0);
    world.gateway_is("rate = 100000");
    assert!(world.waiting() > 0);
    world.run("run-job pitch", 0);
    world.assert_delivered(1..=1000);
}

fn prune_asks_and_removes_only_what_is_old(kind: Kind) {
    let world = World::new(kind);
    world.insert(1..=5);
    world.run("run-job pitch", 0);
    assert_has(
        &world.run("prune --results 1h", 0),
        &["nothing is old enough"],
    );
    fail_a_cycle(&world, 2);
    let prune = "prune pitch --cycles 1ms --instances 1ms --results 1ms";
    assert_has(
        &world.run(prune, 2),
        &["1 instance(s) and 5 result(s) of pitch"],
    );
    world.run(&format!("{prune} --yes"), 0);
    assert_eq!([world.results(), world.executions()].concat(), ["FAILED"]);
    assert_eq!(world.repository.count("pitcher_lookup"), 0);
    assert!(
        world
            .repository
            .has("pitcher_audit WHERE action = 'prune' AND affected = 6")
    );
}

#[test]
fn undoing_a_cancel_sends_nothing_before_its_time() {
    let world = World::new(Kind::Sqlite);
    world.source.run("ALTER TABLE send_request ADD due TEXT");
    world.source_is("send_at = 'due'");
    world.insert(1..=2);
    world
        .source
        .run("UPDATE send_request SET due = '2099-01-01 00:00:00' WHERE id = 2");
    assert_has(&world.cancel("id > 0", 0), &["2 message(s) cancelled"]);
    assert_has(
        &world.run("replay pitch --status cancelled --yes", 0),
        &["1 left out", "--early"],
    );
    world.gateway.assert_once([1]);
    world.run("replay pitch --status cancelled --early --yes", 0);
    world.gateway.assert_once([1, 2]);
}

#[test]
fn a_cancel_says_that_it_does_not_reach_a_replay() {
    let world = World::new(Kind::Sqlite);
    world.insert(1..=3);
    world.cancel("id > 0", 0);
    world
        .gateway
        .answer_all(Answer::status(503).header("retry-after", "60"));
    world.run("replay pitch --status cancelled --yes", 1);
    assert_has(&world.cancel("id > 0", 1), &["pitcher stop pitch"]);
    world.run("stop pitch", 0);
    world.cancel("id > 0", 0);
}
