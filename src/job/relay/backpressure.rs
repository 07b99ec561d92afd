//! Decides whether the gateways have use for another cycle.
//!
//! The next cycle is read while a gateway still has about half a second of work. While nothing gets
//! through a gateway, a cycle starts only to give its probes an untried message. That happens ever
//! more rarely, so that an outage does not fill the history.

use std::time::{Duration, Instant};

use super::worker_pace::WorkerPace;
use crate::backoff::Backoff;
use crate::config::Queue;
use crate::gateway::GatewayLoad;
use crate::message::{Message, Priority};
use crate::relay::{ReadLimit, Relay, Router};

const BETWEEN_CYCLES_IN_OUTAGE: Backoff = Backoff {
    first: Duration::from_millis(200),
    most: Duration::from_secs(30),
};

/// The cycles that one gateway has been given since a request last got through it.
#[derive(Default)]
struct CyclesSinceSuccess {
    count: u32,
    next_at: Option<Instant>,
    last_success_at: Option<Instant>,
}

impl CyclesSinceSuccess {
    fn allows_another(&mut self, load: &GatewayLoad) -> bool {
        if load.last_success_at != self.last_success_at {
            *self = Self {
                last_success_at: load.last_success_at,
                ..Self::default()
            };
        }
        if load.is_working() {
            return load.untried < load.portion.min(ReadLimit::CYCLE.rows);
        }
        let is_due = self.next_at.is_none_or(|at| at <= Instant::now());
        self.count == 0 || (load.untried == 0 && is_due)
    }
}

/// What a cycle that starts now may read.
pub(super) struct Capacity {
    pub most_rows: usize,
    /// The gateways of these routes are failing, so the cycle must read no rows for them.
    pub skipped_routes: Vec<usize>,
    /// The gateways of these routes are slow, and already have enough messages waiting.
    pub busy_routes: Vec<usize>,
    /// How many messages each route sends in half a second, or `None` if its pace is not known.
    portions: Vec<Option<usize>>,
    /// The same number for the job's own gateway, which is used if no route's pace is known.
    own_portion: usize,
}

impl Capacity {
    pub fn has_all_routes(&self) -> bool {
        self.skipped_routes.is_empty() && self.busy_routes.is_empty()
    }

    /// Returns how many rows to read for `routes`. The slowest route sets the number, because every
    /// row that is read might be for it.
    pub fn rows_for(&self, routes: &[usize]) -> usize {
        let known = routes.iter().filter_map(|route| self.portions[*route]);
        known.min().unwrap_or(self.own_portion).min(self.most_rows)
    }
}

/// There is one of these for each kind of cycle, so that a backlog of one does not block another.
pub(super) struct Backpressure<'a> {
    relay: &'a Relay,
    priority: Priority,
    by_route: Vec<CyclesSinceSuccess>,
    worker_pace: WorkerPace,
}

impl<'a> Backpressure<'a> {
    pub fn new(relay: &'a Relay, priority: Priority) -> Self {
        let routes = relay.router.routes.iter();
        Self {
            relay,
            priority,
            by_route: routes.map(|_| CyclesSinceSuccess::default()).collect(),
            worker_pace: WorkerPace::default(),
        }
    }

    /// Returns `None` if no cycle should start now. With none running, one always may.
    ///
    /// A gateway that is away or slow is left out, if `route` tells its messages apart and no order
    /// is at stake. A fast one that is busy is waited for, since that is quicker than reading past
    /// its rows.
    pub fn capacity(&mut self, is_none_running: bool) -> Option<Capacity> {
        let settings = &self.relay.settings;
        let mut loads = self.relay.router.loads(self.priority);
        for load in &mut loads {
            load.portion = load.portion.max(self.worker_pace.portion());
        }
        let mut full = Vec::new();
        for (route, (cycles, load)) in self.by_route.iter_mut().zip(&loads).enumerate() {
            if !cycles.allows_another(load) && !is_none_running {
                full.push(route);
            }
        }
        let can_skip = self.relay.can_skip_routes() && full.len() < loads.len();
        let (skipped_routes, busy_routes): (Vec<_>, Vec<_>) =
            full.into_iter().partition(|route| loads[*route].is_failing);
        // Without `route`, the other gateways are fallbacks, which get no new message.
        let gets_new_messages = |route: &usize| *route == Router::OWN || settings.route.is_some();
        // The master of workers cannot see how fast their gateways are.
        let can_lag = |route: &usize| {
            can_skip
                && settings.queue == Queue::Local
                && loads[*route].portion < ReadLimit::CYCLE.rows
        };
        if (!can_skip && skipped_routes.iter().any(gets_new_messages))
            || !busy_routes.iter().all(can_lag)
        {
            return None;
        }
        let portion = |load: &GatewayLoad| {
            (settings.route.is_some() && load.is_working()).then_some(load.portion)
        };
        Some(Capacity {
            most_rows: ReadLimit::CYCLE
                .rows
                .min(settings.max_queue_size.div_ceil(4)),
            skipped_routes: if can_skip { skipped_routes } else { Vec::new() },
            busy_routes,
            portions: loads.iter().map(portion).collect(),
            own_portion: loads[Router::OWN].portion,
        })
    }

    /// Notes a cycle that completed, which under a broker is the only sign of the gateways' pace.
    pub fn note_completed(&mut self, sent: usize, took: Duration) {
        if self.relay.settings.queue == Queue::Broker {
            self.worker_pace.note(sent, took);
        }
    }

    /// Notes a new cycle, with its messages if they are known.
    pub fn note_started(&mut self, messages: Option<&[Message]>) {
        let router = &self.relay.router;
        let loads = router.loads(self.priority);
        for (route, (cycles, load)) in self.by_route.iter_mut().zip(loads).enumerate() {
            let goes_there = |message: &Message| router.pick(message) == Ok(route);
            if !load.is_failing {
                cycles.count = 1;
            } else if messages.is_none_or(|messages| messages.iter().any(goes_there)) {
                cycles.count += 1;
                cycles.next_at =
                    Some(Instant::now() + BETWEEN_CYCLES_IN_OUTAGE.after(cycles.count));
            }
        }
    }
}
