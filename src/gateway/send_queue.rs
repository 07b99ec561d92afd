//! The messages of one `dispatch` step on their way through a gateway.
//!
//! Workers take parcels from a lane and leave events in it. The step collects the events and
//! commits them, and no worker starts a request while one has waited too long for that.
//!
//! The intent to send a parcel is committed before its request starts, a little ahead and many at a time.
//! So after a crash it is known which messages may have gone out.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::Thread;
use std::time::{Duration, Instant};

use chrono::Utc;

use super::health::{FirstFailure, Health};
use super::{Protocol, Verdict};
use crate::backoff::Backoff;
use crate::config::{GatewaySettings, OnUnknown};
use crate::message::{Message, Status, time_of};
use crate::queue::{Event, Tries};
use crate::stop::{Permit, Stop};

/// How long events gather before they are committed together.
const LINGER: Duration = Duration::from_millis(15);
const TICK: Duration = Duration::from_millis(5);
/// A gateway that has failed for this long has had more than a stray failure.
const STRAY_FAILURE: Duration = Duration::from_millis(40);
/// How often a 403 or 404 must be a message's own fault before it is rejected.
const STRIKES: u32 = 3;
/// Under `on_unknown = "retry"` each try may reach the customer, so after this many they get rare.
const QUICK_ATTEMPTS: u32 = 16;
const RARELY: Backoff = Backoff {
    first: Duration::from_secs(30),
    most: Duration::from_secs(30),
};

/// A message's chunk, and its index there.
pub(crate) type MessageRef = (usize, usize);

pub(crate) struct PendingMessage {
    chunk: Arc<[Message]>,
    pub(crate) location: MessageRef,
    tries: Tries,
    /// No request for it starts after this, in microseconds since 1970.
    deadline: Option<i64>,
    history: Option<Box<History>>,
}

/// What went wrong for a parcel in this lane.
struct History {
    first_failure: FirstFailure,
    last_failure: Instant,
    failures: u32,
    /// The largest batch it may travel in. Halving this finds a batch's culprit.
    width: usize,
    /// The verdict and response of its last try, if it travelled alone and so may be to blame.
    alone: Option<(Verdict, Box<str>)>,
}

impl PendingMessage {
    pub fn new(
        chunk: Arc<[Message]>,
        location: MessageRef,
        tries: Tries,
        deadline: Option<i64>,
    ) -> Self {
        Self {
            chunk,
            location,
            tries,
            deadline,
            history: None,
        }
    }

    pub(crate) fn message(&self) -> &Message {
        &self.chunk[self.location.1]
    }

    pub(crate) fn is_untried(&self) -> bool {
        self.history.is_none() && self.tries.attempts == 0
    }

    /// Whether it ends as `UNKNOWN` if its next request leaves doubt.
    pub(crate) fn is_on_last_try(&self, on_unknown: OnUnknown) -> bool {
        self.tries.in_doubt + 1 >= on_unknown.most_in_doubt()
    }

    /// Whether its next request is the one repeat that `on_unknown = "resend"` allows.
    fn is_repeat(&self, on_unknown: OnUnknown) -> bool {
        self.tries.in_doubt > 0 && self.is_on_last_try(on_unknown)
    }

    /// The largest batch it may travel in. A repeat goes alone, so that no other message can spoil it.
    fn width(&self, on_unknown: OnUnknown) -> usize {
        if self.is_repeat(on_unknown) {
            1
        } else {
            self.history
                .as_ref()
                .map_or(usize::MAX, |history| history.width)
        }
    }

    /// `None` if it has not failed in this lane.
    fn failed_at(&self) -> Option<Instant> {
        self.history.as_ref().map(|history| history.last_failure)
    }

    /// Its message, for use outside the dispatcher's lock.
    pub(crate) fn copy(&self) -> Self {
        Self::new(self.chunk.clone(), self.location, self.tries, self.deadline)
    }

    fn is_late(&self) -> bool {
        self.deadline
            .is_some_and(|deadline| chrono::Utc::now().timestamp_micros() >= deadline)
    }

