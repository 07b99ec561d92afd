//! SIGKILL at random moments, in every step, counted at the gateway.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use crate::support::*;

on_every_database!(
    kills_lose_nothing_and_repeat_only_what_was_in_doubt,
    kills_under_hold_repeat_nothing
);

const STEPS: [&str; 4] = ["read", "dispatch", "delete", "complete"];
const CONCURRENCY: usize = 8;

/// Kills runs until each step has been hit. Returns how many rows there are, and when each kill
/// was.
fn kill_in_every_step(world: &World) -> (i64, Vec<Instant>) {
    let mut random = fastrand::Rng::with_seed(2);
    let (mut rows, mut kills, mut hit) = (0, Vec::new(), BTreeSet::new());
    world.run("run-job pitch", 0);
    world.job_is("max_queue_size = 600");
    world.gateway.delay(2);
    for round in 0.. {
        if round >= 10 && hit.len() == STEPS.len() {
            break;
        }
        assert!(round < 200, "only these steps were hit: {hit:?}");
        if world.waiting() < 300 {
            world.insert(rows + 1..=rows + 400);
            rows += 400;
        }
        let missed = STEPS
            .iter()
            .find(|step| !hit.contains(**step))
            .filter(|_| round >= 10);
        let target = missed.unwrap_or(&STEPS[round % 4]);
        let earlier = world
            .repository
            .rows("SELECT COALESCE(MAX(STEP_EXECUTION_ID), 0) FROM BATCH_STEP_EXECUTION")
            .remove(0);
        let running = format!(
            "BATCH_STEP_EXECUTION WHERE STATUS = 'STARTED' AND STEP_EXECUTION_ID > {earlier}"
        );
        let requests_before = world.gateway.count();
        // A polling cycle commits its `read` in one piece, so only a named instance dies in it.
        let mut run = world.spawn(&format!(
            "run-job pitch {}",
            if *target == "read" || round % 3 == 2 {
                format!("n={round}")
            } else {
                String::new()
            }
        ));
        while run.is_running()
            && !world
                .repository
                .has(&format!("{running} AND STEP_NAME = '{target}'"))
        {
            std::thread::sleep(Duration::from_micros(500));
        }
        if round == 1 {
            // At least one kill must come while requests are under way.
            world.gateway.await_count(requests_before + 1);
        } else {
            let longest = if *target == "dispatch" { 200_000 } else { 2000 };
            std::thread::sleep(Duration::from_micros(random.u64(0..longest)));
        }
        run.kill();
        world.gateway.await_disconnected();
        kills.push(Instant::now());
        hit.extend(
            world
                .repository
                .rows(&format!("SELECT STEP_NAME FROM {running}")),
        );
        world.expire_leases();
    }
    // Named instances that hold more than the queue's size wait for each other.
    world.job_is("max_queue_size = 50000");
    world.run("restart-failed", 0);
    world.run("run-job pitch", 0);
    assert_eq!(
        (world.waiting(), world.repository.count("pitcher_result")),
        (0, rows as usize)
    );
    assert_eq!(
        world.repository.count("pitcher_chunk") + world.repository.count("pitcher_journal"),
        0
    );
    assert_eq!(
        world
            .repository
            .count("BATCH_JOB_EXECUTION WHERE END_TIME IS NULL"),
        0
    );
    assert_eq!(
        world
            .repository
            .count("pitcher_instance WHERE finished_ms IS NULL"),
        0
    );
    (rows, kills)
}

fn kills_lose_nothing_and_repeat_only_what_was_in_doubt(kind: Kind) {
    let world = World::new(kind);
    let (rows, kills) = kill_in_every_step(&world);
    assert!(
        world.gateway.repeats(1..=rows) > 0,
        "no kill caught a request in flight"
    );
    assert_eq!(world.results(), [format!("SENT|{rows}")]);

    let requests = world.gateway.requests();
    let last_arrival: HashMap<i64, Instant> = requests
        .iter()
        .map(|request| (request.id(), request.arrived))
        .collect();
    for run in requests.chunk_by(|a, b| {
        kills.partition_point(|kill| *kill < a.arrived)
            == kills.partition_point(|kill| *kill < b.arrived)
    }) {
        // The very last requests may have started well before they arrived.
        let Some(late) = run.iter().rev().nth(CONCURRENCY) else {
            continue;
        };
        let repeated = run
            .iter()
            .filter(|request| last_arrival[&request.id()] > request.arrived);
        let old = repeated
            .filter(|request| request.answered.unwrap() + Duration::from_millis(50) < late.arrived);
        // An answer that a sender had not yet read is still in flight.
        assert!(
            old.count() <= CONCURRENCY,
            "outcomes older than 50 ms were repeated"
        );
    }
}

fn kills_under_hold_repeat_nothing(kind: Kind) {
    let world = World::new(kind);
    world.gateway_is("on_unknown = 'hold'");
    let (rows, kills) = kill_in_every_step(&world);
    let unknown = world
        .repository
        .rows("SELECT source_key FROM pitcher_result WHERE status = 'UNKNOWN'");
    let taken = world.gateway.taken();
    assert!(
        taken.values().all(|ids| ids.len() == 1),
        "a message was repeated"
    );
    assert!((1..=rows).all(|row| taken.contains_key(&row) || unknown.contains(&row.to_string())));
    assert!(
        (1..=kills.len() * 3 * CONCURRENCY).contains(&unknown.len()),
        "{} in doubt",
        unknown.len()
    );
    assert_eq!(
        world
            .repository
            .count("pitcher_result WHERE status = 'SENT'")
            + unknown.len(),
        rows as usize
    );
}
