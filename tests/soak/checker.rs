//! Holds pitcher to its seven promises. The truth is the application's ledger and the gateway's log:
//! `pitcher_result` is only checked against them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::time::{Duration, Instant};

use crate::application::{Ledger, lane};
use crate::cluster::{CONCURRENCY, Cluster};
use crate::faults::Struck;
use crate::support::Request;
use crate::vendor::{Fate, fate, is_bad};

const MOST_MEGABYTES: f64 = 200.0;

/// A row's id and version.
type Version = (i64, i64);

#[derive(Default)]
pub struct Report {
    pub broken: Vec<String>,
    /// How often each promise was broken.
    breaches: BTreeMap<u8, usize>,
    figures: [usize; 4],
    repeats_in_doubt: usize,
    repeats_after_crash: usize,
    /// Under `hold`: never accepted, and stored as `UNKNOWN`.
    held: usize,
    /// Of a relay that had work, after the last fault.
    longest_silence: Duration,
    peak_megabytes: f64,
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts =
            self.figures.iter().chain([&self.repeats_in_doubt, &self.repeats_after_crash, &self.held]);
        counts.into_iter().try_for_each(|count| write!(out, "{count} | "))?;
        write!(out, "{:.1} | {:.0}", self.longest_silence.as_secs_f64(), self.peak_megabytes)
    }
}

impl Report {
    fn require(&mut self, promise: u8, holds: bool, breach: impl FnOnce() -> String) {
        if !holds {
            let count = self.breaches.entry(promise).or_default();
            *count += 1;
            self.broken.extend((*count <= 3).then(|| format!("promise {promise}: {}", breach())));
        }
    }
}

fn version(payload: &str) -> Version {
    let row: serde_json::Value = serde_json::from_str(payload).unwrap();
    let (id, version) = (row["id"].as_i64().unwrap(), row["version"].as_i64().unwrap());
    assert_eq!(row["msg"], format!("인증번호 {id}"));
    (id, version)
}

fn statuses(requests: &[&Request]) -> Vec<u16> {
    requests.iter().map(|request| request.status).collect()
}

pub fn check(
    cluster: &Cluster,
    ledger: &Ledger,
    faults: &[Struck],
    calm_since: Instant,
    drained: bool,
) -> Report {
    let requests = cluster.vendor.messages.requests();
    let figures = [ledger.rows as usize, ledger.edited.len(), faults.len(), requests.len()];
    let mut report = Report { figures, peak_megabytes: cluster.peak_megabytes, ..Report::default() };
    let (mut tries, mut senders) =
        (HashMap::<Version, Vec<&Request>>::new(), HashMap::<&str, Vec<Instant>>::new());
    for request in &requests {
        tries.entry(version(&request.body)).or_default().push(request);
        senders.entry(&request.headers["sender"]).or_default().push(request.arrived);
    }
    senders.values_mut().for_each(|arrivals| arrivals.sort());
    let mut results = HashMap::<Version, Vec<String>>::new();
    for line in cluster.world.stored("status, payload") {
        let (status, payload) = line.split_once('|').unwrap();
        results.entry(version(payload)).or_default().push(status.to_owned());
    }

    every_row_arrives(&mut report, ledger, &tries, &results, faults);
    tries.iter().for_each(|(row, tries)| no_needless_repeat(&mut report, *row, tries, faults, &senders));
    results_tell_the_truth(&mut report, &tries, &results);
    let mut last_heard = HashMap::new();
    for request in requests.iter().filter(|request| request.arrived > calm_since) {
        let before = last_heard.insert(lane(request.id()), request.arrived).unwrap_or(calm_since);
        report.longest_silence = report.longest_silence.max(request.arrived - before);
    }
    report.require(4, cluster.deaths.is_empty(), || format!("a process gave up: {:?}", cluster.deaths));
    let failed = cluster.world.repository.count("BATCH_JOB_EXECUTION WHERE STATUS = 'FAILED'");
    report.require(4, failed < 50 * faults.len(), || format!("{failed} failed executions fill the history"));
    report.require(5, drained, || "work was left, long after the last fault".to_owned());
    finished_steps_do_not_run_again(&mut report, &cluster.vendor.steps.requests());
    report
        .require(6, cluster.peak_megabytes < MOST_MEGABYTES, || format!("{:.0} MB", cluster.peak_megabytes));
    let foreign = (1..=ledger.rows).filter(|id| lane(*id) == "foreign").count();
    let is_whole =
        cluster.world.source.count("send_request WHERE lane = 'foreign' AND version = 1") == foreign;
    report.require(7, is_whole && tries.keys().all(|(id, _)| lane(*id) != "foreign"), || {
        "it took another's row".to_owned()
    });
    let others = cluster
        .world
        .repository
        .rows("SELECT STATUS, VERSION FROM BATCH_JOB_EXECUTION WHERE JOB_INSTANCE_ID = -1");
    report.require(7, others == ["STARTED|0"], || format!("another program's execution is now {others:?}"));
    report
}

