//! What the replies so far say about a gateway: whether to send, how fast, and whose fault a
//! failure is.
//!
//! Any failure turns the gateway to probing, one request at a time with growing gaps, and any
//! message that gets through turns it back. So an outage costs few requests, and a stray failure
//! among many passes costs no time.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Verdict;
use crate::backoff::Backoff;

/// After this many rejections in a row, the fault is probably the account's.
const REJECTIONS_FOR_ALARM: u32 = 1000;
/// The number of different failing messages at which the gap between probes is at its longest.
const MOST_SUSPECTS: usize = 8;
const GROWTH_INTERVAL: Duration = Duration::from_millis(100);

/// One request and what came of it.
pub(super) struct Sample<'a> {
    pub verdict: Verdict,
    /// How many messages got a verdict of their own.
    pub judged: usize,
    pub message_id: Uuid,
    pub first_try: bool,
    pub started: Instant,
    pub ended: Instant,
    pub retry_after: Option<Duration>,
    /// Free of message text.
    pub summary: &'a str,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct FirstFailure {
    started: Instant,
    ended: Instant,
    passes: u64,
}

/// The failures since the last message got through.
struct Trouble {
    since: Instant,
    last: Instant,
    /// One for each round of probes. A lone bad message must not slow the probes for good ones.
    suspects: Vec<Uuid>,
    last_suspect_at: Instant,
    announced: bool,
}

/// A gateway as an operator sees it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Condition {
    pub name: String,
    /// `ok`, `slowed`, `failing`, or `idle` when it has not been tried of late.
    pub state: String,
    /// The most requests in flight now, and at best.
    pub limit: usize,
    pub concurrency: usize,
    pub latency_ms: Option<f64>,
    pub last_pass_ms_ago: Option<u64>,
    pub failure: Option<String>,
    /// For how long it has been seen to fail.
    pub failing_ms: u64,
}

pub(super) struct Health {
    name: String,
    concurrency: usize,
    limit: usize,
    limit_changed: Instant,
    trouble: Option<Trouble>,
    next_probe: Instant,
    /// From `Retry-After`. Messages that were already under way do not lift it.
    not_before: Instant,
    rejections_in_a_row: u32,
    latency: Option<Duration>,
    /// When the latest request that got through started, and when the last one ended.
    last_pass: Option<(Instant, Instant)>,
    /// A bit for each of the latest first tries, set for one that failed.
    first_failures: u16,
    first_tries: u32,
    passes: u64,
    pub last_failure: String,
}

impl Health {
    pub fn new(name: String, concurrency: usize, now: Instant) -> Self {
        Self {
            name,
            concurrency,
            limit: concurrency,
            limit_changed: now,
            trouble: None,
            next_probe: now,
            not_before: now,
            rejections_in_a_row: 0,
            latency: None,
            last_pass: None,
            first_failures: 0,
            first_tries: 0,
            passes: 0,
            last_failure: String::new(),
        }
    }

    /// The most requests in flight.
    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn is_probing(&self) -> bool {
        self.trouble.is_some()
    }

    /// When the failures since the last pass began, and when the last of them came.
    pub fn failing(&self) -> Option<(Instant, Instant)> {
        self.trouble.as_ref().map(|trouble| (trouble.since, trouble.last))
    }

    pub fn last_pass(&self) -> Option<Instant> {
        self.last_pass.map(|(_, ended)| ended)
    }

    /// Requests a second at the present limit, once a reply has shown it.
    pub fn pace(&self) -> Option<f64> {
        self.latency.map(|latency| self.limit as f64 / latency.as_secs_f64().max(1e-6))
    }

