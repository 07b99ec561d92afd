//! Whether the gateways have use for another cycle.
//!
//! The next cycle is read while a gateway still has about half a second of work. While nothing gets
//! through it, a cycle starts only to give its probes an untried message, and ever more rarely, so
//! that an outage does not fill the history.

use std::time::{Duration, Instant};

use crate::backoff::Backoff;
use crate::gateway::GatewayLoad;
use crate::message::Message;
use crate::relay::{ReadLimit, Relay};

pub(crate) const CYCLE: ReadLimit = ReadLimit {
    rows: 5000,
    bytes: 4 << 20,
};
const IN_OUTAGE: Backoff = Backoff {
    first: Duration::from_millis(200),
    most: Duration::from_secs(30),
};

/// What one gateway has been given since a message last got through it.
#[derive(Default)]
struct Caution {
    started: u32,
    next: Option<Instant>,
    last_pass: Option<Instant>,
}

impl Caution {
    fn allows(&mut self, demand: &GatewayLoad) -> bool {
        if demand.last_pass != self.last_pass {
            *self = Self {
                last_pass: demand.last_pass,
                ..Self::default()
            };
        }
        match demand.last_pass.is_some() && demand.failing_since.is_none() {
            true => demand.untried < demand.portion.min(CYCLE.rows),
            false => {
                self.started == 0
                    || demand.untried == 0 && self.next.is_none_or(|next| next <= Instant::now())
            }
        }
    }
}

/// Leave to start a cycle.
pub(crate) struct Admission {
    pub room: ReadLimit,
    /// The outlets that must get nothing from it.
    pub not_for: Vec<usize>,
}

/// Paces one kind of cycle: the usual, the urgent, or restarts.
pub(crate) struct Backpressure<'a> {
    relay: &'a Relay,
    urgent: bool,
    cautions: Vec<Caution>,
}

impl<'a> Backpressure<'a> {
    pub fn new(relay: &'a Relay, urgent: bool) -> Self {
        Self {
            relay,
            urgent,
            cautions: relay
                .outlets
                .all
                .iter()
                .map(|_| Caution::default())
                .collect(),
        }
    }

    fn demands(&self) -> Vec<GatewayLoad> {
        self.relay
            .outlets
            .all
            .iter()
            .map(|outlet| outlet.dispatcher.demand(self.urgent))
            .collect()
    }

    /// A gateway that is merely busy slows the whole job. One that is away is passed over, where a
    /// `route` tells its messages apart and no order is at stake.
    pub fn admit(&mut self, anyway: bool) -> Option<Admission> {
        let (demands, settings) = (self.demands(), &self.relay.settings);
        let refusing = |(outlet, (caution, demand)): (usize, (&mut Caution, &GatewayLoad))| {
            (!caution.allows(demand) && !anyway).then_some(outlet)
        };
        let not_for: Vec<usize> = self
            .cautions
            .iter_mut()
            .zip(&demands)
            .enumerate()
            .filter_map(refusing)
            .collect();
        let can_pass_over = self.relay.can_pass_over() && not_for.len() < demands.len();
        let blocks = |outlet: &usize| {
            demands[*outlet].failing_since.is_none()
                || !can_pass_over && (*outlet == 0 || settings.route.is_some())
        };
        if not_for.iter().any(blocks) {
            return None;
        }
        let proven = demands.iter().filter(|demand| {
            settings.route.is_some() && demand.last_pass.is_some() && demand.failing_since.is_none()
        });
        let portion = proven
            .map(|demand| demand.portion)
            .min()
            .unwrap_or(demands[0].portion);
        let rows = portion
            .min(CYCLE.rows)
            .min(settings.max_queue_size.div_ceil(4));
        Some(Admission {
            room: ReadLimit { rows, ..CYCLE },
            not_for: if can_pass_over { not_for } else { Vec::new() },
        })
    }

    /// Notes a new cycle, with its messages if they are known.
    pub fn started(&mut self, messages: Option<&[Message]>) {
        for (outlet, (demand, caution)) in self.demands().iter().zip(&mut self.cautions).enumerate()
        {
            let gets_some = |messages: &[Message]| {
                messages
                    .iter()
                    .any(|message| self.relay.outlets.route(message) == Ok(outlet))
            };
            if demand.failing_since.is_none() {
                caution.started = 1;
            } else if messages.is_none_or(gets_some) {
                caution.started += 1;
                caution.next = Some(Instant::now() + IN_OUTAGE.after(caution.started));
            }
        }
    }

    pub fn any_failing(&self) -> bool {
        self.demands()
            .iter()
            .any(|demand| demand.failing_since.is_some())
    }

    /// Whether new messages have nowhere to go.
    pub fn all_failing(&self) -> bool {
        let entrances = if self.relay.settings.route.is_some() {
            usize::MAX
        } else {
            1
        };
        self.demands()
            .iter()
            .take(entrances)
            .all(|demand| demand.failing_since.is_some())
    }
}
