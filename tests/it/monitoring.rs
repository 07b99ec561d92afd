//! What a monitor sees: `status --check`, `/metrics`, `/healthz` and `on_failure`.

use std::fs;

use crate::support::*;

on_every_database!(
    status_tells_a_monitor_of_trouble,
    the_oldest_wait_goes_by_the_tables_own_times
);

fn get(url: &str, header: (&str, &str)) -> (u16, String) {
    let mut reply = agent().get(url).header(header.0, header.1).call().unwrap();
    (
        reply.status().as_u16(),
        reply.body_mut().read_to_string().unwrap(),
    )
}

const PLAIN: (&str, &str) = ("accept", "*/*");

fn status_tells_a_monitor_of_trouble(kind: Kind) {
    let world = World::new(kind);
    world.insert(1..=5);
    assert_has(&world.run("status --check", 1), &["no node is its master"]);
    assert_eq!(world.json("status")[0]["backlog"], 5);
    world
        .gateway
        .answer(|request| Answer::status(if request.id() == 1 { 400 } else { 200 }));
    let daemon = world.serve();
    daemon.await_log("COMPLETED");
    until("a heartbeat has the rate", || {
        let status = &world.json("status")[0];
        [
            &status["backlog"],
            &status["sent_last_minute"],
            &status["failed_last_minute"],
        ] == [0, 4, 1]
    });
    assert_has(
        &world.run("status --check", 0),
        &[&daemon.pid().to_string(), "main ok"],
    );
    world.gateway.answer_all(Answer::status(503));
    world.insert([6]);
    until("the wait is a trouble", || {
        let status = world.run("status --max-age 1s", 0);
        status.contains("has waited for over 1s, and is stuck")
            && status.contains("gateway main: HTTP 503")
    });
    world.run("status --check --max-age 1s", 1);
}

fn the_oldest_wait_goes_by_the_tables_own_times(kind: Kind) {
    let world = World::new(kind);
    for column in ["made", "due"] {
        world.source.run(&format!(
            "ALTER TABLE send_request ADD {column} {}",
            kind.pick("TEXT", "TIMESTAMP", "DATETIME")
        ));
    }
    world.source_is("created_at = 'made'\nsend_at = 'due'");
    let ago = |hours| {
        kind.pick(
            format!("datetime('now', '-{hours} hours')"),
            format!("now() - interval '{hours} hours'"),
            format!("NOW() - INTERVAL {hours} HOUR"),
        )
    };
    world.source.run(&format!(
        "INSERT INTO send_request (id, made, due) VALUES (1, {}, {}), (2, {}, NULL)",
        ago(9),
        ago(2),
        ago(3)
    ));
    assert_eq!(
        world.json("status")[0]["oldest_wait_ms"].as_i64().unwrap() / 3_500_000,
        3
    );
    assert_has(&world.run("check", 0), &["2 row(s) wait, the oldest for "]);
}