    fn waiting(&self, reason: &str) -> (MessageRef, Event) {
        (
            self.location,
            Event::Waiting {
                tries: self.tries,
                reason: reason.into(),
            },
        )
    }
}

/// Which parcels may have their intent committed now.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Allowance {
    /// The gateway works, and this many may.
    Messages(usize),
    /// The gateway is failing, and one request of up to `batch` messages may test it.
    Probe { batch: usize, may_be_last_try: bool },
}

/// What came of a try, for one parcel.
pub(crate) struct Answer {
    pub verdict: Verdict,
    pub response: Box<str>,
    /// How many messages the verdict is about.
    pub shared_by: usize,
    /// False if no request could be built.
    pub requested: bool,
}

/// What a step has to do now.
pub(crate) struct Round {
    /// To be committed, and then acknowledged.
    pub events: Vec<(MessageRef, Event)>,
    /// Parcels that have left the lane because their deadline passed.
    pub late: Vec<MessageRef>,
    /// How long the step may sleep if there are none.
    pub rest: Duration,
    pub waiting: usize,
    /// Nothing is waiting, in flight or uncommitted.
    pub is_empty: bool,
}

pub(crate) struct SendQueue {
    pub id: u64,
    pub protocol: Arc<Protocol>,
    pub permit: Permit,
    pub urgent: bool,
    stop: Stop,
    owner: Thread,
    on_unknown: OnUnknown,
    max_attempts: u32,
    untried: VecDeque<PendingMessage>,
    retries: VecDeque<PendingMessage>,
    /// Parcels that wait for the one repeat that `on_unknown = "resend"` allows, the oldest failure first.
    repeats: VecDeque<PendingMessage>,
    delayed: Vec<(Instant, PendingMessage)>,
    /// Parcels whose intent is being committed, and those whose intent is.
    staged: Vec<PendingMessage>,
    cleared: VecDeque<PendingMessage>,
    /// Whether those were picked as a probe. Others do not start while the gateway is failing.
    is_probe: bool,
    /// With no more than this many cleared, the step is woken to clear more.
    low_mark: usize,
    pub in_flight: usize,
    events: Vec<(MessageRef, Event)>,
    /// When the first of `events` came, and the first of those that are being committed.
    gathering_since: Option<Instant>,
    committing_since: Option<Instant>,
    late: Vec<MessageRef>,
    /// The step decides on a parcel that has left by its events, so the next round must hand all of them over.
    has_withdrawn: bool,
    swept: Instant,
    closed: bool,
    /// When a message of this lane last got through, and when one last failed.
    pub last_pass: Option<Instant>,
    pub last_failure: Option<Instant>,
    pub opened: Instant,
}

impl SendQueue {
    pub fn new(
        id: u64,
        protocol: Arc<Protocol>,
        permit: Permit,
        stop: Stop,
        urgent: bool,
        settings: &GatewaySettings,
    ) -> Self {
        Self {
            id,
            protocol,
            permit,
            stop,
            urgent,
            late: Vec::new(),
            has_withdrawn: false,
            swept: Instant::now(),
            owner: std::thread::current(),
            on_unknown: settings.on_unknown,
            max_attempts: settings.max_attempts as u32,
            untried: VecDeque::new(),
            retries: VecDeque::new(),
            repeats: VecDeque::new(),
            delayed: Vec::new(),
            is_probe: false,
            low_mark: 0,
            staged: Vec::new(),
            cleared: VecDeque::new(),
            in_flight: 0,
            events: Vec::new(),
            gathering_since: None,
            committing_since: None,
            closed: false,
            last_pass: None,
            last_failure: None,
            opened: Instant::now(),
        }
    }

    pub fn add(&mut self, parcels: Vec<PendingMessage>) {
        for parcel in parcels {
            self.queue_of(&parcel).push_back(parcel);
        }
    }

    fn queue_of(&mut self, parcel: &PendingMessage) -> &mut VecDeque<PendingMessage> {
        match parcel.is_repeat(self.on_unknown) {
            true => &mut self.repeats,
            false if parcel.is_untried() => &mut self.untried,
            false => &mut self.retries,
        }
    }

    pub fn oldest_uncommitted(&self) -> Option<Instant> {
        self.committing_since.or(self.gathering_since)
    }

