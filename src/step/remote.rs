//! `dispatch` under `queue = "broker"`: a ticket for each chunk, and waiting for the workers.
//!
//! A worker runs the ordinary `dispatch` on its chunk, under a lease of that chunk's own. So this
//! step may die at any time, and the next master simply waits for the same tickets.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::CycleStep;
use super::dispatch::report;
use crate::broker;
use crate::config::WindowState;
use crate::error::{Error, Result};
use crate::queue::Progress;
use crate::relay::Cycle;
use crate::repository::{Counters, Origin, StepExecution, Ticket, TicketState, ticket};

const MOST_OUTSTANDING: usize = 64;

pub(super) struct RemoteDispatch;

impl CycleStep<Cycle<'_>> for RemoteDispatch {
    fn name(&self) -> &str {
        "dispatch"
    }

    fn run(&self, cycle: &mut Cycle<'_>, execution: &mut StepExecution) -> Result<()> {
        let unpublished = cycle.chunk_numbers()?.into();
        let mut run = Run {
            cycle,
            unpublished,
            outstanding: Vec::new(),
            counters: Counters::default(),
            failure: None,
        };
        let result = run.see_through();
        report(run.cycle, run.counters, None, execution);
        result
    }
}

struct Outstanding {
    ticket: Ticket,
    number: usize,
    /// The indices of the messages that had no outcome.
    pending: Vec<usize>,
}

struct Run<'r, 'a> {
    cycle: &'r mut Cycle<'a>,
    unpublished: VecDeque<usize>,
    outstanding: Vec<Outstanding>,
    counters: Counters,
    failure: Option<Error>,
}

impl Run<'_, '_> {
    fn see_through(&mut self) -> Result<()> {
        let (relay, lease, id) = (self.cycle.relay, self.cycle.lease, self.cycle.instance_id);
        let mut moved = Instant::now();
        while !self.outstanding.is_empty() || !self.unpublished.is_empty() && self.failure.is_none()
        {
            lease.check()?;
            // Order needs one chunk at a time, across all cycles.
            let most = self.cycle.order.map_or(MOST_OUTSTANDING, |order| {
                order
                    .is_next(id, self.cycle.origin == Origin::Urgent)
                    .into()
            });
            while self.failure.is_none()
                && self.outstanding.len() < most
                && !self.unpublished.is_empty()
            {
                self.publish_next()?;
            }
            let states = ticket::states(lease.repository(), id)?;
            let state = |one: &Outstanding| {
                states
                    .get(&one.ticket)
                    .cloned()
                    .unwrap_or(TicketState::Waiting)
            };
            if self
                .outstanding
                .iter()
                .any(|one| state(one) != TicketState::Waiting)
                || most == 0 && relay.outage_policy.waits_forever
            {
                moved = Instant::now();
            }
            let unclaimed = most == 0
                || self
                    .outstanding
                    .iter()
                    .any(|one| state(one) == TicketState::Waiting);
            if self.unpublished.is_empty() && !unclaimed {
                self.cycle.reservation = None;
            }
            let no_worker = !relay.outage_policy.waits_forever
                && moved.elapsed() > self.cycle.stall_timeout + lease.repository().lease();
            if self.cycle.is_halted() {
                self.failure.get_or_insert(Error::Stopped);
            } else if no_worker {
                self.failure.get_or_insert(Error::Unavailable(
                    "no worker takes its messages. Start `pitcher worker`".to_owned(),
                ));
            }
            for one in std::mem::take(&mut self.outstanding) {
                match state(&one) {
                    TicketState::Ended(cause) => self.collect(one, cause)?,
                    TicketState::Waiting if self.failure.is_some() => {
                        self.collect(one, String::new())?
                    }
                    _ => self.outstanding.push(one),
                }
            }
            std::thread::sleep(Duration::from_millis(
                if unclaimed && moved.elapsed().as_millis() < 200 {
                    5
                } else {
                    25
                },
            ));
        }
        let Counters {
            read,
            write,
            skip,
            filter,
            ..
        } = self.counters;
        if read == write + skip + filter && self.unpublished.is_empty() {
            self.cycle.order.inspect(|order| order.listed(id));
            return Ok(());
        }
        Err(self.failure.take().unwrap_or(Error::Unavailable(
            "a worker left messages unsent".to_owned(),
        )))
    }

    fn publish_next(&mut self) -> Result<()> {
        let Some(number) = self.unpublished.pop_front() else {
            return Ok(());
        };
        // Taken for good: the worker's journal will make this copy stale.
        let Some(chunk) = self.cycle.take(number)? else {
            return Ok(());
        };
        let pending = chunk.pending();
        self.counters.read += pending.len();
        let ticket = Ticket::Chunk {
            instance_id: chunk.instance_id,
            number,
        };
        // The worker goes by the brake as it is stored.
        self.cycle.relay.brake.store(self.cycle.lease)?;
        ticket::issue(self.cycle.lease, ticket)?;
        self.cycle
            .relay
            .broker
            .iter()
            .for_each(|broker| broker::offer(&**broker, [ticket]));
        self.outstanding.push(Outstanding {
            ticket,
            number,
            pending,
        });
        Ok(())
    }

    /// Takes a ticket back, unless a worker has it, and counts what became of its messages.
    fn collect(&mut self, one: Outstanding, cause: String) -> Result<()> {
        if !ticket::withdraw(
            self.cycle.lease.repository(),
            one.ticket,
            self.cycle.lease.job(),
        )? {
            self.outstanding.push(one);
            return Ok(());
        }
        if !cause.is_empty() {
            let closed = match self.cycle.relay.settings.window_now() {
                WindowState::ClosedUntil(opens) => Some(opens),
                _ => None,
            };
            let closed =
                closed.filter(|_| cause == Error::OutsideWindow(Duration::ZERO).to_string());
            let put_off = closed.map(|opens| {
                Error::OutsideWindow((opens - chrono::Utc::now()).to_std().unwrap_or_default())
            });
            self.failure
                .get_or_insert(put_off.unwrap_or(Error::Unavailable(cause)));
        }
        let Some(chunk) = self.cycle.take(one.number)? else {
            return Ok(());
        };
        for &index in &one.pending {
            match &chunk.progress[index] {
                Progress {
                    outcome: Some(outcome),
                    ..
                } => self
                    .cycle
                    .count(&mut self.counters, &chunk.messages[index], outcome),
                progress if progress.is_returned() => self.cycle.count_returned(&mut self.counters),
                _ => {}
            }
        }
        self.cycle.put_back(chunk)
    }
}