#[test]
fn metrics_and_health_follow_progress() {
    let world = World::new(Kind::Sqlite);
    world.job_is("stuck_after = '2s'");
    world.insert(1..=3);
    let (_daemon, url) = world.listen();
    let (health, metrics) = (
        || get(&format!("{url}/healthz"), PLAIN).0,
        || get(&format!("{url}/metrics"), PLAIN).1,
    );
    world.await_drained();
    until("it is well", || health() == 200);
    assert_has(
        &metrics(),
        &[
            r#"pitcher_messages_total{job_name="pitch",status="sent"} 3"#,
            r#"pitcher_gateway_request_duration_seconds_count{gateway="main"} 3"#,
            r#"pitcher_role{job_name="pitch",role="master"} 1"#,
            "pitcher_last_poll_age_seconds{",
        ],
    );
    world.gateway.answer_all(Answer::status(503));
    world.insert([4]);
    until("it is not well", || {
        health() == 503 && metrics().contains(r#"failing{gateway="main",job_name="pitch"} 1"#)
    });
    let text = metrics();
    assert_has(
        &text,
        &[
            r#"pitcher_backlog_rows{job_name="pitch"} 1"#,
            r#"pitcher_healthy{job_name="pitch"} 0"#,
        ],
    );
    let rules = include_str!("../../examples/prometheus-alerts.yml");
    let names = rules.split(|character: char| !character.is_alphanumeric() && character != '_');
    assert_has(
        &text,
        &Vec::from_iter(names.filter(|name| name.starts_with("pitcher_"))),
    );
    world.gateway.answer_all(Answer::ok());
    until("it is well again", || health() == 200);
}

#[test]
fn only_this_machine_or_a_token_gets_in() {
    let world = World::new(Kind::Sqlite);
    world.set("server", "listen = '192.0.2.1:8080'");
    assert_has(&world.run("status", 2), &["server.listen", "`token`"]);
    let statuses = |header| {
        let (mut daemon, url) = world.listen();
        until("it is well", || {
            get(&format!("{url}/healthz"), PLAIN).0 == 200
        });
        let statuses =
            ["metrics", "api/executions"].map(|path| get(&format!("{url}/{path}"), header).0);
        daemon.stop();
        statuses
    };
    assert_eq!(
        [statuses(PLAIN), statuses(("x-forwarded-for", "192.0.2.1"))],
        [[200; 2], [403; 2]]
    );
    world.gateway_is("receipt_secret = 'open-sesame'");
    assert_eq!(statuses(PLAIN), [403; 2]);
    world.set("server", "token = 'a-long-token'");
    let bearing = |token| statuses(("authorization", token));
    assert_eq!(
        [
            statuses(PLAIN),
            bearing("Bearer a-long"),
            bearing("Bearer a-long-token")
        ],
        [[401; 2], [401; 2], [200; 2]]
    );
}

const NOTES_THE_CALL: &str =
    r#"on_failure = { command = ['sh', '-c', 'echo "$PITCHER_EVENT" >>calls'] }"#;

fn calls(world: &World) -> Vec<String> {
    fs::read_to_string(world.path("calls"))
        .unwrap_or_default()
        .lines()
        .map(str::to_owned)
        .collect()
}

#[test]
fn two_nodes_call_on_failure_once_for_each_time_that_a_relay_is_stuck() {
    let world = World::new(Kind::Sqlite);
    world.job_is(&format!("stuck_after = '3s'\n{NOTES_THE_CALL}"));
    let _daemons = [world.serve(), world.serve()];
    for round in 1..=2 {
        world.gateway.answer_all(Answer::status(503));
        world.insert([round as i64]);
        until("it is called", || calls(&world).len() >= round);
        // A look that calls nothing leaves no trace, so both nodes are given time for two more.
        sleep_ms(2000);
        assert_eq!(calls(&world).len(), round);
        world.gateway.answer_all(Answer::ok());
        until("the alarm is cleared", || {
            !world.repository.has("pitcher_alarm")
        });
        // The other node must also see the relay healthy before it is stuck again.
        sleep_ms(1500);
    }
    assert_has(
        &calls(&world)[0],
        &[r#""type":"relay.stuck""#, "has waited for over 3s"],
    );
}

#[test]
fn urgent_rows_that_are_stuck_during_a_pause_raise_the_alarm_until_it_is_heard() {
    let world = World::new(Kind::Sqlite);
    world.job_is("stuck_after = '1s'\non_failure = { command = ['sh', '-c', 'echo >>calls; [ $(wc -l <calls) = 2 ]'] }");
    world.source_is("urgent = 'id = 1'");
    world.run("pause pitch --except-urgent", 0);
    world.gateway.answer_all(Answer::status(503));
    world.insert([1]);
    let _daemon = world.serve();
    until("it is called again", || calls(&world).len() == 2);
}

#[test]
fn runs_from_cron_call_on_failure_once() {
    let world = World::new(Kind::Sqlite);
    world.job_is(&format!("stuck_after = '1s'\n{NOTES_THE_CALL}"));
    world
        .gateway
        .answer_all(Answer::status(503).header("retry-after", "60"));
    world.insert([1]);
    for _ in 0..3 {
        world.run("run-job pitch", 1);
        // The row must grow older than `stuck_after`.
        sleep_ms(1000);
    }
    assert_eq!(calls(&world).len(), 1);
}
