//! How long an operator waits, with 10,000,000 results and 1,000,000 executions stored.

use std::time::Instant;

use crate::contender::{Pitcher, median};
use crate::rig::{Rig, Rows, numbers};
use crate::support::{Kind, World, agent};

const EXECUTIONS: usize = 1_000_000;

/// The row with the key 4567 has this recipient, and is among the oldest.
const COMMANDS: [&str; 19] = [
    "status",
    "check",
    "run-job pitch",
    "executions",
    "executions pitch",
    "executions nightly",
    "executions --status failed",
    "executions nightly --status completed",
    "show 500000",
    "messages",
    "messages --to 010-1000-4567",
    "messages --to 010-9999-9999",
    "messages --key 4567",
    "messages --status rejected",
    "messages --status expired",
    "replay pitch --status failed",
    "prune",
    "pause pitch",
    "resume pitch",
];

const PAGES: [(&str, &str); 6] = [
    ("api/overview?minutes=1440", ""),
    ("api/executions?job=pitch", ""),
    ("api/messages", r#"{"to":"010-1000-4567"}"#),
    ("api/messages", r#"{"status":"REJECTED"}"#),
    ("metrics", ""),
    ("healthz", ""),
];

/// The relay itself writes the results. The executions are copies: one in 1,000 failed, and the
/// oldest 100 are another job's.
fn fill(rig: &Rig, kind: Kind) -> World {
    let world = Pitcher::new(rig, kind, kind, Rows::usual(0))
        .with("batch = 1000\nsuccess = 'index > 0'")
        .world;
    world.job_is("recipient = 'phone'\npoll_interval = '5s'");
    world.set(
        "jobs.nightly",
        "steps = [{ name = 'a', command = ['true'] }]",
    );
    let (db, ids) = (&world.repository, numbers(kind, EXECUTIONS));
    let (job, now) = (
        "CASE WHEN n <= 100 THEN 'nightly' ELSE 'pitch' END",
        chrono::Utc::now().timestamp_millis(),
    );
    let (time, status) = (
        kind.pick("0", "now()", "NOW()"),
        "CASE WHEN n % 1000 = 0 THEN 'FAILED' ELSE 'COMPLETED' END",
    );
    for (table, values) in [
        (
            "BATCH_JOB_INSTANCE",
            format!("n, 0, {job}, CONCAT('key', n)"),
        ),
        (
            "BATCH_JOB_EXECUTION",
            format!("n, 0, n, {time}, {time}, {time}, {status}, {status}, '', {time}"),
        ),
        (
            "BATCH_JOB_EXECUTION_PARAMS",
            "n, 'cycle', 'java.lang.Long', n, 'Y'".to_owned(),
        ),
        (
            "pitcher_instance",
            format!("n, {job}, 'poll', n, 0, 0, 0, {now} - n * 1000"),
        ),
    ] {
        db.run(&format!("INSERT INTO {table} SELECT {values} FROM {ids}"));
    }
    db.run(&format!(
        "INSERT INTO BATCH_STEP_EXECUTION SELECT n, 0, 'dispatch', (n + 3 - (n + 3) % 4) / 4, {time}, {time}, {time}, 'COMPLETED', \
         1, 1, 0, 1, 0, 0, 0, 0, 'COMPLETED', '', {time} FROM {}",
        numbers(kind, 4 * EXECUTIONS)
    ));
    db.run(&format!(
        "INSERT INTO pitcher_throughput SELECT 'pitch', {now} - n * 2000, 200, 1 FROM {}",
        numbers(kind, 43_000)
    ));
    for counter in
        ["JOB_INSTANCE", "JOB_EXECUTION", "STEP_EXECUTION"].map(|name| format!("BATCH_{name}_SEQ"))
    {
        let next = 5 * EXECUTIONS;
        let restart = format!("ALTER SEQUENCE {counter} RESTART WITH {next}");
        db.run(&kind.pick(
            format!("INSERT INTO {counter} VALUES ({next})"),
            restart.clone(),
            restart,
        ));
    }
    let results =
        std::env::var("BENCH_RESULTS").map_or(10_000_000, |count| count.parse().expect("a number"));
    Rows::usual(results).fill(&world.source);
    assert!(
        world
            .command("run-job pitch")
            .output()
            .unwrap()
            .status
            .success()
    );
    assert_eq!(db.count("pitcher_result"), results);
    // Autovacuum would, within a minute or so.
    if kind == Kind::Postgres {
        db.run("VACUUM ANALYZE");
    }
    world
}

fn millis(rig: &Rig, work: impl Fn()) -> f64 {
    median((0..rig.runs).map(|_| {
        let started = Instant::now();
        work();
        started.elapsed().as_secs_f64() * 1000.0
    }))
}

fn time_all(rig: &Rig, world: &World) -> Vec<f64> {
    let command = |line: &&str| {
        millis(rig, || {
            let output = world.command(line).output().unwrap();
            let found = String::from_utf8_lossy(&output.stdout).contains("010****4567");
            assert!(
                output.status.success() && (found || !line.contains("4567")),
                "{line}: {output:?}"
            );
        })
    };
    let mut times: Vec<f64> = COMMANDS.iter().map(command).collect();
    let (_daemon, url) = world.listen();
    times.extend(PAGES.map(|(path, body)| {
        median((0..rig.runs).map(|_| {
            // Long enough for the daemon to forget what it last saw.
            crate::support::sleep_ms(1500);
            let (url, started) = (format!("{url}/{path}"), Instant::now());
            let reply = if body.is_empty() {
                agent().get(url).call()
            } else {
                agent()
                    .post(url)
                    .content_type("application/json")
                    .send(body)
            };
            assert_eq!(reply.unwrap().status(), 200, "{path}");
            started.elapsed().as_secs_f64() * 1000.0
        }))
    }));
    times
}

pub fn answers(rig: &Rig) {
    let times =
        [Kind::Postgres, Kind::Mariadb, Kind::Sqlite].map(|kind| time_all(rig, &fill(rig, kind)));
    println!("| milliseconds | PostgreSQL | MariaDB | SQLite |\n|---|--:|--:|--:|");
    let pages = PAGES.map(|(path, body)| format!("/{path} {body}"));
    for (place, name) in COMMANDS
        .into_iter()
        .chain(pages.iter().map(|page| page.trim()))
        .enumerate()
    {
        println!(
            "| `{name}` | {:.0} | {:.0} | {:.0} |",
            times[0][place], times[1][place], times[2][place]
        );
    }
}
