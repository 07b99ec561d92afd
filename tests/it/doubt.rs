//! A message that may have arrived is sent once more at most, and never ends as one that did not
//! arrive.

use std::time::{Duration, Instant};

use crate::support::*;

on_every_database!(
    doubt_outlives_a_restart,
    a_request_that_a_crash_cut_off_leaves_doubt
);

/// Returns how many requests each row has had, whatever their answers.
fn copies(gateway: &Gateway, rows: std::ops::RangeInclusive<i64>) -> Vec<usize> {
    let all: Vec<_> = gateway
        .requests()
        .iter()
        .flat_map(Request::messages)
        .collect();
    rows.map(|row| all.iter().filter(|(id, _)| *id == row).count())
        .collect()
}

/// Leaves row 1 in doubt, and has the gateway take nothing more for a minute.
fn leave_in_doubt(world: &World) {
    world.insert([1]);
    world
        .gateway
        .answer_all(Answer::status(504).header("retry-after", "60"));
    world.run("run-job pitch", 1);
    assert_eq!(world.gateway.count(), 1);
}

#[test]
fn a_gateway_that_delivers_and_answers_504_gets_two_copies() {
    let world = World::new(Kind::Sqlite);
    world.gateway.answer_all(Answer::status(504));
    world.insert([1]);
    let _daemon = world.serve();
    world.await_drained();
    let requests = world.gateway.requests();
    assert_eq!(
        (requests.len(), world.stored("status, attempts")),
        (2, vec!["UNKNOWN|2".to_owned()])
    );
    assert_eq!(requests[0].messages(), requests[1].messages());
}

#[test]
fn a_message_that_always_leaves_doubt_hurts_no_other_of_its_batch() {
    let world = World::new(Kind::Sqlite);
    world.gateway_is("batch = 10");
    world.gateway.answer(|request| {
        Answer::status(if request.messages().iter().any(|(row, _)| *row == 5) {
            500
        } else {
            200
        })
    });
    world.insert(1..=30);
    world.run("run-job pitch", 0);
    assert_eq!(world.results(), ["SENT|29", "UNKNOWN|1"]);
    assert_eq!(
        copies(&world.gateway, 1..=30),
        [vec![2; 10], vec![1; 20]].concat()
    );
}

#[test]
fn under_retry_a_message_in_doubt_is_sent_until_it_is_accepted() {
    let (world, tries) = (World::new(Kind::Sqlite), Dial::default());
    world.gateway_is("on_unknown = 'retry'");
    world
        .gateway
        .answer(move |_| Answer::status(if tries.add(1) <= 4 { 504 } else { 200 }));
    world.insert([1]);
    world.run("run-job pitch", 0);
    assert_eq!(world.stored("status, attempts"), ["SENT|5"]);
}

#[test]
fn a_retry_rule_leaves_no_doubt() {
    let world = World::new(Kind::Sqlite);
    world.gateway_is("retry = 'status == 500'\non_unknown = 'hold'\nmax_attempts = 3");
    world.gateway.answer(|request| {
        sleep_ms(20);
        Answer::status(if request.id() == 5 { 500 } else { 200 })
    });
    world.insert(1..=40);
    world.run("run-job pitch", 0);
    assert_eq!(
        (world.results(), copies(&world.gateway, 5..=5)),
        (vec!["FAILED|1".to_owned(), "SENT|39".to_owned()], vec![3])
    );
}

fn doubt_outlives_a_restart(kind: Kind) {
    let world = World::new(kind);
    let spare = world.add_gateway("spare");
    world.job_is("fallback = 'spare'");
    leave_in_doubt(&world);
    world
        .gateway
        .answer_all(Answer::status(400).body("a duplicate"));
    world.run("run-job pitch", 0);
    assert_eq!(
        world.stored("status, response"),
        ["UNKNOWN|HTTP 400: a duplicate; but an earlier try may have arrived"]
    );
    assert_has(
        &world.run("replay pitch --status rejected --yes", 0),
        &["nothing to replay"],
    );
    world.run("replay pitch --status unknown --yes", 0);
    let requests = world.gateway.requests();
    assert!(
        requests.len() == 3
            && requests
                .iter()
                .all(|request| request.messages() == requests[0].messages())
    );
    assert_eq!(
        (spare.count(), world.results()),
        (0, vec!["UNKNOWN|1".to_owned()])
    );
}

