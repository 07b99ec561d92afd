//! The sections that measure throughput. Each prints a Markdown table.

use std::time::Instant;

use crate::contender::{Contender, Peer, Pitcher, Sample, median, race};
use crate::rig::{Rig, Rows};
use crate::support::{Kind, sleep_ms};

const ROWS: usize = 200_000;
const PEERS: [(&str, &str); 5] = [
    ("node", "Node.js poller"),
    ("graphile", "graphile-worker"),
    ("river", "River"),
    ("spring", "Spring Batch"),
    ("camel", "Apache Camel"),
];

fn print(ratio_name: &str, lines: &[(&str, Sample)], ratio: impl Fn(&Sample) -> f64) {
    println!("| | rows a second | {ratio_name} | CPU seconds | peak MB |\n|---|--:|--:|--:|--:|");
    for (name, sample) in lines {
        let Sample {
            rate,
            cpu_seconds,
            peak_megabytes,
        } = sample;
        println!(
            "| {name} | {rate:.0} | {:.2} | {cpu_seconds:.1} | {peak_megabytes:.0} |",
            ratio(sample)
        );
    }
}

/// Each variant against the first.
fn compare(rig: &Rig, mut variants: Vec<(&str, Pitcher)>) {
    let mut contenders: Vec<&mut dyn Contender> =
        variants.iter_mut().map(|(_, one)| one as _).collect();
    let samples = race(rig, &mut contenders);
    let lines: Vec<_> = variants
        .iter()
        .map(|(name, _)| *name)
        .zip(samples)
        .collect();
    print("of the first line", &lines, |sample| {
        sample.rate / lines[0].1.rate
    });
}

fn usual(rig: &Rig) -> Pitcher {
    Pitcher::on_postgres(rig, Rows::usual(ROWS))
}

pub fn peers(rig: &Rig, secure: bool) {
    let url = rig.url("send", secure);
    let mut pitcher = usual(rig).with(&format!("url = '{url}'"));
    if secure {
        pitcher = pitcher.with(&format!("ca = '{}'", rig.ca().display()));
    }
    let mut peers = PEERS.map(|(name, _)| Peer::start(rig, name, &url, Rows::usual(ROWS)));
    let mut contenders: Vec<&mut dyn Contender> = vec![&mut pitcher];
    contenders.extend(peers.iter_mut().map(|peer| peer as &mut dyn Contender));
    contenders
        .iter_mut()
        .for_each(|warming_up| _ = warming_up.run(rig));
    let names = std::iter::once("pitcher").chain(PEERS.map(|(_, title)| title));
    let mut lines: Vec<_> = names.zip(race(rig, &mut contenders)).collect();
    let ours = lines[0].1.rate;
    lines.sort_by(|a, b| b.1.rate.total_cmp(&a.1.rate));
    print("pitcher is faster by", &lines, |sample| ours / sample.rate);
    println!(
        "\nwrk alone reaches {:.0} requests a second.",
        rig.gateway_limit(secure)
    );
    if !secure {
        crate::chart::write(&lines);
    }
}

pub fn variants(rig: &Rig) {
    let templates = "body = { to = '{{ phone }}', text = '[Shop] {{ msg }}', code = '{{ template }}' }\n\
                     success = \"body.code == '0000'\"";
    compare(
        rig,
        vec![
            ("PostgreSQL", usual(rig)),
            (
                "MariaDB for both",
                Pitcher::new(rig, Kind::Mariadb, Kind::Mariadb, Rows::usual(ROWS)),
            ),
            (
                "SQLite repository",
                Pitcher::new(rig, Kind::Postgres, Kind::Sqlite, Rows::usual(ROWS)),
            ),
            (
                "`body` template and `success` rule",
                usual(rig).with(templates),
            ),
        ],
    );
}

