//! What pitcher costs an application that inserts and updates its own fresh rows.
//!
//! The application, pitcher and the database share the processor here, and the figure is meant to
//! show waiting for pitcher's locks. So each transaction thinks for a fixed time, which is long
//! beside the processor time that it needs. It holds a row meanwhile, as a real one would.

use std::thread;
use std::time::{Duration, Instant};

use crate::contender::{Pitcher, median};
use crate::rig::{Rig, Rows};
use crate::support::{Db, Dial, Kind, World, sleep_ms};

const SESSIONS: u64 = 4;
const THINK_MILLIS: u64 = 25;
/// A transaction updates two of the rows that its session inserted this recently.
const FRESH_ROWS: usize = 8;
const BACKLOG: usize = 200_000;
const PERIOD: Duration = Duration::from_secs(4);

#[derive(Default)]
struct Load {
    /// Transactions a second.
    rate: f64,
    errors: usize,
}

pub fn neighbour(rig: &Rig) {
    println!(
        "| database | pitcher | transactions a second, alone | beside pitcher | ratio | errors |"
    );
    println!("|---|---|--:|--:|--:|--:|");
    for kind in [Kind::Postgres, Kind::Mariadb] {
        let world = &Pitcher::new(rig, kind, kind, Rows::usual(0)).world;
        let last_id = Dial::at(BACKLOG as i64);
        let (mut alone, mut draining, mut keeping_up) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..rig.runs {
            Rows::usual(BACKLOG).fill(&world.source);
            alone.push(for_a_period(world, &last_id));
            let mut daemon = world.serve();
            let backlog = format!("send_request WHERE id = {BACKLOG}");
            draining.push(apply_load(world, &last_id, || world.source.has(&backlog)));
            // Only now does pitcher send each row while the application still updates it.
            keeping_up.push(for_a_period(world, &last_id));
            world.await_drained();
            daemon.stop();
        }
        let rate = |loads: &[Load]| median(loads.iter().map(|load| load.rate));
        for (name, loads) in [("drains a backlog", draining), ("keeps up", keeping_up)] {
            println!(
                "| {} | {name} | {:.0} | {:.0} | {:.0}% | {} |",
                kind.name(),
                rate(&alone),
                rate(&loads),
                100.0 * rate(&loads) / rate(&alone),
                loads.iter().map(|load| load.errors).sum::<usize>()
            );
        }
    }
}

fn for_a_period(world: &World, last_id: &Dial) -> Load {
    let started = Instant::now();
    apply_load(world, last_id, || started.elapsed() < PERIOD)
}

/// Runs the application for as long as `goes_on` holds.
fn apply_load(world: &World, last_id: &Dial, goes_on: impl Fn() -> bool) -> Load {
    let done = &Dial::default();
    thread::scope(|scope| {
        let sessions = Vec::from_iter((0..SESSIONS).map(|seed| {
            let db = world.source.another();
            scope.spawn(move || run_session(&db, seed, last_id, done))
        }));
        while goes_on() {
            sleep_ms(100);
        }
        done.set(1);
        let mut total = Load::default();
        for session in sessions {
            let load = session.join().unwrap();
            total.rate += load.rate;
            total.errors += load.errors;
        }
        total
    })
}

fn run_session(db: &Db, seed: u64, last_id: &Dial, done: &Dial) -> Load {
    // Under REPEATABLE READ, an update of a row that is gone locks a gap, and the sessions would
    // block each other's inserts with no lock of pitcher's involved.
    db.run(db.kind.pick(
        "",
        "SELECT 1",
        "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
    ));
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut ids, mut commits, mut errors) = (Vec::new(), 0, 0);
    let started = Instant::now();
    while done.get() == 0 {
        let id = last_id.add(1);
        ids.push(id);
        let fresh = &ids[ids.len().saturating_sub(FRESH_ROWS)..];
        let [first, second] = [(); 2].map(|()| {
            let row = fresh[random.usize(..fresh.len())];
            format!("UPDATE send_request SET msg = 'changed with {id}' WHERE id = {row}")
        });
        let insert = format!(
            "INSERT INTO send_request (id, phone, msg) VALUES ({id}, '01012345678', 'new')"
        );
        let result = db
            .try_run(&format!("BEGIN; {insert}; {first}"))
            .and_then(|()| {
                sleep_ms(THINK_MILLIS);
                db.try_run(&format!("{second}; COMMIT"))
            });
        match result {
            Ok(()) => commits += 1,
            Err(_) => errors += 1,
        }
    }
    Load {
        rate: f64::from(commits) / started.elapsed().as_secs_f64(),
        errors,
    }
}
