//! One gateway's threads and limits, shared by every cycle that sends through it. It knows no SQL.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use prometheus::Histogram;

use super::health::{GatewayStatus, Health};
use super::http::Clients;
use super::send_queue::{Allowance, MessageRef, PendingMessage, Round, SendQueue};
use super::{Protocol, sender};
use crate::config::{GatewaySettings, OnUnknown};
use crate::error::Result;
use crate::stop::{Permit, Stop};

/// No request starts while an outcome older than this is uncommitted. The promise is 50 ms.
const OLDEST_UNCOMMITTED: Duration = Duration::from_millis(45);

#[derive(Clone)]
pub(crate) struct Dispatcher(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub settings: GatewaySettings,
    pub clients: Clients,
    pub latency: Histogram,
    pub state: Mutex<State>,
    pub work: Condvar,
}

pub(super) struct State {
    /// The urgent ones and then the oldest first, which is the order they are served in.
    pub lanes: Vec<SendQueue>,
    pub health: Health,
    pub requests: usize,
    /// Whether one of those is a health check.
    pub is_checking: bool,
    pub workers: usize,
    pub idle_workers: usize,
    /// Messages of cycles that have not reached `dispatch` yet: the usual, and the urgent.
    reserved: [usize; 2],
    lanes_opened: u64,
    /// When `rate` allows the next request.
    next_slot: Instant,
}

/// When the next request may start.
pub(super) enum NextSend {
    /// Now, from this lane, and no later than its permit allows.
    Now {
        lane: usize,
        not_after: Instant,
    },
    At(Instant),
    /// Once something changes.
    Later,
}

impl State {
    pub fn starting(&mut self, now: Instant, messages: usize, rate: Option<f64>) {
        /// A timer that is this late is made up for. Any longer gap earns no burst.
        const SLACK: Duration = Duration::from_millis(5);
        self.health.starting(now);
        if let Some(rate) = rate {
            let slot = if now > self.next_slot + SLACK {
                now
            } else {
                self.next_slot
            };
            self.next_slot = slot + Duration::from_secs_f64(messages as f64 / rate);
        }
    }

    fn opens_at(&self) -> Instant {
        self.health.opens_at().max(self.next_slot)
    }

    pub fn turn(&self, now: Instant) -> NextSend {
        let overdue = |lane: &SendQueue| {
            lane.oldest_uncommitted()
                .is_some_and(|since| now > since + OLDEST_UNCOMMITTED)
        };
        if self.requests >= self.health.limit() || self.lanes.iter().any(overdue) {
            return NextSend::Later;
        }
        let needs_check = self.health.needs_check(now);
        let is_ready = |lane: &SendQueue| match needs_check {
            true => !self.is_checking && lane.any_parcel().is_some(),
            false => lane.is_ready(self.health.is_probing()),
        };
        let mut ready = self
            .lanes
            .iter()
            .enumerate()
            .filter(|(_, lane)| is_ready(lane));
        let first = ready.find_map(|(location, lane)| Some((location, lane.permit.deadline(now)?)));
        match first {
            None => NextSend::Later,
            Some(_) if self.opens_at() > now => NextSend::At(self.opens_at()),
            Some((lane, not_after)) => NextSend::Now { lane, not_after },
        }
    }

    /// What the lane at `place` may make ready. All lanes together may have `window` messages ready, and a lane
    /// gets its share once those before it have no untried message left.
    fn allowance(&self, location: usize, window: usize, batch: usize, now: Instant) -> Allowance {
        let (lane, health) = (&self.lanes[location], &self.health);
        let has_untried = |lanes: &[SendQueue]| {
            lanes
                .iter()
                .any(|other| other.has_untried() && other.permit.deadline(now).is_some())
        };
        if health.opens_at() > now || has_untried(&self.lanes[..location]) {
            return Allowance::Messages(0);
        }
        if !health.is_probing() {
            let others = self.lanes.iter().filter(|other| {
                (other.urgent || !lane.urgent) && other.permit.deadline(now).is_some()
            });
            return Allowance::Messages(
                window.saturating_sub(others.map(SendQueue::intended).sum()),
            );
        }
        let is_best = lane.has_untried() || !has_untried(&self.lanes);
        if health.needs_check(now) || !is_best || self.lanes.iter().any(SendQueue::has_probe) {
            return Allowance::Messages(0);
        }
        Allowance::Probe {
            batch,
            may_be_last_try: self.requests == 0 && health.allows_last_try(now),
        }
    }

