//! No mistake in a config or at a gateway empties a table, and none goes unnoticed.

use crate::support::*;

on_every_database!(the_brake_is_stored_so_that_cron_deletes_no_more);

fn reject_all(world: &World) {
    world
        .gateway
        .answer_all(Answer::status(400).body("no credit"));
}

#[test]
fn the_brake_holds_for_every_cause() {
    type Mistake = fn(&World);
    let causes: [(Mistake, usize); 6] = [
        (
            |world| world.gateway_is("body = { to = '{{ msg | national }}' }"),
            1000,
        ),
        (|world| world.job_is("route = '{{ msg }}'"), 1000),
        (
            |world| world.source_is("expires_at = \"'2020-01-01 00:00:00'\""),
            1000,
        ),
        (
            |world| {
                world
                    .source
                    .run("UPDATE send_request SET msg = CAST(x'ff' AS TEXT)")
            },
            100,
        ),
        (reject_all, 1000),
        (
            |world| {
                reject_all(world);
                world.job_is("redact = 'msg'");
            },
            100,
        ),
    ];
    for (number, (cause, limit)) in causes.into_iter().enumerate() {
        let world = World::new(Kind::Sqlite);
        world.insert(1..=6000);
        cause(&world);
        assert_has(
            &world.run("run-job pitch", 1),
            &["ERROR", "messages in a row", "The brake holds"],
        );
        // Two cycles may each end a message at the moment when the brake engages.
        let ended = 6000 - world.waiting();
        assert!(
            (limit..limit + 4).contains(&ended),
            "cause {number}: {ended}"
        );
        assert_eq!(
            (
                world.repository.count("pitcher_result"),
                world.repository.count("pitcher_chunk")
            ),
            (ended, 0)
        );
        assert_has(&world.run("status --check", 1), &["The brake holds"]);
    }
}

fn the_brake_is_stored_so_that_cron_deletes_no_more(kind: Kind) {
    let world = World::new(kind);
    world.job_is("redact = 'msg'");
    world.insert(1..=1000);
    reject_all(&world);
    world.run("run-job pitch", 1);
    let (left, requests) = (world.waiting(), world.gateway.count());
    (0..2).for_each(|_| _ = world.run("run-job pitch", 1));
    assert_eq!(
        (world.waiting(), world.gateway.count()),
        (left, requests + 200)
    );

    world.gateway.answer_all(Answer::ok());
    assert_has(&world.run("run-job pitch", 0), &["the brake is released"]);
    assert_eq!((world.waiting(), world.gateway.taken().len()), (0, left));
    assert!(world.gateway.taken().values().all(|ids| ids.len() == 1));
    assert_eq!(world.repository.count("pitcher_brake"), 0);
}

#[test]
fn good_rows_further_back_get_their_chance() {
    let world = World::new(Kind::Sqlite);
    world.job_is("redact = 'msg'");
    world.insert(1..=2000);
    world.gateway.answer(|request| {
        Answer::status(if [600, 2000, 2001].contains(&request.id()) {
            200
        } else {
            400
        })
    });
    let is_sent = |row: i64| world.gateway.taken().contains_key(&row);
    world.run("run-job pitch", 1);
    assert!(is_sent(2000), "the newest rows are tried at once");
    assert!((0..8).any(|_| {
        world.run("run-job pitch", 1);
        is_sent(600)
    }));
    let _daemon = world.serve();
    world.insert([2001]);
    until("a new row is sent", || is_sent(2001));
    world.gateway.assert_once([600, 2000, 2001]);
    assert!(world.waiting() > 1500, "{}", world.waiting());
}

#[test]
fn replies_that_cannot_be_judged_count_for_the_brake() {
    let world = World::new(Kind::Sqlite);
    world
        .gateway
        .answer_all(Answer::ok().body("<html><body>Sign in</body></html>"));
    world.insert(1..=3000);
    assert_has(
        &world.run("run-job pitch", 1),
        &["The brake holds", "HTML page"],
    );
    let lost = 3000 - world.waiting();
    assert!((100..150).contains(&lost), "{lost}");
    assert_eq!(world.results(), [format!("UNKNOWN|{lost}")]);
    world.run("run-job pitch", 1);
    assert_eq!(3000 - world.waiting(), lost + 1);

    // Rows that make no request say nothing about the gateway, so trials stay at one message.
    world
        .source
        .run("UPDATE send_request SET msg = CAST(x'ff' AS TEXT)");
    world.run("run-job pitch", 1);
    world.source.run("UPDATE send_request SET msg = 'mended'");
    world.run("run-job pitch", 1);
    assert_eq!(3000 - world.waiting(), lost + 2);
}

#[test]
fn the_brake_of_one_route_stops_no_other() {
    let world = World::new(Kind::Sqlite);
    let even = world.add_gateway("even");
    world.job_is("route = \"{{ 'even' if id is even else 'main' }}\"\nredact = 'msg'");
    reject_all(&world);
    world.insert(1..=4000);
    world.run("run-job pitch", 1);
    even.assert_once((2..=4000).step_by(2));
    assert!(
        (1897..=1900).contains(&world.waiting()),
        "{}",
        world.waiting()
    );
}

