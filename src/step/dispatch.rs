//! `dispatch`: sends what has no outcome yet, and commits the outcomes in groups.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::thread;
use std::time::{Duration, Instant};

use chrono::Utc;

use super::lanes::Lanes;
use super::order::Turns;
use super::{Cycle, Stage};
use crate::error::{Error, Result};
use crate::gateway::{Parcel, Place};
use crate::message::{Event, Message, Outcome, Status};
use crate::repository::{Chunk, Counters, Origin, Progress, StepExecution};

/// A message that has waited this long is checked against the source before it is sent.
const STALE_AFTER: Duration = Duration::from_secs(3);
const MOST_OPEN_CHUNKS: usize = 8;

pub(crate) struct Dispatch;

impl Stage<Cycle<'_>> for Dispatch {
    fn name(&self) -> &str {
        "dispatch"
    }

    fn run(&self, cycle: &mut Cycle<'_>, execution: &mut StepExecution) -> Result<()> {
        let mut run = Run {
            unopened: cycle.chunk_numbers()?.into(),
            lanes: Lanes::new(cycle.relay, cycle.lease.permit()),
            turns: Turns::new(cycle.order, cycle.instance_id),
            cycle,
            open: BTreeMap::new(),
            counters: Counters::default(),
            checked: Instant::now(),
            last_response: None,
            put_off: None,
        };
        let result = run.send_all();
        let Run { cycle, counters, last_response, .. } = run;
        report(cycle, counters, last_response, execution);
        result
    }
}

pub(super) fn report(
    cycle: &mut Cycle<'_>,
    counters: Counters,
    last_response: Option<Box<str>>,
    execution: &mut StepExecution,
) {
    cycle.tally.unsent = counters.read - counters.write - counters.skip - counters.filter;
    execution.counters = counters;
    let context = &mut execution.run.context;
    context.clear();
    context.insert("gateway".to_owned(), cycle.relay.settings.gateway.as_str().into());
    for (status, count) in &cycle.tally.outcomes {
        context.insert(status.name().to_lowercase(), (*count).into());
    }
    if cycle.tally.unsent > 0 {
        context.insert("unsent".to_owned(), cycle.tally.unsent.into());
        context.extend(last_response.map(|response| ("last_response".to_owned(), (*response).into())));
    }
}

struct Run<'r, 'a> {
    cycle: &'r mut Cycle<'a>,
    lanes: Lanes<'a>,
    unopened: VecDeque<usize>,
    /// The chunks under way, each with how many of its messages have no outcome.
    open: BTreeMap<usize, (Chunk, usize)>,
    counters: Counters,
    checked: Instant,
    last_response: Option<Box<str>>,
    turns: Turns<'a>,
    /// Why some messages are left for a later execution, although no gateway failed.
    put_off: Option<Error>,
}

impl Run<'_, '_> {
    fn send_all(&mut self) -> Result<()> {
        let (mut ending, mut waiting) = (None, 0);
        loop {
            if ending.is_none() {
                ending = self.advance(waiting).err();
                if ending.is_some() {
                    self.lanes.close();
                    self.turns.withdraw(|_| true);
                }
            }
            let round = self.lanes.round();
            let is_quiet = round.events.is_empty() && round.late.is_empty() && !self.lanes.has_outgoing();
            round.events.into_iter().for_each(|(outlet, place, event)| self.receive(outlet, place, event));
            round.late.into_iter().for_each(|place| self.send(place));
            self.commit()?;
            waiting = round.waiting;
            if !is_quiet {
                continue;
            }
            if round.is_empty && self.is_over(ending.is_some()) {
                break;
            }
            if !round.is_empty || !self.turns.is_empty() {
                thread::park_timeout(if self.turns.is_empty() {
                    round.rest
                } else {
                    round.rest.min(Duration::from_millis(10))
                });
            }
        }
        let Counters { read, write, skip, filter, .. } = self.counters;
        let all_ended = read == write + skip + filter && self.unopened.is_empty();
        std::mem::take(&mut self.open).into_values().try_for_each(|(chunk, _)| self.cycle.put_back(chunk))?;
        ending.or(self.lanes.failure()).or(self.put_off.take()).filter(|_| !all_ended).map_or(Ok(()), Err)
    }