    /// A repeat waits for another message to pass. With none to try, the repeat itself has to be a probe.
    fn probe_for_repeats(&mut self, location: usize, now: Instant) {
        let Some(since) = self.lanes[location].doubt_since(now) else {
            return;
        };
        let is_idle = self.requests == 0 && self.lanes.iter().all(|lane| lane.in_line() == 0);
        if !self.health.has_passed_since(Some(since))
            && (is_idle || self.health.last_pass().is_none())
        {
            self.health.suspect(since, now);
        }
    }
}

/// What a reader needs to know of its gateway.
#[derive(Debug, Clone, Copy)]
pub(crate) struct GatewayLoad {
    /// Messages that wait for their first request.
    pub untried: usize,
    /// How many messages keep the gateway busy for about half a second.
    pub portion: usize,
    pub last_pass: Option<Instant>,
    pub failing_since: Option<Instant>,
}

impl Dispatcher {
    pub fn new(settings: &GatewaySettings, latency: Histogram) -> Result<Self> {
        let name = format!("gateway {} at {:?}", settings.name, settings.url);
        let state = State {
            lanes: Vec::new(),
            health: Health::new(
                name,
                settings.concurrency,
                settings.on_unknown,
                Instant::now(),
            ),
            requests: 0,
            is_checking: false,
            workers: 0,
            idle_workers: 0,
            reserved: [0; 2],
            lanes_opened: 0,
            next_slot: Instant::now(),
        };
        let (clients, settings) = (Clients::new(settings)?, settings.clone());
        Ok(Self(Arc::new(Shared {
            settings,
            clients,
            latency,
            state: Mutex::new(state),
            work: Condvar::new(),
        })))
    }

    pub fn settings(&self) -> &GatewaySettings {
        &self.0.settings
    }

    pub fn condition(&self) -> GatewayStatus {
        self.0.state.lock().health.condition(&self.settings().name)
    }

    /// How long `rate` keeps the next request waiting.
    pub fn until_next_slot(&self) -> Duration {
        self.0
            .state
            .lock()
            .next_slot
            .saturating_duration_since(Instant::now())
    }

    /// The most messages in a request. A batch holds no more than a second of `rate`.
    pub(super) fn batch(&self) -> usize {
        self.settings().batch.min(
            self.settings()
                .rate
                .map_or(usize::MAX, |rate| rate.ceil() as usize),
        )
    }

    /// How many messages `rate` allows in `seconds`, but at least one request's.
    fn allowed_in(&self, seconds: f64) -> usize {
        self.settings().rate.map_or(usize::MAX, |rate| {
            self.batch().max((rate * seconds) as usize)
        })
    }

    /// How many messages may have their intent committed ahead of their requests.
    ///
    /// A crash leaves them all in doubt. Under `hold` that ends them, so there it is one for each sender.
    /// Otherwise it is enough to keep the senders busy while the next commit is under way.
    fn window(&self, health: &Health) -> usize {
        const AHEAD_SECONDS: f64 = 0.08;
        const MOST_AHEAD: usize = 4000;
        let for_each_sender = health.limit() * self.batch();
        let pace = health
            .pace()
            .filter(|_| health.is_accepting() && self.settings().on_unknown != OnUnknown::Hold);
        let ahead = pace
            .map_or(0, |pace| (pace * AHEAD_SECONDS) as usize)
            .saturating_mul(self.batch());
        for_each_sender
            .max(ahead.min(MOST_AHEAD * self.batch()))
            .min(self.allowed_in(0.05))
    }

    /// Has the first requests be probes, since the last message that an earlier process sent was left in doubt.
    pub fn suspect(&self, since: Instant) {
        let mut state = self.0.state.lock();
        if state.health.last_pass().is_none() {
            state.health.suspect(since, Instant::now());
        }
    }

    /// Urgent messages wait behind no others, so their demand counts only their own.
    pub fn demand(&self, urgent: bool) -> GatewayLoad {
        let state = self.0.state.lock();
        let limit = state.health.limit();
        let requests = state
            .health
            .pace()
            .map_or(limit * 4, |pace| limit.max((pace / 2.0) as usize));
        GatewayLoad {
            untried: state.reserved[usize::from(urgent)]
                + state
                    .lanes
                    .iter()
                    .filter(|lane| lane.urgent || !urgent)
                    .map(SendQueue::in_line)
                    .sum::<usize>(),
            portion: requests
                .saturating_mul(self.batch())
                .min(self.allowed_in(0.5)),
            last_pass: state.health.last_pass(),
            failing_since: state.health.failing().map(|(since, _)| since),
        }
    }

    /// Counts `messages` as waiting until the reservation is dropped.
    pub fn reserve(&self, messages: usize, urgent: bool) -> Reservation {
        self.0.state.lock().reserved[usize::from(urgent)] += messages;
        Reservation {
            dispatcher: self.clone(),
            messages,
            urgent,
        }
    }

