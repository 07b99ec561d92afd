//! Decides whether the gateways have use for another cycle.
//!
//! The next cycle is read while a gateway still has about half a second of work. While nothing gets
//! through a gateway, a cycle starts only to give its probes an untried message. That happens ever
//! more rarely, so that an outage does not fill the history.

use std::time::{Duration, Instant};

use crate::backoff::Backoff;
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
    pub limit: ReadLimit,
    /// These routes must get nothing from it.
    pub skipped_routes: Vec<usize>,
}

/// There is one of these for each kind of cycle, so that a backlog of one does not block another.
pub(super) struct Backpressure<'a> {
    relay: &'a Relay,
    priority: Priority,
    by_route: Vec<CyclesSinceSuccess>,
}

impl<'a> Backpressure<'a> {
    pub fn new(relay: &'a Relay, priority: Priority) -> Self {
        let routes = relay.router.routes.iter();
        Self {
            relay,
            priority,
            by_route: routes.map(|_| CyclesSinceSuccess::default()).collect(),
        }
    }

    /// Returns `None` if no cycle should start now. With none running, one always may.
    ///
    /// A gateway that is merely busy slows the whole job. One that is away is skipped, if `route`
    /// tells its messages apart and no order is at stake.
    pub fn capacity(&mut self, is_none_running: bool) -> Option<Capacity> {
        let settings = &self.relay.settings;
        let loads = self.relay.router.loads(self.priority);
        let mut full = Vec::new();
        for (route, (cycles, load)) in self.by_route.iter_mut().zip(&loads).enumerate() {
            if !cycles.allows_another(load) && !is_none_running {
                full.push(route);
            }
        }
        let can_skip = self.relay.can_skip_routes() && full.len() < loads.len();
        let blocks = |route: &usize| {
            // Without `route`, the other gateways are fallbacks, which get no new message.
            let gets_new_messages = *route == Router::OWN || settings.route.is_some();
            !loads[*route].is_failing || (gets_new_messages && !can_skip)
        };
        if full.iter().any(blocks) {
            return None;
        }
        let mut portion = loads[Router::OWN].portion;
        if settings.route.is_some() {
            let working = loads.iter().filter(|load| load.is_working());
            portion = working.map(|load| load.portion).min().unwrap_or(portion);
        }
        let rows = portion
            .min(ReadLimit::CYCLE.rows)
            .min(settings.max_queue_size.div_ceil(4));
        Some(Capacity {
            limit: ReadLimit::CYCLE.with_rows(rows),
            skipped_routes: if can_skip { full } else { Vec::new() },
        })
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
