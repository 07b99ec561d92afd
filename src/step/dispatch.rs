//! `dispatch`: sends what has no outcome yet, and commits the outcomes in groups.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use chrono::Utc;

use super::{Cycle, Step};
use crate::error::{Error, Result};
use crate::gateway::{LaneHandle, Parcel, Place};
use crate::message::{Event, Message, Outcome, Status};
use crate::repository::{Chunk, Counters, StepExecution};

/// A message that has waited this long is checked against the source before it is sent.
const STALE_AFTER: Duration = Duration::from_secs(3);
/// How long a one-shot command tries a gateway that it has never reached.
const FIRST_CONTACT: Duration = Duration::from_secs(2);

pub(super) struct Dispatch;

impl Step<Cycle<'_>> for Dispatch {
    fn name(&self) -> &str {
        "dispatch"
    }

    fn run(&self, cycle: &mut Cycle<'_>, execution: &mut StepExecution) -> Result<()> {
        let relay = cycle.relay;
        let lane = relay.dispatcher.lane(relay.gateway.clone(), cycle.lease.permit(), &relay.patience.stop);
        let mut run = Run {
            unopened: cycle.chunk_numbers()?.into(),
            cycle,
            lane,
            open: BTreeMap::new(),
            counters: Counters::default(),
            checked: Instant::now(),
            last_response: None,
        };
        let result = run.send_all();
        let Run { cycle, counters, last_response, .. } = run;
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
        result
    }
}

struct Run<'r, 'a> {
    cycle: &'r mut Cycle<'a>,
    lane: LaneHandle,
    unopened: VecDeque<usize>,
    /// The chunks in the lane, each with how many of its messages have no outcome.
    open: BTreeMap<usize, (Chunk, usize)>,
    counters: Counters,
    checked: Instant,
    last_response: Option<Box<str>>,
}

impl Run<'_, '_> {
    fn send_all(&mut self) -> Result<()> {
        let (mut ending, mut waiting) = (None, 0);
        loop {
            if ending.is_none() {
                ending = self.advance(waiting).err();
                if ending.is_some() {
                    self.lane.close();
                }
            }
            let round = self.lane.round();
            let had_events = !round.events.is_empty();
            round.events.into_iter().for_each(|(place, event)| self.note(place, event));
            self.commit()?;
            waiting = round.waiting;
            if had_events {
                self.lane.committed();
            } else if !round.is_empty {
                thread::park_timeout(round.rest);
            } else if ending.is_some() || self.unopened.is_empty() {
                break;
            }
        }
        let all_ended = self.open.is_empty() && self.unopened.is_empty();
        std::mem::take(&mut self.open).into_values().try_for_each(|(chunk, _)| self.cycle.put_back(chunk))?;
        ending.filter(|_| !all_ended).map_or(Ok(()), Err)
    }

    /// Keeps the lane fed and fresh. An error is the reason to start no further request.
    fn advance(&mut self, waiting: usize) -> Result<()> {
        let (relay, lease) = (self.cycle.relay, self.cycle.lease);
        if relay.patience.stop.is_requested() {
            return Err(Error::Stopped);
        }
        lease.check()?;
        if waiting > 0 {
            self.give_up_if_stalled()?;
        }
        if self.checked.elapsed() > STALE_AFTER {
            let withdrawn = self.withdrawn(&self.lane.waiting())?;
            self.lane
                .withdraw(|place| withdrawn.contains(&place))
                .into_iter()
                .for_each(|place| self.cancel(place));
            self.checked = Instant::now();
        }
        let is_hungry = || waiting < relay.dispatcher.demand().portion.min(5000) && self.open.len() < 8;
        if !self.unopened.is_empty() && is_hungry() {
            self.open_next()?;
        }
        if self.unopened.is_empty() {
            self.cycle.reservation = None;
        }
        // The lane starts nothing without a permit, so a one-shot command must not wait for ever.
        if relay.patience.endless { Ok(()) } else { lease.await_permit(&relay.patience) }
    }