#[test]
fn an_instance_that_the_brake_stops_goes_on_at_its_restart() {
    for more in ["", "ordered = true"] {
        let world = World::new(Kind::Sqlite);
        world.job_is(&format!("redact = 'msg'\n{more}"));
        world.insert(1..=400);
        reject_all(&world);
        world.run("run-job pitch day=1", 1);
        let left = world.waiting();
        assert_eq!(left, 300, "{more}");
        world.gateway.answer_all(Answer::ok());
        world.run("run-job pitch day=1", 0);
        assert_eq!(world.results(), ["REJECTED|100", "SENT|300"], "{more}");
    }
}

#[test]
#[ignore = "needs PostgreSQL and Redis: run scripts/test"]
fn workers_keep_to_the_brake() {
    let world = World::new(Kind::Postgres);
    world.set(
        "broker",
        &format!("url = '{}'", std::env::var("PITCHER_TEST_REDIS").unwrap()),
    );
    world.job_is("queue = 'broker'\nredact = 'msg'");
    world.insert(1..=3000);
    reject_all(&world);
    let (_worker, daemon) = (world.worker(), world.serve());
    daemon.await_log("The brake holds");
    world.gateway.await_count(800);
    let left = world.waiting();
    assert!(left > 2600, "{left}");
    world.gateway.answer_all(Answer::ok());
    world.await_drained();
    assert!(world.gateway.taken().len() > 2600);
}

#[test]
fn resume_releases_the_brake_of_a_running_daemon() {
    let world = World::new(Kind::Sqlite);
    world.job_is("redact = 'msg'");
    world.insert(1..=150);
    reject_all(&world);
    let _daemon = world.serve();
    until("the brake is stored", || {
        world.repository.has("pitcher_brake WHERE unsent > 100")
    });
    world.run("resume pitch", 0);
    world.await_drained();
    assert_eq!(world.results(), ["REJECTED|150"]);
}

#[test]
fn a_run_of_rejections_is_a_trouble_everywhere_until_a_message_is_accepted() {
    let world = World::new(Kind::Sqlite);
    world.job_is(
        "stuck_after = '1s'\non_failure = { command = ['sh', '-c', 'echo \"$PITCHER_EVENT\" >>called'] }",
    );
    reject_all(&world);
    world.insert(1..=19);
    let (daemon, url) = world.listen();
    let health = || {
        agent()
            .get(format!("{url}/healthz"))
            .call()
            .unwrap()
            .status()
            .as_u16()
    };
    world.await_drained();
    until("the streak is stored", || {
        world.repository.has("pitcher_brake WHERE unsent = 19")
    });
    assert!(!world.run("status --max-age 1ms", 0).contains("in a row"));

    world.insert(20..=900);
    daemon.await_log("20 messages in a row for gateway main were not accepted");
    until("the listener is called", || world.path("called").exists());
    until("the health check fails", || health() == 503);
    until("a heartbeat has the gateway", || {
        world.run("status --check", 1).contains("main failing")
    });
    assert_has(
        &world.run("status --check", 1),
        &["the last as REJECTED (HTTP 400)"],
    );

    world.await_drained();
    world.gateway.answer_all(Answer::ok());
    world.insert([901]);
    until("all is well", || {
        health() == 200 && !world.repository.has("pitcher_brake")
    });
}

#[test]
fn a_trial_never_repeats_a_message_that_a_wrong_rule_rejected() {
    let world = World::new(Kind::Sqlite);
    world.gateway_is("success = \"body.code == '000'\"");
    world.job_is("redact = 'msg'");
    world.insert(1..=300);
    assert_has(
        &world.run("run-job pitch", 1),
        &["The brake holds", "by a `success` or `reject` rule"],
    );
    let left = world.waiting();
    for _ in 0..3 {
        world.run("run-job pitch", 1);
    }
    assert_eq!(world.waiting(), left - 3);
    world.gateway_is("success = \"body.code == '0000'\"");
    world.run("run-job pitch", 0);
    world.gateway.assert_once(1..=300);
}

#[test]
fn a_gateway_that_rejects_most_messages_fails_the_check_until_it_recovers() {
    let world = World::new(Kind::Sqlite);
    world
        .gateway
        .answer(|request| Answer::status(if request.id() % 10 == 0 { 200 } else { 400 }));
    world.insert(1..=200);
    let _daemon = world.serve();
    let check = || {
        let output = world.command("status --check").output().unwrap();
        (
            output.status.success(),
            String::from_utf8_lossy(&output.stdout).into_owned(),
        )
    };
    until("the check says so", || {
        check().1.contains("most of its messages end unsent")
    });
    assert!(!check().0);
    world.gateway.answer_all(Answer::ok());
    let mut next = 201;
    until("the check passes", || {
        world.insert([next]);
        next += 1;
        check().0
    });
}

#[test]
fn the_brake_gives_no_row_back_whose_batch_a_rule_rejected() {
    let world = World::new(Kind::Sqlite);
    world.gateway_is("batch = 4\nsuccess = \"body.code == '000'\"");
    world.job_is("redact = 'msg'");
    world.insert(1..=600);
    world.run("run-job pitch", 1);
    world.gateway_is("success = \"body.code == '0000'\"");
    world.run("run-job pitch", 0);
    // Halving a batch repeats its messages, but never under a new id.
    assert!(world.gateway.repeats(1..=600) > 0);
}