    /// Those whose intent is committed or about to be, and whose request has not started.
    pub fn intended(&self) -> usize {
        self.staged.len() + self.cleared.len()
    }

    /// Whether a request may start from this lane.
    pub fn is_ready(&self, probing: bool) -> bool {
        !self.stop.is_requested() && !self.cleared.is_empty() && (self.is_probe || !probing)
    }

    pub fn has_untried(&self) -> bool {
        !self.untried.is_empty()
    }

    /// How many parcels are in line for a request, not counting those that wait for a retry.
    pub fn in_line(&self) -> usize {
        self.untried.len() + self.intended()
    }

    pub fn has_probe(&self) -> bool {
        self.is_probe && self.intended() > 0
    }

    fn has_queue(&self) -> bool {
        !self.untried.is_empty() || !self.retries.is_empty() || !self.repeats.is_empty()
    }

    /// Any parcel that waits. Its request shows where to send a health check.
    pub fn any_parcel(&self) -> Option<&PendingMessage> {
        self.parcels().next().filter(|_| !self.stop.is_requested())
    }

    /// When the first parcel that waits for its repeat was left in doubt, as far as that is known.
    pub fn doubt_since(&self, now: Instant) -> Option<Instant> {
        let parcel = self.repeats.front()?;
        // Format 1 did not store that time. Most messages are tried soon after they are read.
        let stored = parcel
            .tries
            .in_doubt_at
            .and_then(chrono::DateTime::from_timestamp_micros);
        let at = stored.or_else(|| time_of(parcel.message().id));
        let age = at.and_then(|at| (chrono::Utc::now() - at).to_std().ok());
        Some(
            parcel
                .failed_at()
                .or_else(|| now.checked_sub(age?))
                .unwrap_or(now),
        )
    }

    /// Moves the parcels of one request to `batch`.
    pub fn take(&mut self, most: usize, batch: &mut Vec<PendingMessage>) {
        let width = |parcel: &PendingMessage| parcel.width(self.on_unknown);
        let first = self.cleared.front().map_or(0, width);
        let alike = self
            .cleared
            .iter()
            .take(most.min(first))
            .take_while(|parcel| width(parcel) >= first)
            .count();
        batch.extend(self.cleared.drain(..alike));
        let late: Vec<_> = batch
            .extract_if(.., |parcel| parcel.is_late())
            .map(|parcel| parcel.location)
            .collect();
        self.late.extend(late);
        self.in_flight += batch.len();
        if self.intended() <= self.low_mark && self.has_queue() || !self.late.is_empty() {
            self.owner.unpark();
        }
    }

    pub fn answered(
        &mut self,
        mut parcel: PendingMessage,
        answer: Answer,
        mark: FirstFailure,
        now: Instant,
        wall_micros: i64,
    ) {
        let Answer {
            verdict,
            response,
            shared_by,
            requested,
        } = answer;
        self.in_flight -= 1;
        let leaves_doubt = matches!(verdict, Verdict::Unknown | Verdict::Unreadable);
        let status = match verdict {
            Verdict::Sent => Some(Status::Sent),
            Verdict::Rejected if shared_by == 1 => Some(Status::Rejected),
            Verdict::Unreadable => Some(Status::Unknown),
            Verdict::Unknown if parcel.is_on_last_try(self.on_unknown) => Some(Status::Unknown),
            _ => None,
        };
        if leaves_doubt {
            parcel.tries.in_doubt += 1;
            parcel.tries.in_doubt_at = Some(wall_micros);
        }
        parcel.tries.attempts +=
            u32::from(requested && (status.is_some() || leaves_doubt || verdict == Verdict::Retry));
        if let Some(status) = status {
            let outcome = parcel.tries.outcome(status, response, wall_micros);
            return self.report((parcel.location, Event::Ended(outcome)), now);
        }
        self.report(parcel.waiting(&response), now);
        let (attempts, is_repeat) = (parcel.tries.attempts, parcel.is_repeat(self.on_unknown));
        let first = || {
            Box::new(History {
                first_failure: mark,
                last_failure: now,
                failures: 0,
                width: usize::MAX,
                alone: None,
            })
        };
        let history = parcel.history.get_or_insert_with(first);
        if verdict != Verdict::Refused {
            history.width = shared_by.div_ceil(2);
        }
        history.last_failure = now;
        history.alone = (shared_by == 1).then_some((verdict, response));
        history.failures += u32::from(verdict != Verdict::Rejected);
        let delay = match verdict {
            Verdict::Unknown if attempts > QUICK_ATTEMPTS => RARELY.after(1),
            _ => Backoff::PROBE.after(history.failures),
        };
        match verdict {
            _ if self.closed => {}
            Verdict::Rejected => self.retries.push_back(parcel),
            Verdict::Unknown if is_repeat => self.repeats.push_back(parcel),
            _ => self.delayed.push((now + delay, parcel)),
        }
    }

