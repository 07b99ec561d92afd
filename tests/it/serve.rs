//! The daemon: waking, schedules, stopping and logs.

use std::fs;

use chrono::{DateTime, TimeDelta, Timelike, Utc};

use crate::support::*;

on_every_database!(s2_a_fire_runs_once_across_nodes_and_never_overlaps);

#[test]
fn a_backlog_does_not_wait_for_the_next_poll() {
    let world = World::new(Kind::Sqlite);
    world.job_is("poll_interval = '1h'\nmax_queue_size = 100");
    world.insert(1..=1000);
    let mut daemon = world.serve();
    world.await_drained();
    let log = daemon.stop();
    world.assert_delivered(1..=1000);
    assert_eq!(
        log.matches("COMPLETED").count(),
        world.executions().len(),
        "a line for each cycle"
    );
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn the_printed_trigger_wakes_the_reader_even_after_a_lost_connection() {
    let world = World::new(Kind::Postgres);
    world.job_is("poll_interval = '1h'");
    let trigger = world.run("trigger pitch", 0);
    assert_eq!(world.source.count("pg_trigger WHERE NOT tgisinternal"), 0);
    world.source.run(&trigger);
    let _daemon = world.serve();
    let listener = "pg_stat_activity WHERE datname = current_database() AND query LIKE 'LISTEN%'";
    for id in 1..=3 {
        world.insert(id..=id);
        world.await_drained();
        until("it listens", || world.source.has(listener));
        world
            .source
            .run(&format!("SELECT pg_terminate_backend(pid) FROM {listener}"));
    }
    world.assert_delivered(1..=3);
}

fn fires(world: &World) -> Vec<DateTime<Utc>> {
    let times = "SELECT PARAMETER_VALUE FROM BATCH_JOB_EXECUTION_PARAMS WHERE PARAMETER_NAME = 'scheduled_at' ORDER BY JOB_EXECUTION_ID";
    world
        .repository
        .rows(times)
        .iter()
        .map(|time| time.parse().unwrap())
        .collect()
}

fn s2_a_fire_runs_once_across_nodes_and_never_overlaps(kind: Kind) {
    let world = World::new(kind);
    world.job_is("schedule = '* * * * * *'");
    world.gateway.delay(2500);
    world.insert(1..=3);
    let (mut first, mut second) = (world.serve(), world.serve());
    world.run("run-job pitch", 4);
    world.await_drained();
    until("it has fired again", || fires(&world).len() >= 3);
    first.stop();
    let before = fires(&world).len();
    until("the other node fires", || fires(&world).len() >= before + 2);
    second.stop();
    world.assert_delivered(1..=3);
    assert!(
        fires(&world).is_sorted() && world.repository.count("BATCH_JOB_INSTANCE") >= before + 2
    );
    let overlaps = "BATCH_JOB_EXECUTION a JOIN BATCH_JOB_EXECUTION b ON a.JOB_INSTANCE_ID < b.JOB_INSTANCE_ID \
                    WHERE a.STATUS = 'COMPLETED' AND b.START_TIME < a.END_TIME AND a.START_TIME < b.START_TIME";
    assert_eq!(world.repository.count(overlaps), 0);
}

#[test]
fn a_schedule_fires_by_the_clock_of_its_zone() {
    let world = World::new(Kind::Sqlite);
    let fire = (Utc::now() + TimeDelta::seconds(9))
        .with_nanosecond(0)
        .unwrap();
    let local = fire.with_timezone(&chrono_tz::Asia::Kathmandu);
    world.job_is(&format!(
        "schedule = '{}'\ntimezone = 'Asia/Kathmandu'",
        local.format("%-S %-M %-H * * *")
    ));
    world.insert(1..=2);
    let daemon = world.serve();
    daemon.await_log(&format!("fires next at {local}"));
    world.gateway.await_count(1);
    assert!(Utc::now() >= fire);
    world.await_drained();
    assert_eq!(fires(&world), [fire]);
}

/// Returns a daemon that has noticed a fire which was missed while no node was master.
fn serve_after_a_long_absence(world: &World) -> Process {
    let mut first = world.serve();
    first.await_log("fires next");
    first.stop();
    world
        .repository
        .run("UPDATE pitcher_schedule SET served_ms = served_ms - 400 * 86400000");
    let second = world.serve();
    second.await_log("missed the fire");
    second
}

#[test]
fn s3_a_fire_missed_while_down_runs_once_or_is_skipped() {
    for (misfire, runs) in [("once", 1), ("skip", 0)] {
        let world = World::new(Kind::Sqlite);
        let last = (Utc::now() - TimeDelta::hours(2))
            .with_nanosecond(0)
            .unwrap();
        world.job_is(&format!(
            "schedule = '{}'\ntimezone = 'UTC'\nmisfire = '{misfire}'",
            last.format("%-S %-M %-H * * *")
        ));
        world.insert(1..=1);
        let mut second = serve_after_a_long_absence(&world);
        until("the missed fire has run", || world.waiting() == 1 - runs);
        second.stop();
        let mut third = world.serve();
        third.await_log("fires next");
        assert!(!third.stop().contains("missed"));
        assert_eq!(
            (fires(&world), world.gateway.count()),
            (vec![last; runs], runs)
        );
    }
}

#[test]
fn s3_a_job_of_steps_misses_a_fire_in_its_own_zone() {
    for (misfire, runs) in [("once", 1), ("skip", 0)] {
        let world = World::new(Kind::Sqlite);
        let last = (Utc::now() - TimeDelta::hours(2))
            .with_nanosecond(0)
            .unwrap();
        let in_seoul = (last + TimeDelta::hours(9)).format("%-S %-M %-H * * *");
        world.set(
            "jobs.flow",
            "steps = [{ name = 'a', command = ['true'] }]\ntimezone = 'Asia/Seoul'",
        );
        world.set(
            "jobs.flow",
            &format!("schedule = '{in_seoul}'\nmisfire = '{misfire}'"),
        );
        let mut daemon = serve_after_a_long_absence(&world);
        until("the missed fire has run", || {
            world.executions() == vec!["COMPLETED"; runs]
        });
        daemon.stop();
        assert_eq!(fires(&world), vec![last; runs]);
    }
}

#[test]
fn a_second_signal_exits_at_once() {
    let world = World::new(Kind::Sqlite);
    world.gateway_is("timeout = '10m'");
    world.insert(1..=1);
    let gate = world.gateway.stall();
    let mut daemon = world.serve();
    world.gateway.await_count(1);
    daemon.signal(Signal::SIGTERM);
    daemon.await_log("stopping");
    daemon.signal(Signal::SIGINT);
    daemon.exits(130);
    gate.set(1);
    world.run("run-job pitch", 0);
    assert_eq!(world.gateway.repeats(1..=1), 1);
}

#[test]
fn the_daemon_survives_a_table_that_changes_under_it() {
    let world = World::new(Kind::Sqlite);
    let daemon = world.serve();
    world.source.run("ALTER TABLE send_request RENAME TO away");
    daemon.await_log("ERROR");
    world
        .source
        .run("ALTER TABLE away RENAME COLUMN msg TO text; ALTER TABLE away RENAME TO send_request");
    world
        .source
        .run("INSERT INTO send_request VALUES (1, '', 'hello')");
    world.await_drained();
    assert_eq!(world.gateway.requests()[0].json()["text"], "hello");
}

#[test]
fn daily_files_go_by_local_date_and_hold_no_recipient_or_text() {
    let world = World::new(Kind::Sqlite);
    world.set("logs", "dir = 'logs'\nkeep = '7d'");
    world.job_is("recipient = 'phone'");
    fs::create_dir(world.path("logs")).unwrap();
    fs::write(world.path("logs/sent-2020-01-01.jsonl"), "").unwrap();
    world.insert(1..=3);
    world.gateway.answer(|request| {
        Answer::status(if request.id() == 2 { 400 } else { 200 }).body(&request.body)
    });
    // The test needs a zone whose date is not UTC's, and where midnight is at least an hour away.
    let zone = if Utc::now().hour() < 10 {
        chrono_tz::Etc::GMTPlus11
    } else {
        chrono_tz::Etc::GMTMinus14
    };
    let zone = if Utc::now().hour() == 9 {
        chrono_tz::Etc::GMTPlus12
    } else {
        zone
    };
    let mut command = world.command("run-job pitch");
    command.env("TZ", zone.name());
    world.start(command).exits(0);

    let today = Utc::now().with_timezone(&zone).date_naive();
    let [main, sent, failed] = ["pitcher-@.log", "sent-@.jsonl", "failed-@.jsonl"].map(|name| {
        fs::read_to_string(
            world
                .path("logs")
                .join(name.replace('@', &today.to_string())),
        )
        .unwrap()
    });
    assert_has(&main, &["2 sent, 1 rejected"]);
    let line: serde_json::Value = serde_json::from_str(&failed).unwrap();
    let fields = ["status", "key", "to", "reason"].map(|name| line[name].as_str().unwrap());
    assert_eq!(
        (fields, sent.lines().count()),
        (["REJECTED", "2", "010****0002", "HTTP 400"], 2)
    );
    assert!(
        [main, sent, failed]
            .iter()
            .all(|log| !log.contains("0100000000") && !log.contains("code "))
    );
    assert_eq!(fs::read_dir(world.path("logs")).unwrap().count(), 3);
}
