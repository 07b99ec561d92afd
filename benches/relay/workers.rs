//! What more workers add, through each broker.

use std::time::Instant;

use crate::contender::{Pitcher, median};
use crate::rig::{Rig, Rows};
use crate::support::{Server, World, sleep_ms};

const STEPS: usize = 100;

pub fn workers(rig: &Rig) {
    println!(
        "| broker | one worker, requests a second | four workers | ratio | chained steps a second |"
    );
    println!("|---|--:|--:|--:|--:|");
    for program in ["rabbitmq", "redis"] {
        let broker = Server::broker(program);
        let pitcher = Pitcher::on_postgres(rig, Rows::usual(0))
            .with(&format!("url = '{}'", rig.url("slow", false)));
        let world = &pitcher.world;
        world.set("broker", &format!("url = '{}'", broker.url()));
        world.job_is("queue = 'broker'");
        let [one, four] = [1, 4].map(|count| requests_a_second(rig, world, count));
        println!(
            "| {program} | {one:.0} | {four:.0} | {:.2} | {:.0} |",
            four / one,
            steps_a_second(rig, world)
        );
    }
}

fn requests_a_second(rig: &Rig, world: &World, count: usize) -> f64 {
    let mut processes: Vec<_> = (0..count).map(|_| world.worker()).collect();
    let rows = count * 640 * (3 * rig.runs + 5);
    world.repository.run("TRUNCATE pitcher_result");
    Rows::usual(rows).fill(&world.source);
    let mut run = world.spawn("run-job pitch");
    sleep_ms(3000);
    let rate = median((0..rig.runs).map(|_| {
        let (before, started) = (rig.requests(), Instant::now());
        sleep_ms(3000);
        (rig.requests() - before - 1) as f64 / started.elapsed().as_secs_f64()
    }));
    run.exits(0);
    assert_eq!(world.results(), [format!("SENT|{rows}")]);
    processes.iter_mut().for_each(|worker| _ = worker.stop());
    rate
}

/// Each step is one request that waits for the one before, so this is the cost of a hand-over.
fn steps_a_second(rig: &Rig, world: &World) -> f64 {
    let url = rig.url("send", false);
    let step =
        |number| format!("{{ name = 's{number}', mode = 'async', http = {{ url = '{url}' }} }}");
    world.set(
        "jobs.chain",
        &format!(
            "steps = [{}]",
            Vec::from_iter((0..STEPS).map(step)).join(", ")
        ),
    );
    let _worker = world.worker();
    median((0..rig.runs).map(|_| {
        let (before, started) = (rig.requests(), Instant::now());
        world.run("run-job chain --wait", 0);
        assert_eq!(rig.requests() - before - 1, STEPS);
        STEPS as f64 / started.elapsed().as_secs_f64()
    }))
}
