//! What the first release wrote, opened with today's binary. `tests/fixtures/v1/README.md` says
//! what it holds.
//!
//! The fixtures grow older, so nothing here asks for a period of time. The default retention keeps
//! their results and named instances for ever, and counts the age of their open cycles from when a
//! test ends them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::flows::{touch, trace};
use crate::support::*;

on_every_database!(
    results_and_history_are_listed_and_found,
    a_pause_holds_and_then_the_queue_goes_out_under_its_ids,
    a_message_in_flight_under_hold_is_not_repeated,
    a_failed_job_restarts_at_its_failed_step,
    a_stored_result_can_be_replayed,
    the_printed_script_upgrades_by_hand,
);

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/fixtures/v1")
        .join(name)
}

fn read(name: &str) -> String {
    fs::read_to_string(fixture(name)).unwrap()
}

/// Returns a world whose `repository` has the dump, source tables included, and whose config is the
/// dump's.
fn released(kind: Kind) -> World {
    let world = World::new(kind);
    world.source.run("DROP TABLE send_request");
    // A dump changes the settings of its session, so it gets a connection of its own.
    world
        .repository
        .another()
        .run(&read(&format!("{}.sql", kind.name())));
    world.expire_leases();
    let config = read("pitcher.toml")
        .replace("${DATABASE_URL}", &world.repository.url)
        .replace("${GATEWAY_URL}", &world.gateway.url());
    fs::write(world.path("pitcher.toml"), config).unwrap();
    assert_eq!(version(&world), "1");
    world
}

fn version(world: &World) -> String {
    world
        .repository
        .rows("SELECT version FROM pitcher_schema")
        .concat()
}

/// Returns the message id that the first release gave to each row.
fn released_ids(kind: Kind) -> BTreeMap<i64, String> {
    serde_json::from_str(&read(&format!("{}.ids.json", kind.name()))).unwrap()
}

/// Checks that the gateway got these rows once each, under the ids that they had, and nothing else.
#[track_caller]
fn assert_sent_under_old_ids(world: &World, rows: impl IntoIterator<Item = i64>) {
    let ids = released_ids(world.repository.kind);
    let expected: BTreeMap<_, _> = rows
        .into_iter()
        .map(|row| (row, vec![ids[&row].clone()]))
        .collect();
    assert_eq!(world.gateway.taken(), expected);
}

/// Returns the named fields of each item that a command lists, sorted.
#[track_caller]
fn listed(world: &World, command: &str, fields: &[&str]) -> Vec<String> {
    let line = |item: &serde_json::Value| {
        Vec::from_iter(fields.iter().map(|field| item[field].as_str().unwrap())).join(" ")
    };
    let mut lines: Vec<_> = world
        .json(command)
        .as_array()
        .unwrap()
        .iter()
        .map(line)
        .collect();
    lines.sort();
    lines
}

#[track_caller]
fn messages(world: &World, search: &str) -> Vec<String> {
    listed(world, &format!("messages {search}"), &["key", "status"])
}

fn results_and_history_are_listed_and_found(kind: Kind) {
    let (world, ids) = (released(kind), released_ids(kind));
    assert_eq!(
        messages(&world, "pitch"),
        [
            "1 SENT",
            "2 SENT",
            "3 SENT",
            "4 REJECTED",
            "5 QUEUED",
            "6 QUEUED",
            "7 QUEUED",
            "8 QUEUED"
        ]
    );
    assert_eq!(version(&world), "2");
    assert_eq!(messages(&world, "--to 010-0000-0002"), ["2 SENT"]);
    assert_eq!(messages(&world, "--to 01000000006"), ["6 QUEUED"]);
    assert_eq!(messages(&world, "pitch --key 3"), ["3 SENT"]);
    assert_eq!(messages(&world, &format!("--id {}", ids[&1])), ["1 SENT"]);
    assert_eq!(messages(&world, "--status rejected"), ["4 REJECTED"]);
    assert_has(
        &world.run("messages --status rejected", 0),
        &["no such number"],
    );

    assert_eq!(
        listed(&world, "executions pitch", &["status"]),
        ["COMPLETED", "STOPPED"]
    );
    assert_eq!(
        listed(&world, "executions nightly", &["status"]),
        ["FAILED"]
    );
    assert_eq!(
        listed(&world, "executions payments", &["job"]),
        ["payments"]
    );
    assert_has(
        &world.run("show 3", 0),
        &["2025-01-15", "export", "upload", "exit status: 1"],
    );
    world.run("run-job pitch day=2025-01-15,date", 3);
    assert_eq!(world.gateway.count(), 0);
}

