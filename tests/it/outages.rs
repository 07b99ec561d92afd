//! Promise 5: whatever vanishes, hangs or restarts, rows wait and nothing is given up.

use crate::support::*;

on_servers!(
    r6_the_daemon_rides_out_a_database_that_is_down_at_start_and_crashes_later,
    r6_a_network_that_swallows_traffic_does_not_hang_the_daemon,
    a_one_shot_command_does_not_wait_out_a_silent_database,
);

fn r6_the_daemon_rides_out_a_database_that_is_down_at_start_and_crashes_later(kind: Kind) {
    let mut server = Server::database(kind).started(&[]);
    let source = Db::create_on(kind, &server.url());
    let repository = source.another();
    let world = World::of(source, repository, tempfile::tempdir().unwrap());
    world.job_is("poll_interval = '50ms'");
    world.insert(1..=1500);
    world.gateway.delay(20);
    server.crash();
    let mut first = world.spawn("serve");
    first.await_log("waiting for it");
    server.start();
    world.gateway.await_count(100);
    let mut standby = world.serve();
    server.crash();
    // The outage lasts longer than the lease.
    sleep_ms(4000);
    server.start();
    world.await_drained();
    standby.stop();
    let log = first.stop();
    world.assert_delivered(1..=1500);
    assert!(
        log.matches("waiting for it").count() <= 3,
        "once at the start, then once for each end: {log}"
    );
    assert!(
        world
            .executions()
            .iter()
            .all(|status| status == "COMPLETED")
    );
}

fn r6_a_network_that_swallows_traffic_does_not_hang_the_daemon(kind: Kind) {
    let world = World::new(kind);
    let proxies = ["repository", "jobs.pitch.source"].map(|section| {
        let proxy = Proxy::start(world.source.port());
        world.set(
            section,
            &format!("url = '{}'", world.source.url_at(proxy.port)),
        );
        proxy
    });
    world.gateway.delay(20);
    let daemon = world.serve();
    for (round, proxy) in (0..).zip(&proxies) {
        world.insert(round * 800 + 1..=round * 800 + 800);
        world.gateway.await_count(round as usize * 800 + 100);
        proxy.set(Mode::Swallow);
        until("the daemon says so", || {
            daemon.log().matches("waiting for it").count() > round as usize
        });
        proxy.set(Mode::Pass);
        world.await_drained();
    }
    world.assert_delivered(1..=1600);
}

fn a_one_shot_command_does_not_wait_out_a_silent_database(kind: Kind) {
    let world = World::new(kind);
    let proxy = Proxy::start(world.source.port());
    world.set(
        "repository",
        &format!("url = '{}'", world.source.url_at(proxy.port)),
    );
    world.gateway.delay(20);
    world.insert(1..=600);
    let mut run = world.spawn("run-job pitch");
    world.gateway.await_count(50);
    proxy.set(Mode::Swallow);
    run.exits(1);
    assert_has(&world.run("run-job pitch", 1), &["no answer within"]);
    proxy.set(Mode::Pass);
    world.run("run-job pitch", 0);
    assert!(world.gateway.repeats(1..=600) <= 8 + 24);
}

#[test]
fn a_gateway_outage_under_a_steady_inflow_adds_few_executions() {
    let world = World::new(Kind::Sqlite);
    world.gateway_is("max_attempts = 1");
    world.gateway.answer_all(Answer::status(503));
    let mut daemon = world.serve();
    for id in 1..=250 {
        world.insert(id..=id);
        sleep_ms(100);
    }
    let executions = world.executions();
    assert!(
        executions.len() <= 16 && executions.contains(&"FAILED".to_owned()),
        "{executions:?}"
    );
    world.gateway.answer_all(Answer::ok());
    world.await_drained();
    let log = daemon.stop();
    world.assert_delivered(1..=250);
    assert_eq!(
        (
            log.matches("is not taking messages").count(),
            log.matches("is back").count()
        ),
        (1, 1),
        "{log}"
    );
}

#[test]
fn a_gateway_that_hangs_is_waited_for() {
    let world = World::new(Kind::Sqlite);
    let proxy = Proxy::start(world.gateway.port);
    world.gateway_is(&format!(
        "url = 'http://127.0.0.1:{}'\ntimeout = '1s'\nmax_attempts = 2",
        proxy.port
    ));
    proxy.set(Mode::Swallow);
    world.insert(1..=100);
    let daemon = world.serve();
    daemon.await_log("timed out");
    // The outage lasts longer than `max_attempts` timeouts.
    sleep_ms(3000);
    proxy.set(Mode::Pass);
    world.await_drained();
    world.assert_delivered(1..=100);
}

#[test]
fn a_message_that_is_always_refused_blocks_no_other() {
    let world = World::new(Kind::Sqlite);
    world.gateway.answer(|request| {
        if request.id() == 1 {
            Answer::status(503)
        } else {
            Answer::ok()
        }
    });
    world.insert(1..=1);
    let daemon = world.serve();
    daemon.await_log("is not taking messages");
    for id in 2..=6 {
        world.insert(id..=id);
        until("only row 1 is left", || world.waiting() == 1);
    }
    world.gateway.assert_once(2..=6);
}

#[test]
fn concurrency_drops_under_429_and_climbs_back() {
    let world = World::new(Kind::Sqlite);
    world.gateway_is("concurrency = 32");
    let (capacity, busy, peak) = (Dial::at(4), Dial::default(), Dial::default());
    let dials = (capacity.clone(), peak.clone());
    world.gateway.answer(move |_| {
        let now = busy.add(1);
        let accepted = now <= dials.0.get();
        dials.1.set(dials.1.get().max(now));
        sleep_ms(if accepted { 50 } else { 0 });
        busy.add(-1);
        if accepted {
            Answer::ok()
        } else {
            Answer::status(429)
        }
    });
    world.insert(1..=3000);
    let _daemon = world.serve();
    world.gateway.await_count(400);
    let refused = world.gateway.requests()[100..400]
        .iter()
        .filter(|request| request.status == 429)
        .count();
    assert!(refused < 100, "{refused} of 300 refused");
    peak.set(0);
    capacity.set(1000);
    world.await_drained();
    assert!(peak.get() >= 30, "{}", peak.get());
    world.assert_delivered(1..=3000);
}

#[test]
fn a_row_withdrawn_while_the_daemon_waits_is_cancelled() {
    let world = World::new(Kind::Sqlite);
    world.gateway.answer_all(Answer::status(503));
    world.insert(1..=2);
    let _daemon = world.serve();
    world.gateway.await_count(2);
    world.source.run("DELETE FROM send_request WHERE id = 1");
    until("it is cancelled", || {
        world
            .repository
            .has("pitcher_result WHERE status = 'CANCELLED'")
    });
    world.gateway.answer_all(Answer::ok());
    world.await_drained();
    world.gateway.assert_once(2..=2);
}