pub fn shapes(rig: &Rig) {
    let mut wide = Rows::usual(ROWS);
    let kinds = [
        ("int", "n % 1000"),
        ("varchar(20)", "'value ' || n % 100"),
        ("numeric(12, 2)", "n / 7.0"),
        ("date", "NULL"),
        ("char(8)", "'Y'"),
    ];
    wide.columns.extend((0..35).map(|place| {
        (
            format!("extra_{place} {}", kinds[place % 5].0),
            kinds[place % 5].1.to_owned(),
        )
    }));
    let mut long = Rows::usual(ROWS / 4);
    long.columns[2].1 =
        "(SELECT string_agg(md5(n || '.' || i), '') FROM generate_series(1, 128) i)".to_owned();
    let text_keys = Rows {
        key: ("varchar(32)", "md5(n::text)"),
        ..Rows::usual(ROWS)
    };
    compare(
        rig,
        vec![
            ("5 columns", usual(rig)),
            ("40 columns", Pitcher::on_postgres(rig, wide)),
            (
                "4 KB of random text, 50,000 rows",
                Pitcher::on_postgres(rig, long),
            ),
            ("random text keys", Pitcher::on_postgres(rig, text_keys)),
            (
                "5% rejected",
                usual(rig).with(&format!("url = '{}'", rig.url("picky", false))),
            ),
            ("2,000 rows", Pitcher::on_postgres(rig, Rows::usual(2000))),
        ],
    );
}

pub fn scale(rig: &Rig) {
    let full = Pitcher {
        keep_results: true,
        ..usual(rig)
    };
    full.world.repository.run(
        "INSERT INTO pitcher_result (message_id, job_name, job_instance_id, source_key, status, gateway, attempts, response, payload, completed_at) \
         SELECT lpad(to_hex(n), 32, '0')::uuid, 'pitch', 0, n, 'SENT', 'main', 1, '{\"code\":\"0000\"}', repeat('x', 130), now() \
         FROM generate_series(1, 10000000) n",
    );
    full.world.repository.run("VACUUM ANALYZE pitcher_result");
    compare(
        rig,
        vec![
            ("200,000 rows", usual(rig)),
            (
                "2,000,000 rows",
                Pitcher::on_postgres(rig, Rows::usual(10 * ROWS)),
            ),
            ("10,000,000 results stored", full),
        ],
    );
}

/// The least that any relay must ask of the database.
struct OneStatement(Pitcher);

impl Contender for OneStatement {
    fn run(&mut self, _: &Rig) -> Sample {
        let db = &self.0.world.source;
        db.run("TRUNCATE pitcher_result");
        self.0.rows.fill(db);
        let started = Instant::now();
        db.run(
            "WITH gone AS (DELETE FROM send_request RETURNING *) \
             INSERT INTO pitcher_result (message_id, job_name, job_instance_id, source_key, status, gateway, attempts, response, payload, completed_at) \
             SELECT lpad(to_hex(id), 32, '0')::uuid, 'pitch', 1, id, 'SENT', 'main', 1, '{\"code\":\"0000\"}', row_to_json(gone), now() FROM gone",
        );
        Sample {
            rate: ROWS as f64 / started.elapsed().as_secs_f64(),
            cpu_seconds: 0.0,
            peak_megabytes: 0.0,
        }
    }
}

pub fn batch(rig: &Rig) {
    let mut batched = Pitcher {
        batch: 100,
        ..usual(rig).with("batch = 100")
    };
    let samples = race(rig, &mut [&mut OneStatement(usual(rig)), &mut batched]);
    let lines = [
        ("one SQL statement", samples[0]),
        ("`batch = 100`", samples[1]),
    ];
    print("of the first line", &lines, |sample| {
        sample.rate / samples[0].rate
    });
}

/// Measured at the gateway over five seconds of a long backlog, so without start and tail.
pub fn slow(rig: &Rig) {
    println!(
        "| gateway | `concurrency` | requests a second | of concurrency / latency |\n|---|--:|--:|--:|"
    );
    for (name, path, mean_latency) in [
        ("100 ms", "slow", 0.1),
        ("100 ms, 1 in 200 takes 3 s", "uneven", 0.1145),
    ] {
        for concurrency in [64, 1000] {
            let pitcher = usual(rig).with(&format!(
                "url = '{}'\nconcurrency = {concurrency}",
                rig.url(path, false)
            ));
            Rows::usual(concurrency * 60 * (rig.runs + 2)).fill(&pitcher.world.source);
            let mut run = pitcher.world.spawn("run-job pitch");
            sleep_ms(4000);
            let rate = median((0..rig.runs).map(|_| {
                let (before, started) = (rig.requests(), Instant::now());
                sleep_ms(5000);
                (rig.requests() - before - 1) as f64 / started.elapsed().as_secs_f64()
            }));
            run.stop();
            println!(
                "| {name} | {concurrency} | {rate:.0} | {:.2} |",
                rate * mean_latency / concurrency as f64
            );
        }
    }
}
