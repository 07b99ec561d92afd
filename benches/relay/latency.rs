//! The sections that measure time: from commit to request, and from start to exit.

use std::time::Instant;

use crate::contender::{Peer, Pitcher, cpu_seconds, median, percentile};
use crate::rig::{Rig, Rows};
use crate::support::{Db, Gateway, Kind, sleep_ms, until};

const SAMPLES: usize = 300;

pub fn latency(rig: &Rig) {
    println!("| | median ms | p99 ms | idle, % of a core |\n|---|--:|--:|--:|");
    for (name, interval, notify) in [
        ("pitcher with NOTIFY", "5s", true),
        ("pitcher polling every 10 ms", "10ms", false),
    ] {
        let world = Pitcher::on_postgres(rig, Rows::usual(0)).world;
        world.gateway_is(&format!("url = 'http://127.0.0.1:{}'", world.gateway.port));
        world.job_is(&format!("poll_interval = '{interval}'"));
        if notify {
            world.source.run(&world.run("trigger pitch", 0));
        }
        let daemon = world.serve();
        let times = commit_to_request(&world.source, &world.gateway, |id| {
            format!("INSERT INTO send_request (id) VALUES ({id})")
        });
        sleep_ms(1000);
        let before = cpu_seconds(daemon.pid());
        sleep_ms(20_000);
        println!(
            "| {name} | {times} | {:.2} |",
            (cpu_seconds(daemon.pid()) - before) * 5.0
        );
    }
    let gateway = Gateway::start(None);
    let mut peer = Peer::start(
        rig,
        "graphile",
        &format!("http://127.0.0.1:{}/send", gateway.port),
        Rows::usual(0),
    );
    peer.ask("listen", "listening");
    let add = |id| format!(r#"SELECT graphile_worker.add_job('send', '{{"id":{id}}}')"#);
    println!(
        "| graphile-worker | {} | |",
        commit_to_request(&peer.db, &gateway, add)
    );
}

/// From sending the COMMIT of one row to its request's arrival, with the relay idle in between.
fn commit_to_request(db: &Db, gateway: &Gateway, insert: impl Fn(usize) -> String) -> String {
    let mut random = fastrand::Rng::with_seed(1);
    let mut commits = Vec::new();
    for id in 0..SAMPLES + 50 {
        db.run(&format!("BEGIN; {}", insert(id)));
        commits.push(Instant::now());
        db.run("COMMIT");
        sleep_ms(random.u64(40..60));
        gateway.await_count(id + 1);
    }
    let requests = gateway.requests();
    let millis = || {
        requests
            .iter()
            .zip(&commits)
            .skip(50)
            .map(|(request, commit)| (request.arrived - *commit).as_secs_f64() * 1e3)
    };
    format!(
        "{:.2} | {:.2}",
        median(millis()),
        percentile(millis(), 0.99)
    )
}

pub fn start(rig: &Rig) {
    println!("| `run-job` on an empty table | median ms |\n|---|--:|");
    for (source, repository) in [
        (Kind::Postgres, Kind::Postgres),
        (Kind::Postgres, Kind::Sqlite),
        (Kind::Mariadb, Kind::Mariadb),
    ] {
        let world = Pitcher::new(rig, source, repository, Rows::usual(0)).world;
        let millis = median((0..30).map(|_| {
            let started = Instant::now();
            assert!(
                world
                    .command("run-job pitch")
                    .output()
                    .unwrap()
                    .status
                    .success()
            );
            started.elapsed().as_secs_f64() * 1e3
        }));
        println!("| {source:?} source, {repository:?} repository | {millis:.0} |");
    }
}

/// An urgent row behind a campaign, and one row with ten recipients.
pub fn delivery(rig: &Rig) {
    println!("| | median ms | worst ms |\n|---|--:|--:|");
    let report = |name: &str, millis: Vec<f64>| {
        println!(
            "| {name} | {:.0} | {:.0} |",
            median(millis.clone()),
            percentile(millis, 1.0)
        );
    };
    let campaign = Pitcher::on_postgres(rig, Rows::usual(2_000_000));
    let world = &campaign.world;
    campaign.rows.fill(&world.source);
    world.gateway_is(&format!("url = '{}'\nrate = 500", world.gateway.url()));
    world.job_is("poll_interval = '100ms'\nmax_queue_size = 200");
    world.source_is("urgent = \"template = 'NOW'\"");
    let mut ids = 3_000_000..;
    for index in ["no index", "a partial index"] {
        let mut daemon = world.serve();
        let wait = |id: i64| {
            sleep_ms(1000 + id as u64 % 7 * 30);
            let (seen, started) = (world.gateway.count(), Instant::now());
            world.source.run(&format!(
                "INSERT INTO send_request (id, template) VALUES ({id}, 'NOW')"
            ));
            let arrival = || {
                world.gateway.requests()[seen..]
                    .iter()
                    .find(|request| request.id() == id)
                    .map(|request| request.arrived)
            };
            until("it arrives", || arrival().is_some());
            (arrival().unwrap() - started).as_secs_f64() * 1e3
        };
        report(
            &format!("urgent row, 100 ms poll, {index}"),
            ids.by_ref().take(10).map(wait).collect(),
        );
        daemon.stop();
        world
            .source
            .run("CREATE INDEX ON send_request (id) WHERE template = 'NOW'");
    }

    let world = Pitcher::on_postgres(rig, Rows::usual(0)).world;
    world.gateway_is(&format!("url = '{}'", world.gateway.url()));
    world.gateway.delay(100);
    world.source_is("recipients = 'SELECT generate_series(1, 10) AS device'");
    let _daemon = world.serve();
    let spread = |id: usize| {
        world
            .source
            .run(&format!("INSERT INTO send_request (id) VALUES ({id})"));
        world.await_drained();
        let requests = &world.gateway.requests()[id * 10..];
        let last = requests
            .iter()
            .filter_map(|request| request.answered)
            .max()
            .unwrap();
        (last - requests[0].arrived).as_secs_f64() * 1e3
    };
    report(
        "ten recipients on a 100 ms gateway, first request to last reply",
        (0..10).map(spread).collect(),
    );
}