    fn report(&mut self, event: (MessageRef, Event), now: Instant) {
        self.events.push(event);
        if self.gathering_since.is_none() || self.is_still() {
            self.gathering_since.get_or_insert(now);
            self.owner.unpark();
        }
    }

    /// No further event is coming soon, so there is no reason to linger.
    fn is_still(&self) -> bool {
        self.in_flight == 0 && !self.is_ready(false)
    }

    pub fn round(&mut self, health: &Health, allowance: Allowance, now: Instant) -> Round {
        self.promote(health, now);
        // While the gateway is paused no worker comes by to notice.
        if now > self.swept + Duration::from_millis(500) {
            self.swept = now;
            let late = self.withdraw(PendingMessage::is_late);
            self.late.extend(late);
        }
        let commit_at = self.gathering_since.map(|since| since + LINGER);
        self.stage(
            health,
            allowance,
            commit_at.is_some_and(|at| at <= now),
            now,
        );
        let mut events = Vec::new();
        if std::mem::take(&mut self.has_withdrawn)
            || !self.late.is_empty()
            || !self.staged.is_empty()
            || self.is_still()
            || commit_at.is_some_and(|at| at <= now)
        {
            events = std::mem::take(&mut self.events);
            self.committing_since = self.gathering_since.take();
        }
        // Nothing wakes the step when its turn comes, so it looks often while that may be soon.
        let idle = match self.has_queue() || !self.cleared.is_empty() {
            true if health.is_probing() => health
                .opens_at()
                .saturating_duration_since(now)
                .clamp(TICK * 4, TICK * 20),
            true => TICK,
            false => TICK * 20,
        };
        let wake_at = self
            .delayed
            .iter()
            .map(|(due, _)| *due)
            .chain(commit_at)
            .min();
        let waiting = self.in_line() + self.retries.len() + self.repeats.len() + self.delayed.len();
        Round {
            is_empty: waiting == 0
                && self.in_flight == 0
                && events.is_empty()
                && self.events.is_empty()
                && self.late.is_empty(),
            late: std::mem::take(&mut self.late),
            rest: wake_at.map_or(idle, |at| idle.min(at.saturating_duration_since(now))),
            events,
            waiting,
        }
    }

    /// Picks the parcels whose intent the next commit has.
    fn stage(&mut self, health: &Health, allowance: Allowance, commits_anyway: bool, now: Instant) {
        let is_outage = health
            .failing()
            .is_some_and(|(since, _)| now > since + STRAY_FAILURE);
        if is_outage && (!self.is_probe || health.needs_check(now)) {
            self.take_back_intents(now);
        }
        match allowance {
            Allowance::Messages(count) => {
                self.is_probe &= health.is_probing();
                // Waiting until half are gone makes each commit worth a good many requests.
                if count == 0 || count < self.cleared.len() && !commits_anyway {
                    return;
                }
                let may_repeat =
                    |parcel: &mut PendingMessage| health.has_passed_since(parcel.failed_at());
                let next = || {
                    self.repeats
                        .pop_front_if(may_repeat)
                        .or_else(|| self.retries.pop_front())
                        .or_else(|| self.untried.pop_front())
                };
                self.staged.extend(std::iter::from_fn(next).take(count));
                self.low_mark = self.intended() / 2;
            }
            Allowance::Probe {
                batch,
                may_be_last_try,
            } if self.intended() == 0 => {
                // A probe should test the gateway, and not a message that may be bad or has only one try left.
                let on_unknown = self.on_unknown;
                let queues = [&mut self.untried, &mut self.retries, &mut self.repeats];
                let may_go =
                    |parcel: &PendingMessage| may_be_last_try || !parcel.is_on_last_try(on_unknown);
                if let Some(queue) = queues
                    .into_iter()
                    .find(|queue| queue.front().is_some_and(may_go))
                {
                    let count = batch.min(queue[0].width(on_unknown)).min(queue.len());
                    self.staged.extend(queue.drain(..count));
                    self.is_probe = true;
                }
            }
            Allowance::Probe { .. } => {}
        }
        self.events.extend(
            self.staged
                .iter()
                .map(|parcel| (parcel.location, Event::Intended)),
        );
    }

