//! The messages of one `dispatch` step on their way through a gateway.
//!
//! Workers take parcels from a lane and leave events in it. The step collects the events and
//! commits them, and no worker starts a request while one has waited too long for that.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::health::{FirstFailure, Health};
use super::{Protocol, Verdict};
use crate::backoff::Backoff;
use crate::config::{GatewaySettings, OnUnknown};
use crate::message::{Event, Message, Outcome, Status, Tries};
use crate::stop::{Permit, Stop};

/// How long events gather before they are committed together.
const LINGER: Duration = Duration::from_millis(15);
/// How often a 403 or 404 must be a message's own fault before it is rejected.
const STRIKES: u32 = 3;
/// Each retry of a message in doubt may reach the customer, so after this many they get rare.
const QUICK_ATTEMPTS: u32 = 16;
const RARELY: Backoff = Backoff { first: Duration::from_secs(30), most: Duration::from_secs(30) };

/// A message's chunk, and its index there.
pub(crate) type Place = (usize, usize);

pub(crate) struct Parcel {
    chunk: Arc<[Message]>,
    pub(super) place: Place,
    tries: Tries,
    /// No request for it starts after this, in microseconds since 1970.
    deadline: Option<i64>,
    history: Option<Box<History>>,
}

/// What went wrong for a parcel in this lane.
struct History {
    first_failure: FirstFailure,
    failures: u32,
    /// The largest batch it may travel in. Halving this finds a batch's culprit.
    width: usize,
    /// The verdict and response of its last try, if it travelled alone and so may be to blame.
    alone: Option<(Verdict, Box<str>)>,
}

impl Parcel {
    pub fn new(chunk: Arc<[Message]>, place: Place, tries: Tries, deadline: Option<i64>) -> Self {
        Self { chunk, place, tries, deadline, history: None }
    }

    pub(super) fn message(&self) -> &Message {
        &self.chunk[self.place.1]
    }

    pub(super) fn is_untried(&self) -> bool {
        self.history.is_none() && self.tries.attempts == 0
    }

    fn is_late(&self) -> bool {
        self.deadline.is_some_and(|deadline| chrono::Utc::now().timestamp_micros() >= deadline)
    }

    fn width(&self) -> usize {
        self.history.as_ref().map_or(usize::MAX, |history| history.width)
    }

    fn waiting(&self, reason: &str) -> (Place, Event) {
        (self.place, Event::Waiting { tries: self.tries, reason: reason.into() })
    }
}

/// What came of a try, for one parcel.
pub(super) struct Answer {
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
    pub events: Vec<(Place, Event)>,
    /// Parcels that have left the lane because their deadline passed.
    pub late: Vec<Place>,
    /// How long the step may sleep if there are none.
    pub rest: Duration,
    pub waiting: usize,
    /// Nothing is waiting, in flight or uncommitted.
    pub is_empty: bool,
}

pub(super) struct Lane {
    pub id: u64,
    pub protocol: Arc<Protocol>,
    pub permit: Permit,
    pub urgent: bool,
    stop: Stop,
    owner: Thread,
    hold: bool,
    max_attempts: u32,
    pub untried: VecDeque<Parcel>,
    retries: VecDeque<Parcel>,
    delayed: Vec<(Instant, Parcel)>,
    /// Under `hold`: parcels whose intent is being committed, and those whose intent is.
    staged: Vec<Parcel>,
    cleared: VecDeque<Parcel>,
    pub in_flight: usize,
    events: Vec<(Place, Event)>,
    /// When the first of `events` came, and the first of those that are being committed.
    gathering_since: Option<Instant>,
    committing_since: Option<Instant>,
    late: Vec<Place>,
    swept: Instant,
    closed: bool,
    /// When a message of this lane last got through, and when one last failed.
    pub last_pass: Option<Instant>,
    pub last_failure: Option<Instant>,
    pub opened: Instant,
}

