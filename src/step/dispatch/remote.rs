//! `dispatch` under `queue = "broker"`: it issues a ticket for each chunk, and waits for the
//! workers.
//!
//! A worker runs the local `dispatch` on its chunk, under a lease of that chunk's own. So this step
//! may die at any time, and the next master simply waits for the same tickets.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use chrono::Utc;

use super::report;
use crate::broker;
use crate::broker::Broker;
use crate::config::WindowState;
use crate::error::{Error, Result};
use crate::queue::Chunk;
use crate::relay::{Cycle, RelayContext};
use crate::repository::{Counters, StepExecution, Ticket, TicketState, ticket};
use crate::step::CycleStep;

const MOST_ISSUED: usize = 64;
/// The tickets are looked at this often, and more often just after they are issued.
const LOOK_INTERVAL: Duration = Duration::from_millis(25);
const FIRST_LOOK_INTERVAL: Duration = Duration::from_millis(5);

pub(crate) struct RemoteDispatchStep<'a>(pub &'a dyn Broker);

impl CycleStep for RemoteDispatchStep<'_> {
    fn name(&self) -> &'static str {
        "dispatch"
    }

    fn run(&self, cycle: &mut Cycle<'_>, execution: &mut StepExecution) -> Result<()> {
        let mut dispatch = RemoteDispatch {
            broker: self.0,
            unissued: cycle.chunk_numbers()?.into(),
            cycle,
            issued: Vec::new(),
            counters: Counters::default(),
            failure: None,
        };
        let result = dispatch.run();
        report::write(dispatch.cycle, dispatch.counters, None, execution);
        result
    }
}

struct IssuedChunk {
    ticket: Ticket,
    number: usize,
    /// The indices of the messages that had no outcome when the ticket was issued.
    pending: Vec<usize>,
}

struct RemoteDispatch<'c, 'a> {
    cycle: &'c mut Cycle<'a>,
    broker: &'c dyn Broker,
    unissued: VecDeque<usize>,
    issued: Vec<IssuedChunk>,
    counters: Counters,
    /// Once this is set, no ticket is issued, and those that no worker has are taken back.
    failure: Option<Error>,
}

impl RemoteDispatch<'_, '_> {
    fn run(&mut self) -> Result<()> {
        let RelayContext { relay, lease, .. } = *self.cycle.context;
        let mut moved_at = Instant::now();
        while !self.issued.is_empty() || self.has_more_to_issue() {
            lease.check()?;
            let most = self.most_issued();
            while self.has_more_to_issue() && self.issued.len() < most {
                self.issue_next()?;
            }
            let states = ticket::states(lease.repository(), self.cycle.instance_id)?;
            let state_of = |chunk: &IssuedChunk| {
                let state = states.get(&chunk.ticket);
                state.cloned().unwrap_or(TicketState::Waiting)
            };
            let is_unclaimed = |chunk: &&IssuedChunk| state_of(chunk) == TicketState::Waiting;
            let unclaimed = self.issued.iter().filter(is_unclaimed).count();
            if unclaimed < self.issued.len() {
                moved_at = Instant::now();
            }
            let waits_to_start = unclaimed > 0 || most == 0;
            if self.unissued.is_empty() && !waits_to_start {
                self.cycle.reservations.clear();
            }
            let longest_wait = self.cycle.stall_timeout + lease.repository().lease_duration();
            if !self.cycle.may_send() {
                self.failure.get_or_insert(Error::Stopped);
            } else if !relay.outage_policy.waits_forever && moved_at.elapsed() > longest_wait {
                let reason = "no worker takes its messages. Start `pitcher worker`";
                self.failure
                    .get_or_insert(Error::Unavailable(reason.to_owned()));
            }
            for chunk in std::mem::take(&mut self.issued) {
                match state_of(&chunk) {
                    TicketState::Ended(cause) => self.collect(chunk, &cause)?,
                    TicketState::Waiting if self.failure.is_some() => self.collect(chunk, "")?,
                    _ => self.issued.push(chunk),
                }
            }
            let is_new = waits_to_start && moved_at.elapsed() < Duration::from_millis(200);
            std::thread::sleep(if is_new {
                FIRST_LOOK_INTERVAL
            } else {
                LOOK_INTERVAL
            });
        }
        if report::count_unsent(&self.counters) > 0 || !self.unissued.is_empty() {
            let unexplained = || Error::Unavailable("a worker left messages unsent".to_owned());
            return Err(self.failure.take().unwrap_or_else(unexplained));
        }
        if let Some(order) = &self.cycle.context.order {
            order.mark_joined(self.cycle.instance_id);
        }
        Ok(())
    }

    fn has_more_to_issue(&self) -> bool {
        !self.unissued.is_empty() && self.failure.is_none()
    }

    /// Workers share no lines, so an order needs one chunk at a time, across all cycles.
    fn most_issued(&self) -> usize {
        match &self.cycle.context.order {
            None => MOST_ISSUED,
            Some(order) if order.is_next(self.cycle.instance_id, self.cycle.priority()) => 1,
            Some(_) => 0,
        }
    }

    fn issue_next(&mut self) -> Result<()> {
        let Some(number) = self.unissued.pop_front() else {
            return Ok(());
        };
        // The chunk is not put back, because the worker's events will make this copy stale.
        let Some(chunk) = self.cycle.take_chunk(number)? else {
            return Ok(());
        };
        let pending = chunk.pending();
        self.counters.read += pending.len();
        let ticket = Ticket::Chunk {
            instance_id: chunk.instance_id,
            number,
        };
        let context = self.cycle.context;
        // The worker goes by the brake as it is stored.
        context.brake.store(context.lease)?;
        ticket::issue(context.lease, ticket)?;
        broker::publish_tickets(self.broker, [ticket]);
        self.issued.push(IssuedChunk {
            ticket,
            number,
            pending,
        });
        Ok(())
    }

    /// Takes a ticket back, unless a worker has it, and counts what became of its messages.
    /// `cause` is why its worker left some of them, if it did.
    fn collect(&mut self, issued: IssuedChunk, cause: &str) -> Result<()> {
        let lease = self.cycle.context.lease;
        if !ticket::withdraw(lease.repository(), issued.ticket, lease.job())? {
            self.issued.push(issued);
            return Ok(());
        }
        let Some(chunk) = self.cycle.take_chunk(issued.number)? else {
            return Ok(());
        };
        if !cause.is_empty() && self.failure.is_none() {
            let by_worker = || Error::Unavailable(cause.to_owned());
            self.failure = Some(self.window_in_the_way(&chunk).unwrap_or_else(by_worker));
        }
        for index in issued.pending {
            self.cycle.count(&mut self.counters, &chunk, index);
        }
        self.cycle.put_back(chunk)
    }

    /// Returns the reason for waiting if all that is left of `chunk` waits for the sending window.
    fn window_in_the_way(&self, chunk: &Chunk) -> Option<Error> {
        let WindowState::ClosedUntil(opens) = self.cycle.context.relay.settings.window_now() else {
            return None;
        };
        let is_windowed = |index: usize| chunk.messages[index].row.windowed;
        let closed_for = (opens - Utc::now()).to_std().unwrap_or_default();
        let pending = chunk.pending();
        let all_wait = !pending.is_empty() && pending.into_iter().all(is_windowed);
        all_wait.then_some(Error::OutsideWindow(closed_for))
    }
}