#[test]
fn a_message_in_doubt_that_expires_or_is_taken_back_ends_as_unknown() {
    let ways: [fn(&World); 3] = [
        |world| world.source.run("DELETE FROM send_request"),
        |world| _ = world.cancel("id = 1", 0),
        |world| {
            until("it has expired", || {
                world
                    .source
                    .has("send_request WHERE expires < unixepoch() - 1")
            })
        },
    ];
    for (way, end_it) in ways.into_iter().enumerate() {
        let world = World::new(Kind::Sqlite);
        let expires = chrono::Utc::now().timestamp() + if way == 2 { 8 } else { 3600 };
        world.source.run(&format!(
            "ALTER TABLE send_request ADD expires INTEGER DEFAULT {expires}"
        ));
        world.source_is("expires_at = 'expires'");
        leave_in_doubt(&world);
        end_it(&world);
        world.run("run-job pitch", 0);
        assert_eq!(
            (world.results(), world.gateway.count()),
            (vec!["UNKNOWN|1".to_owned()], 1),
            "way {way}"
        );
    }
}

#[test]
fn a_message_in_doubt_goes_to_no_other_gateway() {
    let world = World::new(Kind::Sqlite);
    leave_in_doubt(&world);
    let other = world.add_gateway("other");
    world.job_is("gateway = 'other'");
    world.run("run-job pitch", 0);
    assert_eq!(
        (world.stored("status, gateway"), other.count()),
        (vec!["UNKNOWN|main".to_owned()], 0)
    );
}

#[test]
fn a_message_that_a_crash_cut_off_goes_to_no_other_gateway() {
    let world = World::new(Kind::Sqlite);
    world.insert([1]);
    let gate = world.gateway.stall();
    let mut run = world.spawn("run-job pitch");
    world.gateway.await_count(1);
    run.kill();
    gate.set(1);
    world.expire_leases();
    let other = world.add_gateway("other");
    world.job_is("gateway = 'other'");
    world.run("run-job pitch", 0);
    assert_eq!(
        (world.stored("status, gateway"), other.count()),
        (vec!["UNKNOWN|main".to_owned()], 0)
    );
}

#[test]
fn a_row_that_cannot_be_rendered_does_not_pass_for_a_health_check() {
    let world = World::new(Kind::Sqlite);
    world.gateway_is("on_unknown = 'hold'\nconcurrency = 1");
    world.gateway_is("body = { id = '{{ id | tojson }}', to = '{{ phone | national }}' }");
    world.gateway.answer_all(Answer::status(502));
    world.gateway.answer_checks(502);
    world.insert(1..=5);
    world
        .source
        .run("UPDATE send_request SET phone = CASE id WHEN 2 THEN 'none' ELSE '01012345678' END");
    let _daemon = world.serve();
    until("checks keep failing", || {
        world.gateway.checks().len() >= 6 || world.gateway.count() > 1
    });
    assert_eq!(world.gateway.count(), 1);
}

#[test]
fn a_long_journal_is_shortened_and_still_tells_what_was_sent() {
    let world = World::new(Kind::Sqlite);
    // Under `hold`, one sender needs a commit for each message.
    world.gateway_is("on_unknown = 'hold'\nconcurrency = 1");
    world.gateway.answer(|request| match request.id() {
        1200 => Answer::status(503).header("retry-after", "60"),
        _ => Answer::ok(),
    });
    world.insert(1..=1300);
    world.run("run-job pitch day=1", 1);
    assert!(
        world
            .repository
            .has("pitcher_journal WHERE entry_no > 1000")
    );
    assert!(
        !world
            .repository
            .has("pitcher_journal WHERE entry_no < 1000")
    );
    world.gateway.answer_all(Answer::ok());
    world.run("run-job pitch day=1", 0);
    world.assert_delivered(1..=1300);
}

