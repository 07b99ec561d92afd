//! Setting up: `init`, `check`, a dry run, a first few rows, and a schema for a DBA.

use std::fs;

use crate::support::*;

on_every_database!(
    the_printed_schema_needs_no_migration,
    check_names_the_index_that_is_missing
);

fn the_printed_schema_needs_no_migration(kind: Kind) {
    let world = World::new(kind);
    world.set("repository", "migrate = false");
    world.insert(1..=3);
    assert_has(&world.run("run-job pitch", 2), &["pitcher schema"]);
    world
        .repository
        .run(&world.run(&format!("schema {}", kind.name()), 0));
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
        format!(
            "-c new.toml init --source {} --table {table} --gateway {gateway}",
            world.source.url
        )
    };
    assert_has(&world.run(&init("send_requests"), 2), &["`send_request`"]);
    assert_has(
        &world.run(&init("send_request"), 0),
        &["3 rows", "GATEWAY_URL"],
    );
    let text = fs::read_to_string(world.path("new.toml")).unwrap();
    assert_has(
        &text,
        &[
            "recipient = \"phone\"",
            "# where = \"status = 0\"",
            "# key = [\"id\"]",
        ],
    );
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
    assert_has(
        &world.run("check", 0),
        &["2 row(s) wait", "row 1 makes a request", "09:00:00"],
    );
    world
        .source
        .run("UPDATE send_request SET phone = 'none' WHERE id = 1");
    assert_has(&world.run("check", 1), &["FAIL", "not a phone number"]);
    let text = world.run("run-job pitch --dry-run", 0);
    assert_has(
        &text,
        &[
            "no request",
            "POST http://127.0.0.1",
            "token=***",
            "x-api-key: ***",
            r#"{"to":"+821000000002"}"#,
        ],
    );
    assert!(
        !text.contains("hunter22") && !text.contains("Basic"),
        "{text}"
    );
    assert_eq!(
        (
            world.gateway.count(),
            world.waiting(),
            world.executions().len()
        ),
        (0, 2, 0)
    );
}

#[test]
fn completions_name_the_commands() {
    assert_has(
        &World::new(Kind::Sqlite).run("completions bash", 0),
        &["restart-failed", "--dry-run"],
    );
}

fn check_names_the_index_that_is_missing(kind: Kind) {
    let world = World::new(kind);
    assert!(!world.run("check", 0).contains("warn"));
    world.source_is(r#"where = "phone <> ''""#);
    let report = world.run("check", 0);
    let advice = report
        .lines()
        .find_map(|line| line.split_once("no index serves `where`"))
        .unwrap()
        .1;
    world.source.run(advice.split_once("Try: ").unwrap().1);
    assert!(!world.run("check", 0).contains("warn"));
}

#[test]
fn check_names_each_server_that_it_cannot_reach() {
    let (world, port) = (World::new(Kind::Sqlite), Server::unused_port());
    world.set(
        "gateways.spare",
        &format!("url = 'http://127.0.0.1:{port}'"),
    );
    world.set("broker", &format!("url = 'redis://127.0.0.1:{port}'"));
    assert_has(
        &world.run("check", 1),
        &[
            "ok    gateway main",
            "FAIL  gateway spare",
            "FAIL  broker",
            "its key is id",
        ],
    );
    assert_eq!(world.gateway.count(), 0);
}

#[test]
fn a_limit_sends_only_the_first_few() {
    let world = World::new(Kind::Sqlite);
    world.source_is("urgent = 'id = 90'");
    world.insert(1..=100);
    assert_eq!(
        world
            .run("run-job pitch --dry-run --limit 2", 0)
            .matches("POST")
            .count(),
        2
    );
    world.run("run-job pitch --limit 3", 0);
    world.gateway.assert_once([1, 2, 90]);
    world.run("run-job pitch --limit 1000", 0);
    world.assert_delivered(1..=100);
}
