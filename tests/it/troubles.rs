//! What needs a person shows, and one job's trouble leaves the others running.

use std::sync::atomic::{AtomicBool, Ordering};

use pitcher::{Config, Ended, Key, Message, Page, Permit, Pitcher, Result, Scan, Source};

use crate::flows::{WAITS, flow_is, step, touch, trace};
use crate::support::*;

on_every_database!(a_job_of_steps_that_was_killed_shows_as_crashed);

fn a_job_of_steps_that_was_killed_shows_as_crashed(kind: Kind) {
    let world = World::new(kind);
    flow_is(&world, &[step("export", WAITS, "")]);
    let mut run = world.spawn("run-job flow");
    until("the step runs", || trace(&world) == "export");
    world.run("status flow --check", 0);
    run.kill();
    world.expire_leases();
    assert_has(&world.run("status flow --check", 1), &["it crashed"]);
    assert_eq!(
        world.json("executions flow --status failed")[0]["steps"][0]["status"],
        "FAILED"
    );
    assert_has(&world.run("show 1", 0), &["FAILED", "its process died"]);
    touch(&world, "go");
    world.run("restart-failed flow", 0);
    world.run("status flow --check", 0);
}

#[test]
fn a_job_of_steps_that_was_stopped_or_has_nobody_to_fire_it_is_a_trouble() {
    let world = World::new(Kind::Sqlite);
    flow_is(&world, &[step("export", WAITS, "")]);
    let mut run = world.spawn("run-job flow");
    until("the step runs", || trace(&world) == "export");
    run.stop();
    assert_has(
        &world.run("status flow --check", 1),
        &["execution 1 was stopped"],
    );
    world.run("abandon 1", 0);
    world.run("status flow --check", 0);
    world.set("jobs.flow", "schedule = '0 2 * * *'");
    assert_has(
        &world.run("status flow --check", 1),
        &["no node is its master"],
    );
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn a_step_that_no_worker_takes_is_a_trouble() {
    let world = World::new(Kind::Sqlite);
    world.set(
        "broker",
        &format!("url = '{}'", std::env::var("PITCHER_TEST_REDIS").unwrap()),
    );
    flow_is(&world, &[step("export", "true", "mode = 'async'")]);
    world.run("run-job flow", 0);
    assert_has(
        &world.run("status flow --check --max-age 1ms", 1),
        &["no worker takes its steps"],
    );
}

#[test]
fn a_job_that_cannot_start_leaves_the_others_running_and_starts_once_it_can() {
    let world = World::new(Kind::Sqlite);
    world
        .source
        .run("CREATE TABLE other (id INTEGER PRIMARY KEY); INSERT INTO other VALUES (100)");
    world.set("jobs.other", "gateway = 'main'");
    let source = format!("url = '{}'\ntable = 'other'", world.source.url);
    world.set(
        "jobs.other.source",
        &format!("{source}\non_result = 'INSERT INTO log_{{{{ month }}}} VALUES (:id)'"),
    );
    let daemon = world.serve();
    daemon.await_log("no such table");
    world.insert(1..=3);
    world.await_drained();
    assert_has(&world.run("status other --check", 1), &["no such table"]);
    world.source.run(&format!(
        "CREATE TABLE log_{} (id)",
        chrono::Utc::now().format("%Y%m")
    ));
    until("the other job has sent its row", || {
        world.source.count("other") == 0
    });
    world.gateway.assert_once([1, 2, 3, 100]);
}

#[test]
fn a_row_that_cannot_be_queued_is_a_trouble_until_it_is_mended() {
    let world = World::new(Kind::Sqlite);
    world
        .source
        .run("CREATE TABLE outbox (code TEXT UNIQUE); INSERT INTO outbox VALUES (NULL)");
    world.source_is("table = 'outbox'");
    let _daemon = world.serve();
    until("the status says so", || {
        world.run("status", 0).contains("NULL in its key")
    });
    world.run("status --check", 1);
    world.source.run("UPDATE outbox SET code = 'a'");
    until("the status is clear", || {
        !world.run("status", 0).contains("NULL in its key")
    });
}

#[test]
fn sighup_ends_nothing() {
    let world = World::new(Kind::Sqlite);
    let mut daemon = world.serve();
    daemon.signal(Signal::SIGHUP);
    world.insert(1..=3);
    until("the rows are sent, or the daemon is dead", || {
        world.waiting() == 0 || !daemon.is_running()
    });
    assert_has(&daemon.stop(), &["SIGHUP is ignored"]);
}

/// A source that has no rows, and panics at its first read.
struct Panics(AtomicBool);

impl Source for Panics {
    fn columns(&self) -> Vec<String> {
        Vec::new()
    }

    fn read(&self, _: &Scan<'_>) -> Result<Page> {
        assert!(self.0.swap(true, Ordering::SeqCst), "a planted panic");
        Ok(Page::default())
    }

    fn last_key(&self) -> Result<Option<Key>> {
        Ok(None)
    }

    fn count(&self) -> Result<u64> {
        Ok(0)
    }

    fn still_there(&self, messages: &[&Message]) -> Result<Vec<bool>> {
        Ok(vec![false; messages.len()])
    }

    fn remove(&self, _: &[Ended<'_>], _: &Permit) -> Result<()> {
        Ok(())
    }
}

/// No input makes the binary panic, so this goes through the library.
#[test]
fn a_panic_in_one_job_ends_the_daemon_with_exit_code_1() {
    let world = World::new(Kind::Sqlite);
    world.set("jobs.second", "gateway = 'main'");
    let config = Config::load(world.path("pitcher.toml")).unwrap();
    let pitcher = Pitcher::new(config).with_source("second", Panics(AtomicBool::new(false)));
    let daemon = std::thread::spawn(move || pitcher.serve());
    until("the daemon ends", || daemon.is_finished());
    let error = daemon.join().unwrap().unwrap_err();
    assert_eq!(
        (error.exit_code(), error.to_string().as_str()),
        (1, "job `second` panicked")
    );
}

#[test]
fn with_no_master_a_message_is_not_said_to_wait_behind_others() {
    let world = World::new(Kind::Sqlite);
    world
        .source
        .run("ALTER TABLE send_request ADD COLUMN made TEXT DEFAULT '2020-01-01 00:00:00'");
    world.source_is("created_at = 'made'");
    world.insert(1..=1);
    let status = world.run("status --max-age 1s", 0);
    assert_has(
        &status,
        &["no node is its master", "has waited for over 1s"],
    );
    assert!(!status.contains("behind others"), "{status}");
}