fn a_request_that_a_crash_cut_off_leaves_doubt(kind: Kind) {
    let world = World::new(kind);
    world.gateway_is("concurrency = 1");
    world.insert(1..=4);
    let gate = world.gateway.stall();
    let mut run = world.spawn("run-job pitch");
    world.gateway.await_count(1);
    run.kill();
    gate.set(1);
    world.expire_leases();
    world.source.run("DELETE FROM send_request");
    world.run("run-job pitch", 0);
    // The first was in flight, and the second may have been about to go.
    let statuses = world.stored("status");
    assert_eq!(
        [&statuses[0], &statuses[2], &statuses[3]],
        ["UNKNOWN", "CANCELLED", "CANCELLED"]
    );
}

#[test]
fn a_proxy_that_answers_502_for_half_a_minute_costs_no_message() {
    let outage = |rows: i64| {
        let world = World::new(Kind::Sqlite);
        world.unset("gateways.main", "concurrency");
        world.gateway.answer_all(Answer::status(502));
        world.gateway.answer_checks(502);
        world.insert(1..=rows);
        let _daemon = world.serve();
        world.gateway.await_count(1);
        let began = Instant::now();
        until("half a minute has passed", || {
            began.elapsed() > Duration::from_secs(30)
        });
        assert!(
            copies(&world.gateway, 1..=rows)
                .iter()
                .all(|copies| *copies <= 1)
        );
        assert!(world.gateway.count() <= 64 && world.gateway.checks().len() < 30);
        world.gateway.answer_all(Answer::ok());
        world.gateway.answer_checks(405);
        world.await_drained();
        world.assert_delivered(1..=rows);
    };
    std::thread::scope(|scope| {
        scope.spawn(|| outage(1));
        scope.spawn(|| outage(500));
    });
}

#[test]
fn under_hold_an_outage_costs_only_what_was_in_flight_however_often_cron_runs() {
    let world = World::new(Kind::Sqlite);
    world.gateway_is("on_unknown = 'hold'");
    world.gateway.answer_all(Answer::status(502));
    world.gateway.answer_checks(502);
    world.insert(1..=100);
    world.run("run-job pitch", 1);
    let lost = world.gateway.count();
    world.run("run-job pitch", 1);
    assert!(
        lost <= 8 && world.gateway.count() == lost,
        "{lost}, then {}",
        world.gateway.count()
    );
}

#[test]
fn a_health_check_carries_no_part_of_a_message() {
    let (world, tries) = (World::new(Kind::Sqlite), Dial::default());
    world.gateway_is("format = 'query'\nbody = { to = '{{ phone }}' }");
    world.gateway_is("headers = { Authorization = 'Bearer abc', Title = '{{ msg }}' }");
    world
        .gateway
        .answer(move |_| Answer::status(if tries.add(1) == 1 { 502 } else { 200 }));
    world.insert([1]);
    world.run("run-job pitch", 0);
    let check = &world.gateway.checks()[0];
    assert_eq!((check.path.as_str(), check.body.as_str()), ("/send", ""));
    assert_eq!(
        Vec::from_iter(check.headers.keys()),
        ["authorization", "host", "user-agent"]
    );
}

#[test]
fn settings_that_would_make_sent_rows_look_edited_are_refused_while_rows_are_queued() {
    let world = World::new(Kind::Sqlite);
    world
        .source
        .run("INSERT INTO send_request VALUES (1, '01000000001', CAST(x'c2a9' AS TEXT))");
    world.source.run(
        "CREATE TRIGGER keep BEFORE DELETE ON send_request BEGIN SELECT RAISE(ABORT, 'kept'); END",
    );
    world.run("run-job pitch", 1);
    world.source.run("DROP TRIGGER keep");
    for (key, value) in [("encoding", "'cp949'"), ("columns", "['phone']")] {
        world.source_is(&format!("{key} = {value}"));
        for command in ["run-job pitch", "serve"] {
            assert_has(
                &world.run(command, 2),
                &[&format!("source.{key}"), "Set it back"],
            );
        }
        world.unset("jobs.pitch.source", key);
    }
    world.run("restart-failed", 0);
    world.source_is("encoding = 'cp949'");
    world.run("run-job pitch", 0);
    world.assert_delivered(1..=1);
}
