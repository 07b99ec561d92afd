//! One gateway as the jobs see it. Every job and cycle that sends through it shares its limits.

use std::sync::Arc;
use std::time::{Duration, Instant};

use prometheus::Histogram;

use super::health::GatewayStatus;
use super::sender::SenderPool;
use super::state::{GatewayLoad, GatewayState};
use crate::clock::Now;
use crate::config::GatewaySettings;
use crate::message::Priority;

#[derive(Clone)]
pub(crate) struct Dispatcher(Arc<SenderPool>);

impl Dispatcher {
    pub(super) fn new(settings: &GatewaySettings, latency: Histogram) -> Self {
        Self(SenderPool::new(settings, latency))
    }

    pub(super) fn with_state<T>(&self, work: impl FnOnce(&mut GatewayState, Now) -> T) -> T {
        self.0.with_state(work)
    }

    pub fn settings(&self) -> &GatewaySettings {
        &self.0.settings
    }

    pub fn status(&self) -> GatewayStatus {
        self.with_state(|state, now| state.health.status(&self.settings().name, now.instant))
    }

    pub fn load(&self, priority: Priority) -> GatewayLoad {
        self.with_state(|state, _| state.load(priority))
    }

    /// Returns how long `rate` keeps the next request waiting.
    pub fn rate_delay(&self) -> Duration {
        self.with_state(|state, now| state.rate_allows_at - now.instant)
    }

    /// Has the first requests be probes, because an earlier process left a message in doubt at
    /// `since`. It changes nothing once a request of this process has got through.
    pub fn assume_doubt(&self, since: Instant) {
        self.with_state(|state, now| {
            if state.health.last_success_at().is_none() {
                state.health.assume_doubt(since, now.instant);
            }
        });
    }

    /// Counts `messages` in the gateway's load until the reservation is dropped.
    pub fn reserve(&self, messages: usize, priority: Priority) -> Reservation {
        self.with_state(|state, _| *state.reserved(priority) += messages);
        Reservation {
            dispatcher: self.clone(),
            messages,
            priority,
        }
    }
}

/// Stands for messages that have been read and not yet submitted, so that no job reads too many.
pub(crate) struct Reservation {
    dispatcher: Dispatcher,
    messages: usize,
    priority: Priority,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.dispatcher
            .with_state(|state, _| *state.reserved(self.priority) -= self.messages);
    }
}