impl Lane {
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
            swept: Instant::now(),
            owner: std::thread::current(),
            hold: settings.on_unknown == OnUnknown::Hold,
            max_attempts: settings.max_attempts as u32,
            untried: VecDeque::new(),
            retries: VecDeque::new(),
            delayed: Vec::new(),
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

    pub fn add(&mut self, parcels: Vec<Parcel>) {
        for parcel in parcels {
            if parcel.is_untried() { &mut self.untried } else { &mut self.retries }.push_back(parcel);
        }
    }

    pub fn oldest_uncommitted(&self) -> Option<Instant> {
        self.committing_since.or(self.gathering_since)
    }

    /// Those whose intent is committed or about to be, and whose request has not started.
    pub fn intended(&self) -> usize {
        self.staged.len() + self.cleared.len()
    }

    pub fn is_ready(&self) -> bool {
        !self.stop.is_requested() && if self.hold { !self.cleared.is_empty() } else { self.has_queue() }
    }

    pub fn has_queue(&self) -> bool {
        !self.untried.is_empty() || !self.retries.is_empty()
    }

    /// Moves the parcels of one request to `batch`.
    pub fn take(&mut self, most: usize, probing: bool, batch: &mut Vec<Parcel>) {
        let queue = if self.hold { &mut self.cleared } else { self.next_queue(probing) };
        let width = queue.front().map_or(0, Parcel::width);
        let alike = queue.iter().take(most.min(width)).take_while(|parcel| parcel.width() >= width).count();
        batch.extend(queue.drain(..alike));
        let late: Vec<_> =
            batch.extract_if(.., |parcel| parcel.is_late()).map(|parcel| parcel.place).collect();
        self.late.extend(late);
        self.in_flight += batch.len();
        if self.hold && self.has_queue() || !self.late.is_empty() {
            self.owner.unpark();
        }
    }

    /// A probe should test the gateway, and not a message that may be bad.
    fn next_queue(&mut self, probing: bool) -> &mut VecDeque<Parcel> {
        match self.retries.is_empty() || probing && !self.untried.is_empty() {
            true => &mut self.untried,
            false => &mut self.retries,
        }
    }

    pub fn answered(
        &mut self,
        mut parcel: Parcel,
        answer: Answer,
        mark: FirstFailure,
        now: Instant,
        wall_micros: i64,
    ) {
        let Answer { verdict, response, shared_by, requested } = answer;
        self.in_flight -= 1;
        let status = match verdict {
            Verdict::Sent => Some(Status::Sent),
            Verdict::Rejected if shared_by == 1 => Some(Status::Rejected),
            Verdict::Unknown if self.hold => Some(Status::Unknown),
            _ => None,
        };
        parcel.tries.attempts += u32::from(requested && (status.is_some() || verdict == Verdict::Unknown));
        if let Some(status) = status {
            let outcome = Outcome { status, attempts: parcel.tries.attempts, response, at: wall_micros };
            return self.report((parcel.place, Event::Ended(outcome)), now);
        }
        self.report(parcel.waiting(&response), now);
        let attempts = parcel.tries.attempts;
        let first = || Box::new(History { first_failure: mark, failures: 0, width: usize::MAX, alone: None });
        let history = parcel.history.get_or_insert_with(first);
        if verdict != Verdict::Refused {
            history.width = shared_by.div_ceil(2);
        }
        history.alone = (shared_by == 1).then_some((verdict, response));
        history.failures += u32::from(verdict != Verdict::Rejected);
        let delay = match verdict {
            Verdict::Unknown if attempts > QUICK_ATTEMPTS => RARELY.after(1),
            _ => Backoff::PROBE.after(history.failures),
        };
        match verdict {
            _ if self.closed => {}
            Verdict::Rejected => self.retries.push_back(parcel),
            _ => self.delayed.push((now + delay, parcel)),
        }
    }

    fn report(&mut self, event: (Place, Event), now: Instant) {
        self.events.push(event);
        if self.gathering_since.is_none() || self.is_still() {
            self.gathering_since.get_or_insert(now);
            self.owner.unpark();
        }
    }