    pub fn condition(&self, name: &str) -> Condition {
        let is_recent = |time: Instant| time.elapsed() < Duration::from_secs(90);
        let is_failing = self.failing().is_some_and(|(since, last)| {
            since.elapsed() > Duration::from_secs(1) && is_recent(last.max(self.not_before))
        });
        let state = match self.last_pass().is_some_and(is_recent) {
            _ if is_failing => "failing",
            true if self.limit < self.concurrency => "slowed",
            true => "ok",
            false => "idle",
        };
        Condition {
            name: name.to_owned(),
            state: state.to_owned(),
            limit: self.limit,
            concurrency: self.concurrency,
            latency_ms: self.latency.map(|latency| latency.as_secs_f64() * 1000.0),
            last_pass_ms_ago: self.last_pass().map(|time| time.elapsed().as_millis() as u64),
            failure: is_failing.then(|| self.last_failure.clone()),
            failing_ms: self.failing().filter(|_| is_failing).map_or(0, |(since, last)| {
                (last.max(self.not_before.min(Instant::now())) - since).as_millis() as u64
            }),
        }
    }

    /// No request may start before this.
    pub fn opens_at(&self) -> Instant {
        if self.is_probing() { self.not_before.max(self.next_probe) } else { self.not_before }
    }

    pub fn starting(&mut self, now: Instant) {
        if self.is_probing() {
            self.next_probe = now + self.probe_gap();
        }
    }

    pub fn record(&mut self, sample: &Sample<'_>) {
        let was_calm = self.rejections_in_a_row < REJECTIONS_FOR_ALARM;
        self.rejections_in_a_row = match sample.verdict {
            Verdict::Sent => 0,
            Verdict::Rejected => self.rejections_in_a_row.saturating_add(sample.judged.max(1) as u32),
            _ => self.rejections_in_a_row,
        };
        if was_calm && self.rejections_in_a_row >= REJECTIONS_FOR_ALARM {
            log::error!(
                "{} rejected {REJECTIONS_FOR_ALARM} messages in a row ({}), so it is down to probe pace. \
                 Check the account and the `success` rule",
                self.name,
                sample.summary
            );
        }
        let passed = self.is_pass(sample.verdict);
        if sample.first_try {
            self.first_failures = self.first_failures << 1 | u16::from(!passed);
            self.first_tries = (self.first_tries + 1).min(u16::BITS);
        }
        if passed { self.passed(sample) } else { self.failed(sample) }
    }

    /// Whether this verdict shows a gateway that works.
    pub fn is_pass(&self, verdict: Verdict) -> bool {
        verdict == Verdict::Sent
            || verdict == Verdict::Rejected && self.rejections_in_a_row < REJECTIONS_FOR_ALARM
    }

    /// What to remember of a message's first failure, to judge it by later.
    pub fn mark(&self, started: Instant, ended: Instant) -> FirstFailure {
        FirstFailure { started, ended, passes: self.passes }
    }

    /// Whether a message is itself at fault. It is if most others get through, and either enough
    /// of them have since it first failed, or it alone fails while one beside it got through.
    pub fn blames(&self, first: &FirstFailure) -> bool {
        let Some((started, ended)) = self.last_pass else { return false };
        let failures = self.first_failures.count_ones();
        let most_pass = self.first_tries - failures > failures.saturating_sub(1);
        let outlived = started > first.ended && self.passes - first.passes >= 2 * u64::from(failures);
        most_pass && (outlived || ended > first.started && failures <= 1)
    }

    fn passed(&mut self, sample: &Sample<'_>) {
        if let Some(trouble) = self.trouble.as_mut().filter(|_| sample.ended < self.not_before) {
            // It was under way when the gateway asked for a pause, and says nothing about now.
            trouble.last = sample.ended;
        } else if let Some(trouble) = self.trouble.take().filter(|trouble| trouble.announced) {
            log::info!("{} is back after {:.1?}", self.name, sample.ended - trouble.since);
        }
        let started = self.last_pass.map_or(sample.started, |(latest, _)| latest.max(sample.started));
        self.last_pass = Some((started, sample.ended));
        self.passes += 1;
        let took = sample.ended - sample.started;
        self.latency = Some(self.latency.map_or(took, |usual| (usual * 63 + took) / 64));
        if self.limit < self.concurrency && sample.ended > self.limit_changed + GROWTH_INTERVAL {
            self.limit = self.concurrency.min(self.limit + 1 + self.limit / 10);
            self.limit_changed = sample.ended;
        }
    }