    /// Puts the cleared parcels back in line, so that a crash does not leave them in doubt.
    fn take_back_intents(&mut self, now: Instant) {
        while let Some(parcel) = self.cleared.pop_back() {
            self.report((parcel.location, Event::NotStarted), now);
            self.queue_of(&parcel).push_front(parcel);
        }
    }

    pub fn committed(&mut self) {
        self.committing_since = None;
        self.cleared.extend(self.staged.drain(..));
    }

    /// Readies the parcels whose delay is over. Blame is laid only now, when the others have had
    /// time to show whether the gateway works.
    fn promote(&mut self, health: &Health, now: Instant) {
        let due: Vec<_> = self
            .delayed
            .extract_if(.., |(due, _)| *due <= now)
            .collect();
        for (_, mut parcel) in due {
            let blamed = parcel
                .history
                .as_mut()
                .filter(|history| health.blames(&history.first_failure));
            let verdict = blamed.and_then(|history| history.alone.take());
            let (status, most, response) = match verdict {
                Some((Verdict::Unknown | Verdict::Retry, response)) => {
                    (Status::Failed, self.max_attempts, response)
                }
                Some((Verdict::RefusedOrWrong, response)) => (Status::Rejected, STRIKES, response),
                _ => {
                    self.queue_of(&parcel).push_back(parcel);
                    continue;
                }
            };
            parcel.tries.blamed += 1;
            if parcel.tries.blamed < most {
                self.queue_of(&parcel).push_back(parcel);
            } else {
                parcel.tries.attempts = parcel.tries.attempts.max(parcel.tries.blamed);
                self.report(
                    (
                        parcel.location,
                        Event::Ended(parcel.tries.outcome(
                            status,
                            response,
                            Utc::now().timestamp_micros(),
                        )),
                    ),
                    now,
                );
            }
        }
    }

    fn parcels(&self) -> impl Iterator<Item = &PendingMessage> {
        let queued = self
            .untried
            .iter()
            .chain(&self.retries)
            .chain(&self.repeats);
        queued
            .chain(&self.staged)
            .chain(&self.cleared)
            .chain(self.delayed.iter().map(|(_, parcel)| parcel))
    }

    pub fn waiting(&self) -> impl Iterator<Item = MessageRef> {
        self.parcels().map(|parcel| parcel.location)
    }

    /// Takes back those of the waiting parcels that `unwanted` picks.
    pub fn withdraw(&mut self, unwanted: impl Fn(&PendingMessage) -> bool) -> Vec<MessageRef> {
        let mut withdrawn = Vec::new();
        let mut keep = |parcel: &PendingMessage| {
            let unwanted = unwanted(parcel);
            withdrawn.extend(unwanted.then_some(parcel.location));
            !unwanted
        };
        for queue in [
            &mut self.untried,
            &mut self.retries,
            &mut self.repeats,
            &mut self.cleared,
        ] {
            queue.retain(&mut keep);
        }
        self.delayed.retain(|(_, parcel)| keep(parcel));
        self.has_withdrawn |= !withdrawn.is_empty();
        withdrawn
    }

    /// Starts nothing more. Intents that were never acted on are taken back.
    pub fn close(&mut self, now: Instant) {
        self.take_back_intents(now);
        self.withdraw(|_| true);
        self.closed = true;
    }
}
