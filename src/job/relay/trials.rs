//! What a master does while the brake holds: it reads a few rows now and then, to find one that is accepted.

use std::time::{Duration, Instant};

use super::backpressure::CYCLE;
use super::master::{Master, USUAL};
use crate::backoff::Backoff;
use crate::error::Result;
use crate::job::launch::Launch;
use crate::relay::{ReadLimit, ReadRequest};
use crate::repository::Origin;

const BETWEEN_TRIALS: Backoff = Backoff {
    first: Duration::from_millis(500),
    most: Duration::from_millis(2500),
};
/// For trials that cost their message, as one that is left in doubt does.
const BETWEEN_COSTLY_TRIALS: Backoff = Backoff {
    first: Duration::from_secs(1),
    most: Duration::from_secs(30),
};
const STORE_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Trials {
    /// Since the brake began to hold.
    started: u32,
    next: Option<Instant>,
    held: bool,
    stored: Option<Instant>,
}

impl Master<'_, '_> {
    /// Stores the brake now and then, and has the job go on at once when it is released.
    pub(crate) fn follow_brake(&mut self) -> Result<()> {
        let brake = &self.relay.brake;
        if self
            .trials
            .stored
            .is_none_or(|at| at.elapsed() >= STORE_INTERVAL)
        {
            brake.store(self.lease)?;
            self.trials.stored = Some(Instant::now());
        }
        let holds = !brake.holding().is_empty();
        if std::mem::replace(&mut self.trials.held, holds) && !holds {
            self.trials = Trials::default();
            self.restarts.hurry();
            // The rows that went back to the table lie behind the reader.
            self.second_pass = self.tries_rows;
        }
        Ok(())
    }

    /// Whether the brake keeps the job from reading any row in the usual way.
    pub(crate) fn is_braked(&self) -> bool {
        self.tries_rows && !self.relay.can_pass_over() && !self.relay.brake.holding().is_empty()
    }

    /// Starts a cycle for the urgent rows and one for the others, if a trial is due. Says whether it did.
    pub(crate) fn start_trial(&mut self) -> Result<bool> {
        let (relay, holding) = (self.relay, self.relay.brake.holding());
        if !self.tries_rows || holding.is_empty() || !self.is_trial_due() {
            return Ok(false);
        }
        let rows = relay.brake.trial_size(self.order.is_some());
        let gap = if rows == 1 {
            BETWEEN_COSTLY_TRIALS
        } else {
            BETWEEN_TRIALS
        };
        self.trials.started += 1;
        self.trials.next = Some(Instant::now() + gap.after(self.trials.started));
        self.lease.node().note_poll();

        let others: Vec<usize> = (0..relay.outlets.all.len())
            .filter(|outlet| !holding.contains(outlet))
            .collect();
        let not_for = if relay.can_pass_over() {
            others.as_slice()
        } else {
            &[]
        };
        let mut has_started = false;
        for (origin, urgent) in [(Origin::Urgent, true), (Origin::Poll, false)] {
            if relay.is_halted(urgent) || urgent && !relay.source.has_urgent() {
                continue;
            }
            let want = ReadRequest {
                room: ReadLimit { rows, ..CYCLE },
                urgent: Some(urgent),
                through: None,
                not_for,
                from_end: false,
            };
            let messages = self.reader.sample(relay, self.lease, want)?;
            if !messages.is_empty() {
                self.intakes[USUAL].pacing.started(Some(&messages));
                self.start(Launch::cycle(self.lease, origin)?, Some(messages))?;
                has_started = true;
            }
        }
        Ok(has_started)
    }

    /// A one-shot command makes one trial, and a daemon one after another.
    fn is_trial_due(&mut self) -> bool {
        let is_time = self
            .trials
            .next
            .is_none_or(|next| self.relay.outage_policy.waits_forever && next <= Instant::now());
        // The cycles that the brake has caught are about to give their rows back.
        let is_busy =
            !self.relay.can_pass_over() && self.running.values().any(|running| !running.is_restart);
        // In order, the rows that are queued come first, and their restart is the trial.
        let is_queued = self.order.is_some()
            && (!self.running.is_empty() || self.restarts.next_due().is_some());
        is_time
            && !is_busy
            && !is_queued
            && self.intakes[USUAL]
                .pacing
                .admit(self.running.is_empty())
                .is_some()
    }
}
