//! What the replies so far say about a gateway: whether to send, how fast, and whose fault a
//! failure is.
//!
//! Any failure turns the gateway to probing, one request at a time with growing gaps, and any
//! message that gets through turns it back. So an outage costs few requests, and a stray failure
//! among many passes costs no time.
//!
//! A failure that leaves doubt uses up one of a message's few tries. So after one, the probes are health
//! checks: `OPTIONS` requests, which send nothing. Messages are tried again once a check is answered.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Verdict;
use crate::backoff::Backoff;
use crate::config::OnUnknown;

/// How long failing health checks keep messages back. Some gateways fail every `OPTIONS` request.
const TRUST_CHECKS_FOR: Duration = Duration::from_secs(60);
/// How long no health check is made after one has proved wrong.
const SKIP_CHECKS_FOR: Duration = Duration::from_secs(3600);
/// The wait before a probe that is its message's last try. It doubles with each that fails.
const BEFORE_LAST_TRY: Backoff = Backoff {
    first: Duration::from_secs(1),
    most: Duration::from_secs(150),
};
/// The number of different failing messages at which the gap between probes is at its longest.
const MOST_SUSPECTS: usize = 8;
const GROWTH_INTERVAL: Duration = Duration::from_millis(100);

/// One request and what came of it.
pub(super) struct Sample<'a> {
    pub verdict: Verdict,
    /// Whether the request was the last that its message may have, if it leaves doubt.
    pub last_try: bool,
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
    doubt: Option<Doubt>,
}

impl Trouble {
    fn new(now: Instant) -> Self {
        Self {
            since: now,
            last: now,
            suspects: Vec::new(),
            last_suspect_at: now,
            announced: false,
            doubt: None,
        }
    }
}

/// What is known since the last request that left doubt.
struct Doubt {
    at: Instant,
    /// Whether a health check has been answered.
    is_checked: bool,
    /// How many checks have failed since the last request for a message.
    failed_checks: u32,
    /// How many probes in a row were their message's last try, and failed.
    lost_probes: u32,
    last_tries_from: Instant,
}

impl Doubt {
    fn new(at: Instant, lost_probes: u32) -> Self {
        let last_tries_from = at + BEFORE_LAST_TRY.after(lost_probes + 1);
        Self {
            at,
            is_checked: false,
            failed_checks: 0,
            lost_probes,
            last_tries_from,
        }
    }
}