    /// No further event is coming soon, so there is no reason to linger.
    fn is_still(&self) -> bool {
        self.in_flight == 0 && !self.is_ready()
    }

    /// `allowance` is how many more parcels may have their intent committed.
    pub fn round(&mut self, health: &Health, allowance: usize, now: Instant) -> Round {
        self.promote(health, now);
        // While the gateway is paused no worker comes by to notice.
        if now > self.swept + Duration::from_millis(500) {
            self.swept = now;
            let late = self.withdraw(Parcel::is_late);
            self.late.extend(late);
        }
        // Waiting until half are gone makes each commit worth a good many requests.
        if self.hold && allowance >= self.cleared.len() {
            for _ in 0..allowance {
                let Some(parcel) = self.next_queue(health.is_probing()).pop_front() else { break };
                self.events.push((parcel.place, Event::Intended));
                self.staged.push(parcel);
            }
        }
        let commit_at = self.gathering_since.map(|since| since + LINGER);
        let mut events = Vec::new();
        if !self.staged.is_empty() || self.is_still() || commit_at.is_some_and(|at| at <= now) {
            events = std::mem::take(&mut self.events);
            self.committing_since = self.gathering_since.take();
        }
        let idle =
            if self.hold && self.has_queue() { Duration::from_millis(5) } else { Duration::from_millis(100) };
        let wake_at = self.delayed.iter().map(|(due, _)| *due).chain(commit_at).min();
        let waiting = self.waiting().count();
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

    pub fn committed(&mut self) {
        self.committing_since = None;
        self.cleared.extend(self.staged.drain(..));
    }

    /// Readies the parcels whose delay is over. Blame is laid only now, when the others have had
    /// time to show whether the gateway works.
    fn promote(&mut self, health: &Health, now: Instant) {
        let due: Vec<_> = self.delayed.extract_if(.., |(due, _)| *due <= now).collect();
        for (_, mut parcel) in due {
            let blamed = parcel.history.as_mut().filter(|history| health.blames(&history.first_failure));
            let (status, most, response) = match blamed.and_then(|history| history.alone.take()) {
                Some((Verdict::Unknown, response)) => (Status::Failed, self.max_attempts, response),
                Some((Verdict::RefusedOrWrong, response)) => (Status::Rejected, STRIKES, response),
                _ => {
                    self.retries.push_back(parcel);
                    continue;
                }
            };
            parcel.tries.blamed += 1;
            if parcel.tries.blamed < most {
                self.retries.push_back(parcel);
            } else {
                let outcome = Outcome::now(status, parcel.tries.attempts.max(parcel.tries.blamed), response);
                self.report((parcel.place, Event::Ended(outcome)), now);
            }
        }
    }

    pub fn waiting(&self) -> impl Iterator<Item = Place> {
        let delayed = self.delayed.iter().map(|(_, parcel)| parcel);
        let queued = self.untried.iter().chain(&self.retries).chain(&self.staged).chain(&self.cleared);
        queued.chain(delayed).map(|parcel| parcel.place)
    }

    /// Takes back those of the waiting parcels that `unwanted` picks.
    pub fn withdraw(&mut self, unwanted: impl Fn(&Parcel) -> bool) -> Vec<Place> {
        let mut withdrawn = Vec::new();
        let mut keep = |parcel: &Parcel| {
            let unwanted = unwanted(parcel);
            withdrawn.extend(unwanted.then_some(parcel.place));
            !unwanted
        };
        for queue in [&mut self.untried, &mut self.retries, &mut self.cleared] {
            queue.retain(&mut keep);
        }
        self.delayed.retain(|(_, parcel)| keep(parcel));
        withdrawn
    }

    /// Starts nothing more. Intents that were never acted on are taken back.
    pub fn close(&mut self, now: Instant) {
        for parcel in std::mem::take(&mut self.cleared) {
            self.report(parcel.waiting("the run ended first"), now);
        }
        self.withdraw(|_| true);
        self.closed = true;
    }
}
