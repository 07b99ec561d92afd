//! Setting up, and the two incidents: a customer got no message, and a wrong campaign was queued.

use std::fs;

use serde_json::Value;

use crate::support::*;

on_every_database!(
    the_customer_got_no_sms,
    we_queued_the_wrong_campaign,
    status_tells_a_monitor_of_trouble,
    the_printed_schema_needs_no_migration,
);

fn found(world: &World, arguments: &str) -> Vec<String> {
    let found = world.json(&format!("messages {arguments}"));
    let line = |one: &Value| ["key", "status", "detail"].map(|field| one[field].as_str().unwrap()).join(" ");
    found.as_array().unwrap().iter().map(line).collect()
}

fn the_customer_got_no_sms(kind: Kind) {
    let world = World::new(kind);
    assert_has(&world.run("messages --to 01000000001", 2), &["`recipient`"]);
    world.job_is("recipient = 'phone'");
    world.insert(1..=300);
    world.source.run("INSERT INTO send_request VALUES (301, '+82 10-0000-0001', 'code 301')");
    assert_eq!(found(&world, "--key 2"), ["2 WAITING no node is running the job"]);
    world
        .gateway
        .answer(|request| if request.id() == 1 { Answer::status(400).body("blocked") } else { Answer::ok() });
    world.run("run-job pitch", 0);
    let both = found(&world, "--to 010-0000-0001 --since 2h");
    assert_eq!(both.len(), 2);
    assert_has(&both.join("\n"), &["301 SENT", "1 REJECTED", "blocked"]);
    assert_eq!(found(&world, "--status sent --limit 1000").len(), 300);
    assert!(found(&world, "--key 1 --since 1ms").is_empty());
    let id = world.json("messages --status rejected")[0]["message_id"].as_str().unwrap().to_owned();
    let text = world.run(&format!("messages --id {id}"), 0);
    assert!(text.contains("010****0001") && !text.contains("code 1") && !text.contains("SENT"), "{text}");

    world.gateway.answer_all(Answer::status(503));
    world.insert([400]);
    let _daemon = world.serve();
    until("it is queued", || found(&world, "--key 400").iter().map(|line| &line[..10]).eq(["400 QUEUED"]));
}

fn we_queued_the_wrong_campaign(kind: Kind) {
    let world = World::new(kind);
    world.gateway_is("rate = 50");
    world.insert(1..=3000);
    let mut daemon = world.serve();
    world.gateway.await_count(10);
    world.run("pause pitch", 0);
    daemon.await_log("paused");
    until("every cycle has ended", || !world.executions().contains(&"STARTED".to_owned()));
    let sent = world.gateway.count();
    assert_has(&found(&world, "--key 3000")[0], &["the job is paused"]);
    daemon.kill();
    assert_has(&world.run("run-job pitch", 0), &["pitcher resume pitch"]);
    let _daemon = world.serve();
    sleep_ms(500);
    assert_eq!(world.gateway.count(), sent);

    world.source.run("DELETE FROM send_request WHERE id < 3000");
    world.run("resume pitch", 0);
    world.await_drained();
    assert_eq!((world.gateway.count(), world.gateway.taken().len()), (sent + 1, sent + 1));
    assert_eq!(world.gateway.requests()[sent].id(), 3000);
}

fn status_tells_a_monitor_of_trouble(kind: Kind) {
    let world = World::new(kind);
    world.insert(1..=5);
    assert_has(&world.run("status --check", 1), &["no node is its master"]);
    assert_eq!(world.json("status")[0]["backlog"], 5);
    world.gateway.answer(|request| Answer::status(if request.id() == 1 { 400 } else { 200 }));
    let daemon = world.serve();
    daemon.await_log("COMPLETED");
    let status = &world.json("status --check")[0];
    assert_eq!([&status["backlog"], &status["sent_last_minute"], &status["failed_last_minute"]], [0, 4, 1]);
    assert_has(status["master"].as_str().unwrap(), &[&daemon.pid().to_string()]);
    world.gateway.answer_all(Answer::status(503));
    world.insert([6]);
    until("the wait is a trouble", || world.run("status --max-age 1s", 0).contains("has waited for over 1s"));
    world.run("status --check --max-age 1s", 1);
}

fn the_printed_schema_needs_no_migration(kind: Kind) {
    let world = World::new(kind);
    world.set("repository", "migrate = false");
    world.insert(1..=3);
    assert_has(&world.run("run-job pitch", 2), &["pitcher schema"]);
    world.repository.run(&world.run(&format!("schema {}", kind.pick("sqlite", "postgres", "mariadb")), 0));
    world.run("run-job pitch", 0);
    world.assert_delivered(1..=3);
}

#[test]
fn init_writes_a_config_that_works_and_holds_no_secret() {
    let world = World::new(Kind::Sqlite);
    world.source.run("ALTER TABLE send_request ADD status INT");
    world.insert(1..=3);
    let gateway = format!("{}/send?api_key=hunter22", world.gateway.url());
    let init = |table: &str| {
        format!("-c new.toml init --source {} --table {table} --gateway {gateway}", world.source.url)
    };
    assert_has(&world.run(&init("send_requests"), 2), &["`send_request`"]);
    assert_has(&world.run(&init("send_request"), 0), &["3 rows", "GATEWAY_URL"]);
    let text = fs::read_to_string(world.path("new.toml")).unwrap();
    assert_has(&text, &["recipient = \"phone\"", "# where = \"status = 0\""]);
    assert!(!text.contains("hunter22"));
    assert_has(&world.run(&init("send_request"), 2), &["exists"]);
    let mut run = world.command("-c new.toml run-job pitch");
    run.env("GATEWAY_URL", &gateway);
    world.start(run).exits(0);
    world.gateway.assert_once(1..=3);
}

#[test]
fn check_and_a_dry_run_send_nothing_and_show_no_secret() {
    let world = World::new(Kind::Sqlite);
    world.gateway_is(&format!(
        "url = 'http://app:hunter22@127.0.0.1:{}/send?token=a%2Fb'",
        world.gateway.port
    ));
    world.gateway_is("headers = { X-Api-Key = 'abc' }\nbody = { to = '{{ phone | e164 }}' }");
    world.job_is("schedule = '0 9 * * *'");
    world.insert(1..=2);
    assert_has(&world.run("check", 0), &["2 row(s) wait", "row 1 makes a request", "09:00:00"]);
    world.source.run("UPDATE send_request SET phone = 'none' WHERE id = 1");
    assert_has(&world.run("check", 1), &["FAIL", "not a phone number"]);
    let text = world.run("run-job pitch --dry-run", 0);
    assert_has(
        &text,
        &["no request", "POST http://127.0.0.1", "token=***", "x-api-key: ***", r#"{"to":"+821000000002"}"#],
    );
    assert!(!text.contains("hunter22") && !text.contains("Basic"), "{text}");
    assert_eq!((world.gateway.count(), world.waiting(), world.executions().len()), (0, 2, 0));
}

#[test]
fn completions_name_the_commands() {
    assert_has(&World::new(Kind::Sqlite).run("completions bash", 0), &["restart-failed", "--dry-run"]);
}