/// A gateway as an operator sees it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct GatewayStatus {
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
    /// False for a gateway that drops repeats.
    uses_checks: bool,
    /// It is set ahead when the gateway takes a message just after it failed a check.
    skips_checks_until: Instant,
    /// Whether the last reply that ended a message accepted it.
    is_accepting: bool,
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
    pub fn new(name: String, concurrency: usize, on_unknown: OnUnknown, now: Instant) -> Self {
        Self {
            name,
            concurrency,
            limit: concurrency,
            limit_changed: now,
            trouble: None,
            next_probe: now,
            not_before: now,
            uses_checks: on_unknown != OnUnknown::Retry,
            skips_checks_until: now,
            is_accepting: false,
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
        self.trouble
            .as_ref()
            .map(|trouble| (trouble.since, trouble.last))
    }

    pub fn last_pass(&self) -> Option<Instant> {
        self.last_pass.map(|(_, ended)| ended)
    }

    /// Requests a second at the present limit, once a reply has shown it.
    pub fn pace(&self) -> Option<f64> {
        self.latency
            .map(|latency| self.limit as f64 / latency.as_secs_f64().max(1e-6))
    }

    pub fn condition(&self, name: &str) -> GatewayStatus {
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
        GatewayStatus {
            name: name.to_owned(),
            state: state.to_owned(),
            limit: self.limit,
            concurrency: self.concurrency,
            latency_ms: self.latency.map(|latency| latency.as_secs_f64() * 1000.0),
            last_pass_ms_ago: self
                .last_pass()
                .map(|time| time.elapsed().as_millis() as u64),
            failure: is_failing.then(|| self.last_failure.clone()),
            failing_ms: self
                .failing()
                .filter(|_| is_failing)
                .map_or(0, |(since, last)| {
                    (last.max(self.not_before.min(Instant::now())) - since).as_millis() as u64
                }),
        }
    }

    /// No request may start before this.
    pub fn opens_at(&self) -> Instant {
        if self.is_probing() {
            self.not_before.max(self.next_probe)
        } else {
            self.not_before
        }
    }

    pub fn starting(&mut self, now: Instant) {
        if self.is_probing() {
            self.next_probe = now + self.probe_gap();
        }
    }

    pub fn is_accepting(&self) -> bool {
        self.is_accepting
    }

    /// Whether the next request must be a health check.
    pub fn needs_check(&self, now: Instant) -> bool {
        self.uses_checks
            && self.skips_checks_until <= now
            && self
                .doubt()
                .is_some_and(|doubt| !doubt.is_checked && now < doubt.at + TRUST_CHECKS_FOR)
    }

    /// Whether a probe may be its message's last try.
    pub fn allows_last_try(&self, now: Instant) -> bool {
        self.doubt()
            .is_none_or(|doubt| doubt.last_tries_from <= now)
    }

    /// Whether a request that started after `time` got through. With no `time`, whether any did.
    pub fn has_passed_since(&self, time: Option<Instant>) -> bool {
        self.last_pass
            .is_some_and(|(started, _)| Some(started) > time)
    }

    fn doubt(&self) -> Option<&Doubt> {
        self.trouble.as_ref()?.doubt.as_ref()
    }

    /// Goes on as if a request had left doubt at `at`, for doubt that no pass has followed. It may be from an
    /// earlier process, or a request that was already under way may have passed after it.
    pub fn suspect(&mut self, at: Instant, now: Instant) {
        self.trouble
            .get_or_insert_with(|| Trouble::new(now))
            .doubt
            .get_or_insert_with(|| Doubt::new(at, 0));
    }

    /// Notes a health check, with why it failed if it did.
    pub fn checked(&mut self, failure: Option<&str>, now: Instant) {
        let Some(doubt) = self
            .trouble
            .as_mut()
            .and_then(|trouble| trouble.doubt.as_mut())
        else {
            return;
        };
        match failure {
            None => (doubt.is_checked, self.next_probe) = (true, now),
            Some(summary) => {
                doubt.failed_checks += 1;
                self.next_probe = now + Backoff::PROBE.after(doubt.failed_checks);
                self.note_failure(summary, now);
            }
        }
    }

    /// Asks for another check, since the message that the last one was made for needed no request.
    pub fn forget_check(&mut self) {
        if let Some(doubt) = self
            .trouble
            .as_mut()
            .and_then(|trouble| trouble.doubt.as_mut())
        {
            doubt.is_checked = false;
        }
    }

    pub fn record(&mut self, sample: &Sample<'_>) {
        let passed = sample.verdict.is_pass();
        if sample.first_try {
            self.first_failures = self.first_failures << 1 | u16::from(!passed);
            self.first_tries = (self.first_tries + 1).min(u16::BITS);
        }
        if passed {
            self.passed(sample)
        } else {
            self.failed(sample)
        }
    }

    /// What to remember of a message's first failure, to judge it by later.
    pub fn mark(&self, started: Instant, ended: Instant) -> FirstFailure {
        FirstFailure {
            started,
            ended,
            passes: self.passes,
        }
    }

    /// Whether a message is itself at fault. It is if most others get through, and either enough
    /// of them have since it first failed, or it alone fails while one beside it got through.
    pub fn blames(&self, first: &FirstFailure) -> bool {
        let Some((started, ended)) = self.last_pass else {
            return false;
        };
        let failures = self.first_failures.count_ones();
        let most_pass = self.first_tries - failures > failures.saturating_sub(1);
        let outlived =
            started > first.ended && self.passes - first.passes >= 2 * u64::from(failures);
        most_pass && (outlived || ended > first.started && failures <= 1)
    }

    fn passed(&mut self, sample: &Sample<'_>) {
        self.is_accepting = sample.verdict == Verdict::Sent;
        if self.doubt().is_some_and(|doubt| {
            !doubt.is_checked
                && sample.started >= doubt.at + TRUST_CHECKS_FOR
                && doubt.failed_checks > 0
        }) {
            self.skips_checks_until = sample.ended + SKIP_CHECKS_FOR;
        }
        if let Some(trouble) = self
            .trouble
            .as_mut()
            .filter(|_| sample.ended < self.not_before)
        {
            // It was under way when the gateway asked for a pause, and says nothing about now.
            trouble.last = sample.ended;
        } else if let Some(trouble) = self.trouble.take().filter(|trouble| trouble.announced) {
            log::info!(
                "{} is back after {:.1?}",
                self.name,
                sample.ended - trouble.since
            );
        }
        let started = self
            .last_pass
            .map_or(sample.started, |(latest, _)| latest.max(sample.started));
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
        if sample.verdict == Verdict::Refused
            && !self.is_probing()
            && sample.started >= self.limit_changed
        {
            (self.limit, self.limit_changed) = (self.limit.div_ceil(2), now);
        }
        let trouble = self.trouble.get_or_insert_with(|| Trouble::new(now));
        let new_round =
            sample.started >= trouble.last_suspect_at && trouble.suspects.len() < MOST_SUSPECTS;
        if trouble.suspects.is_empty()
            || new_round && !trouble.suspects.contains(&sample.message_id)
        {
            trouble.suspects.push(sample.message_id);
            trouble.last_suspect_at = now;
        }
        if sample.verdict == Verdict::Unknown {
            let lost_probes = trouble.doubt.as_ref().map_or(0, |earlier| {
                let was_probe = sample.started >= earlier.at;
                earlier.lost_probes + u32::from(was_probe && sample.last_try)
            });
            trouble.doubt = Some(Doubt::new(now, lost_probes));
        } else if let Some(doubt) = &mut trouble.doubt {
            // The message failed as the checks did, so they were right.
            doubt.failed_checks = 0;
        }
        self.note_failure(sample.summary, now);
        self.next_probe = self
            .next_probe
            .max(sample.started + self.probe_gap())
            .max(now + Backoff::PROBE.first);
        if let Some(wait) = sample.retry_after {
            self.not_before = self.not_before.max(now + wait);
        }
    }

    fn note_failure(&mut self, summary: &str, now: Instant) {
        summary.clone_into(&mut self.last_failure);
        let Some(trouble) = &mut self.trouble else {
            return;
        };
        trouble.last = now;
        if now > trouble.since + Duration::from_secs(1)
            && !std::mem::replace(&mut trouble.announced, true)
        {
            log::warn!(
                "{} is not taking messages ({summary}); they wait for it",
                self.name
            );
        }
    }

    fn probe_gap(&self) -> Duration {
        Backoff::PROBE.after(
            self.trouble
                .as_ref()
                .map_or(0, |trouble| trouble.suspects.len() as u32),
        )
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
            Self {
                health: Health::new("test".into(), 64, OnUnknown::Resend, now),
                now,
            }
        }

        fn reply(&mut self, verdict: Verdict, id: u128) {
            let started = self.now.max(self.health.opens_at());
            self.health.starting(started);
            self.now = started + Duration::from_millis(10);
            let (message_id, ended) = (Uuid::from_u128(id), self.now);
            let sample = Sample {
                verdict,
                last_try: true,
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
    fn failing_checks_keep_messages_back_for_a_minute_and_are_dropped_if_they_prove_wrong() {
        let mut bench = Bench::new();
        bench.reply(Verdict::Unknown, 1);
        let doubted_at = bench.now;
        while bench.health.needs_check(bench.now) {
            bench.health.checked(Some("HTTP 500"), bench.now);
            bench.now = bench.health.opens_at();
        }
        assert!((60..=64).contains(&(bench.now - doubted_at).as_secs()));
        bench.reply(Verdict::Sent, 2);
        bench.reply(Verdict::Unknown, 3);
        assert!(!bench.health.needs_check(bench.now));
    }

    #[test]
    fn a_long_outage_does_not_turn_the_checks_off() {
        let mut bench = Bench::new();
        bench.reply(Verdict::Unknown, 1);
        while bench.health.needs_check(bench.now) {
            bench.health.checked(Some("cannot connect"), bench.now);
            bench.now = bench.health.opens_at();
        }
        bench.reply(Verdict::Refused, 2);
        bench.reply(Verdict::Sent, 2);
        bench.reply(Verdict::Unknown, 3);
        assert!(bench.health.needs_check(bench.now));
    }

    #[test]
    fn an_hour_of_failing_last_tries_costs_few_messages() {
        let mut bench = Bench::new();
        let (end, mut lost) = (bench.now + Duration::from_secs(3600), 0);
        while bench.now < end {
            if bench.health.allows_last_try(bench.now) {
                bench.reply(Verdict::Unknown, lost);
                lost += 1;
            }
            bench.now += Duration::from_millis(100);
        }
        assert!((15..=35).contains(&lost), "{lost}");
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
