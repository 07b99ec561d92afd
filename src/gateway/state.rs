//! Decides which job gets a gateway's next request.
//!
//! Jobs take turns. A job that had nothing waiting goes first, so that one message never waits for
//! another job's backlog. Then come the jobs with urgent messages, and then the others. Among
//! equals, the job that has waited longest since its last turn goes first.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Instant;

use super::limits::SendLimits;
use super::pending::PendingMessage;
use super::rate::RateSlots;
use super::send_queue::QueueOwner;
use super::share::{JobShare, NextRequest, SenderTask, StartedRequest};
use super::transport::{Attempt, GatewayFailure};
use crate::clock::Now;
use crate::config::{GatewaySettings, OnUnknown};

/// A process reserves the slots of `rate` no further ahead than this many seconds.
const SECONDS_RESERVED: f64 = 0.05;

/// The state that all jobs of one gateway share. A job is named by its index in `shares`.
pub(super) struct GatewayState {
    settings: Arc<GatewaySettings>,
    shares: Vec<JobShare>,
    /// The jobs that have a send queue. The others need not be looked at.
    active: Vec<usize>,
    /// The requests in flight, including health checks.
    pub in_flight: usize,
    pub rate: Option<RateSlots>,
    /// This comes from `Retry-After`, which is about the account and so holds for every job.
    paused_until: Instant,
}

/// When the next request may start.
pub(super) enum NextSend {
    Now(Turn),
    At(Instant),
    /// No request can start until something changes.
    Later,
}

pub(super) struct Turn {
    pub job: usize,
    pub request: NextRequest,
}

impl GatewayState {
    pub fn new(settings: Arc<GatewaySettings>, now: Instant) -> Self {
        Self {
            rate: settings.rate.map(|rate| RateSlots::new(rate, now)),
            settings,
            shares: Vec::new(),
            active: Vec::new(),
            in_flight: 0,
            paused_until: now,
        }
    }

    /// Returns the job's index, and adds the job if it is new.
    pub fn join(&mut self, job: &str, now: Instant) -> usize {
        if let Some(index) = self.shares.iter().position(|share| share.job == job) {
            return index;
        }
        let limits = SendLimits::new(&self.settings, self.shares.len() + 1);
        for share in &mut self.shares {
            share.limits = limits;
        }
        let mut share = JobShare::new(job, self.settings.clone(), limits, now);
        share.health.pause_until(self.paused_until);
        self.shares.push(share);
        self.shares.len() - 1
    }

    pub fn share(&mut self, job: usize) -> &mut JobShare {
        &mut self.shares[job]
    }

    /// Returns the new queue's id.
    pub fn open_queue(&mut self, job: usize, owner: QueueOwner, now: Instant) -> u64 {
        if !self.shares[job].has_queue() {
            self.active.push(job);
        }
        self.shares[job].open_queue(owner, now)
    }

    pub fn remove_queue(&mut self, job: usize, id: u64) {
        self.shares[job].remove_queue(id);
        self.active.retain(|job| self.shares[*job].has_queue());
    }

    pub fn submit(&mut self, job: usize, id: u64, messages: Vec<PendingMessage>, now: Instant) {
        if !self.shares[job].has_waiting() {
            self.shares[job].served_at = None;
            if self.settings.on_unknown == OnUnknown::Hold {
                self.share_doubt_with(job, now);
            }
        }
        self.shares[job].queue(id).submit(messages);
    }

    /// Under `hold`, a job that starts at full pace in an outage has one message end as `UNKNOWN`
    /// for each sender. So it starts with a probe if another job's request has left a message in
    /// doubt since this job's last success.
    fn share_doubt_with(&mut self, job: usize, now: Instant) {
        let doubts = self
            .shares
            .iter()
            .filter_map(|share| share.health.doubt_at());
        if let Some(at) = doubts.max()
            && !self.shares[job].health.has_succeeded_since(Some(at))
        {
            self.shares[job].health.assume_doubt(at, now);
        }
    }

    pub fn next_send(&mut self, now: Instant) -> NextSend {
        if self.in_flight >= self.settings.concurrency {
            return NextSend::Later;
        }
        let rate_allows_at = match &mut self.rate {
            Some(rate) => {
                rate.drop_expired(now);
                rate.next_at()
            }
            None => Some(now),
        };
        let rank = |turn: &Turn| {
            let served_at = self.shares[turn.job].served_at;
            (
                served_at.is_some(),
                Reverse(turn.request.priority),
                served_at,
            )
        };
        let mut best: Option<Turn> = None;
        let mut soonest: Option<Instant> = None;
        for &job in &self.active {
            let Some(request) = self.shares[job].next_request(now) else {
                continue;
            };
            let starts_at = match rate_allows_at {
                _ if request.is_check => request.not_before,
                Some(allowed_at) => request.not_before.max(allowed_at),
                None => continue,
            };
            let turn = Turn { job, request };
            if starts_at > now {
                soonest = Some(soonest.map_or(starts_at, |other| other.min(starts_at)));
            } else if best.as_ref().is_none_or(|best| rank(&turn) < rank(best)) {
                best = Some(turn);
            }
        }
        match (best, soonest) {
            (Some(turn), _) => NextSend::Now(turn),
            (None, Some(at)) => NextSend::At(at),
            (None, None) => NextSend::Later,
        }
    }

    /// Uses a turn that [`Self::next_send`] has just given. Returns `None` if the job turns out to
    /// have nothing to send.
    pub fn start(&mut self, turn: &Turn, now: Now) -> Option<SenderTask> {
        let most = self.rate.as_ref().map_or(usize::MAX, RateSlots::count);
        let task = self.shares[turn.job].start(&turn.request, most, now)?;
        self.in_flight += 1;
        if let (SenderTask::Send(request), Some(rate)) = (&task, &mut self.rate) {
            rate.take(request.batch.len(), now.instant);
        }
        Some(task)
    }

    pub fn finish_check(&mut self, job: usize, result: Result<(), GatewayFailure>, now: Instant) {
        self.in_flight -= 1;
        self.shares[job].finish_check(result, now);
    }

    pub fn finish_request(
        &mut self,
        job: usize,
        request: StartedRequest,
        attempt: Attempt,
        now: Now,
    ) {
        self.in_flight -= 1;
        self.shares[job].finish_request(request, attempt, now);
        let paused_until = self.shares[job].health.paused_until();
        if paused_until > self.paused_until.max(now.instant) {
            self.paused_until = paused_until;
            for share in &mut self.shares {
                share.health.pause_until(paused_until);
            }
        }
    }

    /// Returns how many slots of `rate` the caller is to reserve for the messages that are ready.
    pub fn start_reserving(&mut self, job: usize, now: Instant) -> usize {
        let Some(rate) = &mut self.rate else { return 0 };
        rate.drop_expired(now);
        let limits = self.shares[job].limits;
        let intended: usize = self
            .active
            .iter()
            .map(|job| self.shares[*job].intended())
            .sum();
        let wanted = intended.min(limits.allowed_by_rate(SECONDS_RESERVED));
        // A job with nothing ready reserves nothing. Otherwise it would keep reserving slots for
        // another job whose step is stalled, and they would expire unused.
        if self.shares[job].intended() == 0 {
            return 0;
        }
        rate.start_reserving(wanted, limits.batch)
    }
}