/// Promises 1, 3 and 4: the last version of each row is accepted, or rejected if it is bad.
fn every_row_arrives(
    report: &mut Report,
    ledger: &Ledger,
    tries: &HashMap<Version, Vec<&Request>>,
    results: &HashMap<Version, Vec<String>>,
    faults: &[Struck],
) {
    let mut never_tried = 0;
    for id in (1..=ledger.rows).filter(|id| lane(*id) != "foreign") {
        let row = (id, 1 + i64::from(ledger.edited.contains(&id)));
        let (tries, stored) =
            (tries.get(&row).map_or(&[][..], Vec::as_slice), results.get(&row).map_or("", |all| &all[0]));
        let has = |wanted| tries.iter().any(|request| fate(request) == wanted);
        let has_ended = has(Fate::Accepted)
            || has(Fate::InDoubt { accepted: true })
            || tries.iter().any(|request| [400, 201].contains(&request.status));
        if !has_ended && lane(id) == "hold" && stored == "UNKNOWN" {
            report.held += 1;
            never_tried += usize::from(!has(Fate::InDoubt { accepted: false }));
            continue;
        }
        let promise = if tries.is_empty() { 1 } else { 4 };
        report.require(promise, has_ended, || {
            format!("row {row:?} never arrived. Its answers: {:?}. Its result: `{stored}`", statuses(tries))
        });
        report.require(if is_bad(id) { 3 } else { 1 }, !has_ended || !stored.is_empty(), || {
            format!("row {row:?} has no result")
        });
    }
    // A crash leaves in doubt what was about to go out, and so does a connection that is cut.
    report.require(1, never_tried <= faults.len() * CONCURRENCY, || {
        format!("{never_tried} rows were held, and never tried")
    });
}

/// Promise 2.
fn no_needless_repeat(
    report: &mut Report,
    row: Version,
    tries: &[&Request],
    faults: &[Struck],
    senders: &HashMap<&str, Vec<Instant>>,
) {
    let ids: HashSet<_> = tries.iter().map(|request| &request.headers["idempotency-key"]).collect();
    report.require(2, ids.len() == 1, || format!("row {row:?} came under the ids {ids:?}"));
    for pair in tries.windows(2).filter(|pair| fate(pair[0]) != Fate::Refused) {
        let (first, repeat) = (pair[0], pair[1]);
        report.require(2, lane(row.0) != "hold", || {
            format!("row {row:?} was repeated under `hold`: {:?}", statuses(tries))
        });
        if matches!(fate(first), Fate::InDoubt { .. }) {
            report.repeats_in_doubt += 1;
            continue;
        }
        report.repeats_after_crash += 1;
        // A sender that went on with other messages had committed this one by then, so only an earlier crash counts.
        let (later, grace) = (
            &senders[first.headers["sender"].as_str()],
            first.answered.unwrap() + Duration::from_millis(300),
        );
        let went_on = later.get(later.partition_point(|arrived| *arrived < grace) + 2);
        let committed_by = went_on.map_or(repeat.arrived, |arrived| repeat.arrived.min(*arrived));
        let crashed = faults
            .iter()
            .filter_map(|fault| fault.crash.as_ref())
            .any(|crash| crash.start < committed_by && first.arrived < crash.end);
        report.require(2, crashed, || {
            format!(
                "row {row:?} was answered, and repeated {:?} later with no crash to excuse it",
                repeat.arrived - first.arrived
            )
        });
    }
}

/// Promises 1 and 3: each message has one result, and it agrees with the gateway.
fn results_tell_the_truth(
    report: &mut Report,
    tries: &HashMap<Version, Vec<&Request>>,
    results: &HashMap<Version, Vec<String>>,
) {
    for (row, stored) in results {
        let answers = statuses(tries.get(row).map_or(&[], Vec::as_slice));
        let is_true = match stored.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["SENT"] => answers.contains(&200),
            ["REJECTED"] => is_bad(row.0),
            ["UNKNOWN"] => lane(row.0) == "hold",
            // The last version has been required to arrive.
            ["CANCELLED"] => row.1 == 1,
            _ => false,
        };
        report.require(3, is_true, || format!("row {row:?} is stored as {stored:?} after {answers:?}"));
    }
}

/// Promise 5, on a job of two steps: each fire gets through both, and never goes back.
fn finished_steps_do_not_run_again(report: &mut Report, calls: &[Request]) {
    let mut fires = BTreeMap::<&str, Vec<&Request>>::new();
    calls.iter().for_each(|call| fires.entry(&call.body).or_default().push(call));
    report.require(5, !fires.is_empty(), || "the schedule never fired".to_owned());
    for (fire, calls) in fires {
        let steps: Vec<_> = calls.iter().map(|call| (call.path.as_str(), call.status)).collect();
        let keys: HashSet<_> = calls.iter().map(|call| &call.headers["idempotency-key"]).collect();
        let is_right = steps.is_sorted_by_key(|(step, _)| *step)
            && steps.contains(&("/first", 200))
            && steps.last() == Some(&("/second", 200));
        report.require(5, is_right && keys.len() == 2, || {
            format!("the fire {fire} ran {steps:?}, under {} keys", keys.len())
        });
    }
}