    /// Opens a lane that wakes the calling thread.
    pub fn lane(
        &self,
        protocol: Arc<Protocol>,
        permit: &Permit,
        stop: &Stop,
        urgent: bool,
    ) -> LaneHandle {
        let mut state = self.0.state.lock();
        state.lanes_opened += 1;
        let id = state.lanes_opened;
        let location = state.lanes.partition_point(|lane| lane.urgent || !urgent);
        state.lanes.insert(
            location,
            SendQueue::new(
                id,
                protocol,
                permit.clone(),
                stop.clone(),
                urgent,
                self.settings(),
            ),
        );
        LaneHandle {
            dispatcher: self.clone(),
            id,
        }
    }

    /// Wakes or starts one worker if there is work for it. That worker does the same for the next.
    pub(super) fn wake_sender(&self, state: &mut MutexGuard<'_, State>, now: Instant) {
        let can_grow = state.workers < self.settings().concurrency;
        if state.idle_workers == 0 && !can_grow || matches!(state.turn(now), NextSend::Later) {
            return;
        }
        if state.idle_workers > 0 {
            self.0.work.notify_one();
        } else if state.workers == state.requests {
            sender::spawn(self, state);
        }
    }
}

pub(crate) struct Reservation {
    dispatcher: Dispatcher,
    messages: usize,
    urgent: bool,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.dispatcher.0.state.lock().reserved[usize::from(self.urgent)] -= self.messages;
    }
}

/// How long a lane has gone without progress while requests failed.
pub(crate) struct Stall {
    pub lasted: Duration,
    /// How long the gateway as a whole has been failing.
    pub outage: Duration,
    /// How much longer no request may start.
    pub closed_for: Duration,
    pub ever_passed: bool,
    pub cause: String,
}

/// A step's end of its lane.
pub(crate) struct LaneHandle {
    dispatcher: Dispatcher,
    id: u64,
}

impl LaneHandle {
    pub fn submit(&self, parcels: Vec<PendingMessage>) {
        self.with(|state, lane, _| state.lanes[lane].add(parcels));
    }

    pub fn round(&self) -> Round {
        self.with(|state, lane, now| {
            state.probe_for_repeats(lane, now);
            let allowance = state.allowance(
                lane,
                self.dispatcher.window(&state.health),
                self.dispatcher.batch(),
                now,
            );
            state.lanes[lane].round(&state.health, allowance, now)
        })
    }

    /// Says that the events of the last round are committed.
    pub fn committed(&self) {
        self.with(|state, lane, _| state.lanes[lane].committed());
    }

    pub fn waiting(&self) -> Vec<MessageRef> {
        self.with(|state, lane, _| state.lanes[lane].waiting().collect())
    }

    pub fn withdraw(&self, unwanted: impl Fn(MessageRef) -> bool) -> Vec<MessageRef> {
        self.with(|state, lane, _| state.lanes[lane].withdraw(|parcel| unwanted(parcel.location)))
    }

    pub fn close(&self) {
        self.with(|state, lane, now| state.lanes[lane].close(now));
    }

    pub fn stall(&self) -> Option<Stall> {
        self.with(|state, lane, now| {
            let (lane, health) = (&state.lanes[lane], &state.health);
            // A lane that waits its turn behind others makes progress when they do.
            let in_line = lane.in_line() > 0 || lane.doubt_since(now).is_some();
            let progress = lane
                .last_pass
                .max(health.last_pass().filter(|_| in_line))
                .unwrap_or(lane.opened);
            let failure = lane.last_failure.max(
                health
                    .failing()
                    .filter(|_| in_line || health.opens_at() > now)
                    .map(|(_, last)| last),
            );
            (failure? >= progress && lane.waiting().next().is_some()).then(|| Stall {
                lasted: now.saturating_duration_since(progress.max(lane.opened)),
                outage: health.failing().map_or(Duration::ZERO, |(since, _)| {
                    now.saturating_duration_since(since)
                }),
                closed_for: health.opens_at().saturating_duration_since(now),
                ever_passed: health.last_pass().is_some(),
                cause: health.last_failure.clone(),
            })
        })
    }

    fn with<T>(&self, work: impl FnOnce(&mut State, usize, Instant) -> T) -> T {
        let mut state = self.dispatcher.0.state.lock();
        let lane = state
            .lanes
            .iter()
            .position(|lane| lane.id == self.id)
            .expect("open until dropped");
        let now = Instant::now();
        let result = work(&mut state, lane, now);
        self.dispatcher.wake_sender(&mut state, now);
        result
    }
}

impl Drop for LaneHandle {
    fn drop(&mut self) {
        self.with(|state, lane, _| state.lanes.remove(lane));
    }
}
