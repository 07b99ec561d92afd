//! One timed run of pitcher or of a peer, with the check that it delivered every row.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use crate::rig::{Rig, Rows, empty};
use crate::support::{Db, Kind, World, peak_megabytes};

#[derive(Clone, Copy)]
pub struct Sample {
    /// Rows a second.
    pub rate: f64,
    pub cpu_seconds: f64,
    pub peak_megabytes: f64,
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    percentile(values, 0.5)
}

pub fn percentile(values: impl IntoIterator<Item = f64>, fraction: f64) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * fraction).round() as usize]
}

pub trait Contender {
    fn run(&mut self, rig: &Rig) -> Sample;
}

/// The median of each contender. They take turns, so that a slow minute falls on all of them.
pub fn race(rig: &Rig, contenders: &mut [&mut dyn Contender]) -> Vec<Sample> {
    let mut samples = vec![Vec::new(); contenders.len()];
    for _ in 0..rig.runs {
        contenders
            .iter_mut()
            .zip(&mut samples)
            .for_each(|(contender, samples)| samples.push(contender.run(rig)));
    }
    let medians = |samples: &Vec<Sample>| Sample {
        rate: median(samples.iter().map(|sample| sample.rate)),
        cpu_seconds: median(samples.iter().map(|sample| sample.cpu_seconds)),
        peak_megabytes: median(samples.iter().map(|sample| sample.peak_megabytes)),
    };
    samples.iter().map(medians).collect()
}

/// The release binary with default settings, timed from its start to its exit.
pub struct Pitcher {
    pub world: World,
    pub rows: Rows,
    pub batch: usize,
    /// Whether the results of earlier runs stay.
    pub keep_results: bool,
}

impl Pitcher {
    pub fn new(rig: &Rig, source: Kind, repository: Kind, rows: Rows) -> Self {
        let (folder, source) = (tempfile::tempdir().unwrap(), rig.database(source));
        let repository = if repository == source.kind && repository != Kind::Sqlite {
            source.another()
        } else {
            Db::create(repository, folder.path())
        };
        let world = World::of(source, repository, folder);
        world.set("repository", "lease = '10s'");
        world.gateway_is(&format!(
            "url = '{}'\nconcurrency = 64",
            rig.url("send", false)
        ));
        world.source.run("DROP TABLE send_request");
        rows.create(&world.source);
        world.run("run-job pitch", 0);
        Self {
            world,
            rows,
            batch: 1,
            keep_results: false,
        }
    }

    pub fn on_postgres(rig: &Rig, rows: Rows) -> Self {
        Self::new(rig, Kind::Postgres, Kind::Postgres, rows)
    }

    pub fn with(self, gateway: &str) -> Self {
        self.world.gateway_is(gateway);
        self
    }
}

impl Contender for Pitcher {
    fn run(&mut self, rig: &Rig) -> Sample {
        let (world, count) = (&self.world, self.rows.count);
        if !self.keep_results {
            ["pitcher_result", "pitcher_lookup"]
                .iter()
                .for_each(|table| empty(&world.repository, table));
        }
        self.rows.fill(&world.source);
        let earlier = world
            .repository
            .rows("SELECT COALESCE(MAX(JOB_INSTANCE_ID), 0) FROM BATCH_JOB_INSTANCE")
            .remove(0);
        let mut timed = Command::new("/usr/bin/time");
        timed
            .args([
                "-f",
                "%U %S %M",
                env!("CARGO_BIN_EXE_pitcher"),
                "run-job",
                "pitch",
            ])
            .current_dir(&world.folder);
        let (before, started) = (rig.requests(), Instant::now());
        let output = timed.output().unwrap();
        let (seconds, requests) = (started.elapsed().as_secs_f64(), rig.requests() - before - 1);
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{log}");

        assert!(
            requests == count || self.batch > 1 && requests >= count / self.batch,
            "{requests} requests"
        );
        let keys = format!(
            "SELECT COUNT(DISTINCT source_key) FROM pitcher_result WHERE job_instance_id > {earlier}"
        );
        assert_eq!(
            (world.repository.rows(&keys), world.waiting()),
            (vec![count.to_string()], 0)
        );
        let used: Vec<f64> = log
            .lines()
            .last()
            .unwrap()
            .split(' ')
            .map(|number| number.parse().unwrap())
            .collect();
        Sample {
            rate: count as f64 / seconds,
            cpu_seconds: used[0] + used[1],
            peak_megabytes: used[2] / 1024.0,
        }
    }
}

/// A program under `benches/peers`, timed once it has started and warmed up.
pub struct Peer {
    pub db: Db,
    rows: Rows,
    stores_results: bool,
    child: Child,
    replies: BufReader<ChildStdout>,
}

impl Peer {
    pub fn start(rig: &Rig, name: &str, url: &str, rows: Rows) -> Self {
        let db = rig.database(Kind::Postgres);
        rows.create(&db);
        db.run(
            "CREATE TABLE result (source_key text PRIMARY KEY, status text, response text, payload text, \
             completed_at timestamptz DEFAULT now())",
        );
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers/run"));
        command.arg(name).envs([
            ("DATABASE_URL", db.url.as_str()),
            ("GATEWAY_URL", url),
            ("CONCURRENCY", "64"),
        ]);
        command.envs(url.starts_with("https").then(|| ("CA_FILE", rig.ca())));
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let replies = BufReader::new(child.stdout.take().unwrap());
        let mut peer = Self {
            db,
            rows,
            stores_results: !["graphile", "river"].contains(&name),
            child,
            replies,
        };
        peer.expect("ready");
        peer
    }

    pub fn ask(&mut self, command: &str, reply: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{command}").unwrap();
        self.expect(reply);
    }

    fn expect(&mut self, reply: &str) {
        let mut line = String::new();
        self.replies.read_line(&mut line).unwrap();
        assert_eq!(line.trim(), reply);
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

/// Of all its threads, to a hundredth of a second.
pub fn cpu_seconds(pid: u32) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let fields = stat.rsplit(") ").next().unwrap().split(' ');
    fields
        .skip(11)
        .take(2)
        .map(|ticks| ticks.parse::<f64>().unwrap() / 100.0)
        .sum()
}

impl Contender for Peer {
    fn run(&mut self, rig: &Rig) -> Sample {
        let (pid, count) = (self.child.id(), self.rows.count);
        self.db.run("TRUNCATE result");
        self.rows.fill(&self.db);
        self.ask("load", "loaded");
        // Resets the peak, so that loading a job queue does not count.
        std::fs::write(format!("/proc/{pid}/clear_refs"), "5").unwrap();
        let (before, cpu_before, started) = (rig.requests(), cpu_seconds(pid), Instant::now());
        self.ask("run", "done");
        let (seconds, cpu_seconds) = (
            started.elapsed().as_secs_f64(),
            cpu_seconds(pid) - cpu_before,
        );

        assert_eq!(
            (rig.requests() - before - 1, self.db.count("send_request")),
            (count, 0)
        );
        assert!(!self.stores_results || self.db.count("result WHERE status = 'SENT'") == count);
        let peak_megabytes = peak_megabytes(pid);
        // Spares the next contender this one's clean-up.
        self.db.run("VACUUM");
        Sample {
            rate: count as f64 / seconds,
            cpu_seconds,
            peak_megabytes,
        }
    }
}