    /// With the lanes empty, whether nothing more will enter them.
    fn is_over(&mut self, ending: bool) -> bool {
        let relay = self.cycle.relay;
        let patience = self.cycle.endurance + relay.outlets.all[0].dispatcher.settings().timeout;
        if !self.turns.is_empty()
            && (self.turns.still_for() > patience || self.put_off.is_some() || self.lanes.failure().is_some())
        {
            self.put_off.get_or_insert(Error::Unavailable(
                "an earlier message of the same order is not sent yet".to_owned(),
            ));
            return true;
        }
        if ending || self.turns.is_empty() && self.unopened.is_empty() {
            return true;
        }
        // What is still open waits for a later execution, and makes room for the chunks after it.
        if self.turns.is_empty() {
            self.open.values_mut().for_each(|(_, pending)| *pending = 0);
        }
        false
    }

    /// Keeps the lanes fed and fresh. An error is the reason to start no further request.
    fn advance(&mut self, waiting: usize) -> Result<()> {
        let (relay, lease) = (self.cycle.relay, self.cycle.lease);
        if self.cycle.is_halted() {
            return Err(Error::Stopped);
        }
        lease.check()?;
        self.lanes.give_up_on_stalled(self.cycle.endurance)?;
        if self.checked.elapsed() > STALE_AFTER {
            self.cancel_withdrawn()?;
        }
        let is_hungry = || waiting < relay.outlets.all[0].dispatcher.demand(false).portion.min(5000);
        if !self.unopened.is_empty() && self.open.len() < MOST_OPEN_CHUNKS && is_hungry() {
            self.open_next()?;
        }
        if let Some(order) = self.cycle.order.filter(|_| self.unopened.is_empty()) {
            order.listed(self.cycle.instance_id);
        }
        self.turns.take_due().into_iter().for_each(|place| self.send(place));
        // The lanes start nothing without a permit, so a one-shot command must not wait for ever.
        if relay.patience.endless { Ok(()) } else { lease.await_permit(&relay.patience) }
    }

    fn open_next(&mut self) -> Result<()> {
        let number = self.unopened[0];
        let chunk = self.cycle.take(number)?;
        self.unopened.pop_front();
        let Some(chunk) = chunk else { return Ok(()) };
        let is_stale = self.cycle.is_restart
            || Utc::now().timestamp_millis() - chunk.read_ms > STALE_AFTER.as_millis() as i64;
        let pending: Vec<Place> = chunk.pending().into_iter().map(|index| (number, index)).collect();
        self.counters.read += pending.len();
        let messages = chunk.messages.clone();
        self.open.insert(number, (chunk, pending.len()));

        let withdrawn = if is_stale { self.withdrawn(&pending)? } else { HashSet::new() };
        for place in pending {
            let (message, progress) = self.at(place);
            if let Some(doubt) = progress.doubt() {
                self.note(place, Event::Ended(doubt));
            } else if withdrawn.contains(&place) {
                self.cancel(place);
            } else if let Some(defect) = message.row.defect.clone() {
                self.end(place, Status::Rejected, &defect);
            } else if !self.turns.join(&messages[place.1], place) {
                self.send(place);
            }
        }
        Ok(())
    }

    /// Hands a message to its gateway, unless it is too late for that or too early.
    fn send(&mut self, place: Place) {
        let (relay, (message, progress)) = (self.cycle.relay, self.at(place));
        let (tries, urgent, expires_at) = (progress.tries, message.row.urgent, message.row.expires_at);
        if expires_at.is_some_and(|expiry| expiry <= Utc::now().timestamp_micros()) {
            return self.end(place, Status::Expired, "it expired before it was sent");
        }
        let closes_at = match message.row.windowed.then(|| relay.settings.window_now()).flatten() {
            Some(Err(opens)) => {
                self.put_off = Some(Error::OutsideWindow((opens - Utc::now()).to_std().unwrap_or_default()));
                return self
                    .note(place, Event::Waiting { tries, reason: "outside the sending window".into() });
            }
            open => open.and_then(Result::ok).map(|closes| closes.timestamp_micros()),
        };
        let known = progress.gateway.as_deref().and_then(|name| relay.outlets.find(name));
        let outlet = match known.map_or_else(|| relay.outlets.route(message), Ok) {
            Ok(outlet) => outlet,
            Err(cause) => return self.end(place, Status::Rejected, &cause),
        };
        if known.is_none() && outlet != 0 {
            self.note(place, Event::Routed(relay.outlets.all[outlet].name().into()));
        }
        let deadline = expires_at.into_iter().chain(closes_at).min();
        self.lanes.add(
            (outlet, urgent),
            Parcel::new(self.open[&place.0].0.messages.clone(), place, tries, deadline),
        );
    }