    fn give_up_if_stalled(&self) -> Result<()> {
        let Some(stall) = self.lane.stall() else { return Ok(()) };
        let (relay, endurance) = (self.cycle.relay, self.cycle.endurance);
        let unreachable = !stall.ever_passed && stall.cause.starts_with("cannot connect");
        let give_up = match relay.patience.endless {
            true => stall.lasted >= endurance,
            false if unreachable => stall.outage >= FIRST_CONTACT,
            false => stall.lasted.max(stall.outage) + stall.closed_for >= endurance,
        };
        let settings = relay.dispatcher.settings();
        match give_up {
            true => Err(Error::Unavailable(format!(
                "gateway {} at {:?}: {}",
                settings.name, settings.url, stall.cause
            ))),
            false => Ok(()),
        }
    }

    fn open_next(&mut self) -> Result<()> {
        let number = self.unopened[0];
        let chunk = self.cycle.take(number)?;
        self.unopened.pop_front();
        let Some(chunk) = chunk else { return Ok(()) };
        let (messages, age) = (chunk.messages.clone(), Utc::now().timestamp_millis() - chunk.read_ms);
        let pending = chunk.progress.iter().enumerate().filter(|(_, progress)| progress.outcome.is_none());
        let pending: Vec<_> =
            pending.map(|(index, progress)| ((number, index), progress.tries, progress.intended)).collect();
        self.counters.read += pending.len();
        self.open.insert(number, (chunk, pending.len()));

        let mut withdrawn = HashSet::new();
        if self.cycle.is_restart || age > STALE_AFTER.as_millis() as i64 {
            withdrawn = self.withdrawn(&pending.iter().map(|(place, ..)| *place).collect::<Vec<_>>())?;
        }
        let mut parcels = Vec::with_capacity(pending.len());
        for (place, tries, intended) in pending {
            if intended {
                let doubt = "its request may have been under way when the process ended";
                self.note(place, Event::Ended(Outcome::now(Status::Unknown, tries.attempts + 1, doubt)));
            } else if withdrawn.contains(&place) {
                self.cancel(place);
            } else if let Some(defect) = &messages[place.1].row.defect {
                self.note(place, Event::Ended(Outcome::now(Status::Rejected, 0, defect.clone())));
            } else {
                parcels.push(Parcel::new(messages.clone(), place, tries));
            }
        }
        self.lane.submit(parcels);
        Ok(())
    }

    /// Those of `places` whose rows were deleted or edited since they were read.
    fn withdrawn(&self, places: &[Place]) -> Result<HashSet<Place>> {
        if places.is_empty() {
            return Ok(HashSet::new());
        }
        let messages: Vec<&Message> =
            places.iter().map(|(number, index)| &self.open[number].0.messages[*index]).collect();
        let there = self.cycle.relay.source.still_there(&messages)?;
        Ok(places.iter().zip(there).filter(|(_, there)| !there).map(|(place, _)| *place).collect())
    }

    fn cancel(&mut self, place: Place) {
        let attempts = self.open[&place.0].0.progress[place.1].tries.attempts;
        let reason = "its row was deleted or edited while it waited";
        self.note(place, Event::Ended(Outcome::now(Status::Cancelled, attempts, reason)));
        // Whatever has that key now is not this message's to delete.
        self.note(place, Event::Removed);
    }

    fn note(&mut self, (number, index): Place, event: Event) {
        let (chunk, pending) = self.open.get_mut(&number).expect("open while a message is pending");
        match &event {
            Event::Ended(outcome) => {
                *pending -= 1;
                *self.cycle.tally.outcomes.entry(outcome.status).or_default() += 1;
                self.cycle.relay.ended.fetch_add(1, Ordering::Relaxed);
                *match outcome.status {
                    Status::Sent => &mut self.counters.write,
                    Status::Cancelled | Status::Expired => &mut self.counters.filter,
                    _ => &mut self.counters.skip,
                } += 1;
            }
            Event::Waiting { reason, .. } => self.last_response = Some(reason.clone()),
            _ => {}
        }
        chunk.note(index, event);
    }

    fn commit(&mut self) -> Result<()> {
        let committed = self.cycle.lease.journal(self.open.values_mut().map(|(chunk, _)| chunk))?;
        self.counters.commit += usize::from(committed);
        let done: Vec<_> = self.open.extract_if(.., |_, (_, pending)| *pending == 0).collect();
        done.into_iter().try_for_each(|(_, (chunk, _))| self.cycle.put_back(chunk))
    }
}