    fn failed(&mut self, sample: &Sample<'_>) {
        let now = sample.ended;
        if sample.verdict == Verdict::Refused && !self.is_probing() && sample.started >= self.limit_changed {
            (self.limit, self.limit_changed) = (self.limit.div_ceil(2), now);
        }
        let trouble = self.trouble.get_or_insert_with(|| Trouble {
            since: now,
            last: now,
            suspects: vec![sample.message_id],
            last_suspect_at: now,
            announced: false,
        });
        trouble.last = now;
        let new_round = sample.started >= trouble.last_suspect_at && trouble.suspects.len() < MOST_SUSPECTS;
        if new_round && !trouble.suspects.contains(&sample.message_id) {
            trouble.suspects.push(sample.message_id);
            trouble.last_suspect_at = now;
        }
        if now > trouble.since + Duration::from_secs(1) && !std::mem::replace(&mut trouble.announced, true) {
            log::warn!("{} is not taking messages ({}); they wait for it", self.name, sample.summary);
        }
        sample.summary.clone_into(&mut self.last_failure);
        self.next_probe =
            self.next_probe.max(sample.started + self.probe_gap()).max(now + Backoff::PROBE.first);
        if let Some(wait) = sample.retry_after {
            self.not_before = self.not_before.max(now + wait);
        }
    }

    fn probe_gap(&self) -> Duration {
        Backoff::PROBE.after(self.trouble.as_ref().map_or(0, |trouble| trouble.suspects.len() as u32))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A gateway on a made-up clock, where each request takes 10 ms.
    struct Bench {
        health: Health,
        now: Instant,
    }

    impl Bench {
        fn new() -> Self {
            let now = Instant::now();
            Self { health: Health::new("test".into(), 64, now), now }
        }

        fn reply(&mut self, verdict: Verdict, id: u128) {
            let started = self.now.max(self.health.opens_at());
            self.health.starting(started);
            self.now = started + Duration::from_millis(10);
            let (message_id, ended) = (Uuid::from_u128(id), self.now);
            let sample = Sample {
                verdict,
                judged: 1,
                message_id,
                first_try: true,
                started,
                ended,
                retry_after: None,
                summary: "",
            };
            self.health.record(&sample);
        }
    }

    #[test]
    fn an_hour_of_outage_is_probed_every_few_seconds_and_ends_at_full_pace() {
        let mut bench = Bench::new();
        let (end, mut probes) = (bench.now + Duration::from_secs(3600), 0);
        while bench.now < end {
            bench.reply(Verdict::Refused, probes);
            assert!(bench.health.opens_at() <= bench.now + Duration::from_secs(4));
            probes += 1;
        }
        assert!((900..1850).contains(&probes), "{probes}");
        bench.reply(Verdict::Sent, 0);
        let back = bench.now;
        while bench.health.limit() < 64 {
            bench.reply(Verdict::Sent, 0);
        }
        assert!(bench.now - back < Duration::from_secs(2));
    }

    #[test]
    fn a_lone_bad_message_does_not_slow_the_probes() {
        let mut bench = Bench::new();
        let first = bench.health.mark(bench.now, bench.now);
        (0..50).for_each(|_| bench.reply(Verdict::Unknown, 7));
        assert!(bench.health.opens_at() <= bench.now + Duration::from_millis(100));
        assert!(!bench.health.blames(&first));
    }

    #[test]
    fn messages_at_the_start_of_an_outage_are_not_blamed_for_one_stray_pass() {
        for failing in [1, 4] {
            let mut bench = Bench::new();
            (0..100).for_each(|id| bench.reply(Verdict::Sent, id));
            let started = bench.now;
            (100..100 + failing).for_each(|id| bench.reply(Verdict::Unknown, id));
            let first = bench.health.mark(started, bench.now);
            assert!(!bench.health.blames(&first));
            bench.reply(Verdict::Sent, 200);
            assert_eq!(bench.health.blames(&first), failing == 1);
            (201..210).for_each(|id| bench.reply(Verdict::Sent, id));
            assert!(bench.health.blames(&first));
        }
    }
}