    fn receive(&mut self, outlet: usize, place: Place, event: Event) {
        let outlets = &self.cycle.relay.outlets;
        match (&event, outlets.after(outlet)) {
            (Event::Ended(Outcome { status: Status::Rejected, .. }), Some(next)) => {
                self.note(place, Event::Routed(outlets.all[next].name().into()));
                self.send(place);
            }
            _ => self.note(place, event),
        }
    }

    fn cancel_withdrawn(&mut self) -> Result<()> {
        let mut places = self.lanes.waiting();
        places.extend(self.turns.waiting());
        let withdrawn = match self.withdrawn(&places) {
            // Messages that are queued need no source, and a one-time password will not wait for it.
            Err(Error::Unavailable(_)) => {
                self.checked = Instant::now() + STALE_AFTER * 10;
                return Ok(());
            }
            withdrawn => withdrawn?,
        };
        let mut cancelled = self.lanes.withdraw(|place| withdrawn.contains(&place));
        cancelled.extend(self.turns.withdraw(|place| withdrawn.contains(&place)));
        cancelled.into_iter().for_each(|place| self.cancel(place));
        self.checked = Instant::now();
        Ok(())
    }

    /// Those of `places` whose rows were deleted or edited since they were read.
    fn withdrawn(&self, places: &[Place]) -> Result<HashSet<Place>> {
        if places.is_empty() || self.cycle.origin == Origin::Replay {
            return Ok(HashSet::new());
        }
        let messages: Vec<&Message> = places.iter().map(|place| self.at(*place).0).collect();
        let there = self.cycle.relay.source.still_there(&messages)?;
        Ok(places.iter().zip(there).filter(|(_, there)| !there).map(|(place, _)| *place).collect())
    }

    fn at(&self, (number, index): Place) -> (&Message, &Progress) {
        let chunk = &self.open[&number].0;
        (&chunk.messages[index], &chunk.progress[index])
    }

    fn cancel(&mut self, place: Place) {
        self.end(place, Status::Cancelled, Outcome::WITHDRAWN);
        // Whatever has that key now is not this message's to delete.
        self.note(place, Event::Removed);
    }

    fn end(&mut self, place: Place, status: Status, reason: &str) {
        self.note(place, Event::Ended(Outcome::now(status, self.at(place).1.tries.attempts, reason)));
    }

    fn note(&mut self, (number, index): Place, event: Event) {
        let (chunk, pending) = self.open.get_mut(&number).expect("open while a message is pending");
        match &event {
            Event::Ended(outcome) => {
                *pending -= 1;
                self.cycle.count(&mut self.counters, outcome.status);
                self.turns.ended(&chunk.messages[index], (number, index));
            }
            Event::Waiting { reason, tries } => {
                self.last_response = Some(reason.clone());
                // A long outage must not grow the journal.
                let progress = &chunk.progress[index];
                if *tries == progress.tries && !progress.intended && progress.last_response.is_some() {
                    return;
                }
            }
            _ => {}
        }
        chunk.note(index, event);
    }

    fn commit(&mut self) -> Result<()> {
        let committed = self.cycle.lease.journal(self.open.values_mut().map(|(chunk, _)| chunk))?;
        self.counters.commit += usize::from(committed);
        self.lanes.committed();
        if self.unopened.is_empty() {
            self.cycle.reservation = None;
        }
        self.turns.committed();
        let done: Vec<_> = self.open.extract_if(.., |_, (_, pending)| *pending == 0).collect();
        done.into_iter().try_for_each(|(_, (chunk, _))| self.cycle.put_back(chunk))
    }
}