fn a_pause_holds_and_then_the_queue_goes_out_under_its_ids(kind: Kind) {
    let world = released(kind);
    assert_has(&world.run("status pitch", 0), &["paused"]);
    world.run("run-job pitch", 0);
    assert_eq!(
        (
            world.gateway.count(),
            world.repository.count("send_request")
        ),
        (0, 4)
    );

    world.run("resume pitch", 0);
    world.run("restart-failed pitch", 0);
    world.run("run-job pitch", 0);
    assert_sent_under_old_ids(&world, 5..=8);
    assert!(
        world
            .gateway
            .requests()
            .iter()
            .any(|request| request.json()["msg"] == "주문 5")
    );
    assert_eq!(world.results(), ["REJECTED|1", "SENT|7"]);
    assert_eq!(world.repository.count("send_request"), 0);
    assert_eq!(
        world
            .repository
            .count("pitcher_chunk WHERE job_name = 'pitch'"),
        0
    );
}

fn a_message_in_flight_under_hold_is_not_repeated(kind: Kind) {
    let world = released(kind);
    world.run("run-job payments", 0);
    assert_sent_under_old_ids(&world, [103]);
    assert_eq!(
        messages(&world, "payments"),
        ["101 UNKNOWN", "102 UNKNOWN", "103 SENT"]
    );
    assert_eq!(
        messages(&world, &format!("--id {}", released_ids(kind)[&101])),
        ["101 UNKNOWN"]
    );
    assert_eq!(world.repository.count("payment_notice"), 0);
}

fn a_failed_job_restarts_at_its_failed_step(kind: Kind) {
    let world = released(kind);
    touch(&world, "go");
    world.run("run-job nightly day=2025-01-15", 0);
    assert_eq!(trace(&world), "upload 2025-01-15 announce 2025-01-15");
    assert_eq!(
        world
            .repository
            .count("BATCH_JOB_EXECUTION WHERE JOB_INSTANCE_ID = 3"),
        2
    );
    world.run("run-job nightly day=2025-01-15", 3);
}

fn a_stored_result_can_be_replayed(kind: Kind) {
    let world = released(kind);
    world.run("resume pitch", 0);
    world.run("restart-failed pitch", 0);
    world.run("replay pitch --status rejected --yes", 0);
    world.gateway.assert_once(4..=8);
    assert_eq!(
        messages(&world, "--to 01000000004"),
        ["4 REJECTED", "4 SENT"]
    );
}

fn the_printed_script_upgrades_by_hand(kind: Kind) {
    let world = released(kind);
    let config = fs::read_to_string(world.path("pitcher.toml")).unwrap();
    fs::write(
        world.path("pitcher.toml"),
        config.replace("[repository]", "[repository]\nmigrate = false"),
    )
    .unwrap();
    assert_has(
        &world.run("run-job payments", 2),
        &["version 1", "--from 1"],
    );
    assert_eq!((version(&world).as_str(), world.gateway.count()), ("1", 0));

    let mut schema = world.spawn(&format!("schema {} --from 1", kind.name()));
    schema.exits(0);
    world.repository.run(&schema.stdout());
    assert_eq!(version(&world), "2");
    world.run("resume pitch", 0);
    world.run("restart-failed pitch", 0);
    assert_sent_under_old_ids(&world, 5..=8);
    assert_eq!(world.results(), ["REJECTED|1", "SENT|7"]);
}

#[test]
fn the_released_example_configs_load() {
    let examples: Vec<_> = fs::read_dir(fixture("examples"))
        .unwrap()
        .map(Result::unwrap)
        .collect();
    assert_eq!(examples.len(), 7);
    for example in examples {
        let world = World::new(Kind::Sqlite);
        fs::copy(example.path(), world.path("pitcher.toml")).unwrap();
        let mut command = world.command("executions");
        for service in [
            "FCM", "KANNEL", "LEDGER", "NTFY", "PUSH", "SMS", "SOLAPI", "UMS",
        ] {
            command.env(format!("{service}_URL"), world.gateway.url());
        }
        for secret in [
            "KANNEL_PASSWORD",
            "RECEIPT_SECRET",
            "SOLAPI_KEY",
            "SOLAPI_SECRET",
        ] {
            command.env(secret, "made-up-for-this-test");
        }
        command
            .env("SOURCE_URL", &world.source.url)
            .env("LISTEN", "127.0.0.1:0");
        world.start(command).exits(0);
    }
}

/// A repository that has run a migration never runs it again, so an edit would reach only new ones.
#[test]
fn the_first_migration_is_the_released_one() {
    for (dialect, released) in [
        (
            "mysql",
            "d478d73040a0592e888cb2d402a61d9d429fb57ddd4d76f4c2e7fe549c83ecc7",
        ),
        (
            "postgres",
            "185c853a79217e1f19b7e207dbd0da1af649d14b1e00a5538079529bb4724b54",
        ),
        (
            "sqlite",
            "7f9faed3fb7ed6a28e595a5820a3d6335efb7ba816eceaa02dc92a9d48cb481b",
        ),
    ] {
        let file = format!(
            "{}/migrations/{dialect}/0001_queue_and_results.sql",
            env!("CARGO_MANIFEST_DIR")
        );
        let digest = ring::digest::digest(&ring::digest::SHA256, &fs::read(&file).unwrap());
        assert_eq!(
            hex::encode(digest),
            released,
            "{file} was edited. Add a migration instead"
        );
    }
}
