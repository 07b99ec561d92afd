//! `dispatch`: sends what has no outcome yet, and commits the outcomes in groups.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::ops::ControlFlow;
use std::thread;
use std::time::{Duration, Instant};

use chrono::Utc;

use super::CycleStep;
use super::deferred::Deferred;
use crate::config::{OnUnknown, WindowState};
use crate::error::{Error, Result};
use crate::gateway::{MessageRef, PendingMessage};
use crate::message::{Message, Outcome, Status};
use crate::queue::{Chunk, Event, Progress, Tries};
use crate::relay::{Cycle, OrderGate, Relay, SendSession};
use crate::repository::{Counters, Origin, StepExecution, chunk};

/// A message that has waited this long is checked against the source before it is sent.
const STALE_AFTER: Duration = Duration::from_secs(3);
const MOST_OPEN_CHUNKS: usize = 8;

pub(crate) struct Dispatch;

impl CycleStep<Cycle<'_>> for Dispatch {
    fn name(&self) -> &str {
        "dispatch"
    }

    fn run(&self, cycle: &mut Cycle<'_>, execution: &mut StepExecution) -> Result<()> {
        let mut run = Run {
            unopened: cycle.chunk_numbers()?.into(),
            lanes: SendSession::new(cycle.relay, cycle.lease.permit()),
            turns: OrderGate::new(cycle.order, cycle.instance_id),
            deferred: Deferred::new(cycle.relay),
            taken_back: Vec::new(),
            cycle,
            open: BTreeMap::new(),
            counters: Counters::default(),
            checked: Instant::now(),
            last_response: None,
            put_off: None,
        };
        let result = run.send_all();
        let Run {
            cycle,
            counters,
            last_response,
            ..
        } = run;
        let privacy = &cycle.relay.settings.privacy;
        let last_response = last_response
            .map(|(message, response)| privacy.about(message.payload()).clean(&response));
        report(cycle, counters, last_response, execution);
        result
    }
}

pub(super) fn report(
    cycle: &mut Cycle<'_>,
    counters: Counters,
    last_response: Option<String>,
    execution: &mut StepExecution,
) {
    cycle.counts.unsent = counters.read - counters.write - counters.skip - counters.filter;
    execution.counters = counters;
    let context = &mut execution.run.context;
    context.clear();
    context.insert(
        "gateway".to_owned(),
        cycle.relay.settings.gateway.as_str().into(),
    );
    for (status, count) in &cycle.counts.outcomes {
        context.insert(status.name().to_lowercase(), (*count).into());
    }
    if cycle.counts.returned > 0 {
        context.insert("returned".to_owned(), cycle.counts.returned.into());
    }
    if cycle.counts.unsent > 0 {
        context.insert("unsent".to_owned(), cycle.counts.unsent.into());
        context.extend(last_response.map(|response| ("last_response".to_owned(), response.into())));
    }
}

struct Run<'r, 'a> {
    cycle: &'r mut Cycle<'a>,
    lanes: SendSession<'a>,
    unopened: VecDeque<usize>,
    /// The chunks under way, each with how many of its messages have no outcome.
    open: BTreeMap<usize, (Chunk, usize)>,
    counters: Counters,
    checked: Instant,
    /// The last answer that left a message waiting.
    last_response: Option<(Message, Box<str>)>,
    turns: OrderGate<'a>,
    /// Why some messages are left for a later execution, although no gateway failed.
    put_off: Option<Error>,
    deferred: Deferred,
    /// Messages that have left their lanes. They are dealt with after the lanes' next round, which may still
    /// have an event about them, such as a try that left doubt.
    taken_back: Vec<(MessageRef, TakenBack)>,
}

#[derive(Clone, Copy)]
enum TakenBack {
    /// Its row was deleted or edited.
    Withdrawn,
    /// The brake holds for this outlet.
    Braked(usize),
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
            let is_quiet = round.events.is_empty()
                && round.late.is_empty()
                && self.taken_back.is_empty()
                && !self.lanes.has_outgoing();
            round
                .events
                .into_iter()
                .for_each(|(outlet, location, event)| self.receive(outlet, location, event));
            round
                .late
                .into_iter()
                .for_each(|location| self.send(location));
            for (location, why) in std::mem::take(&mut self.taken_back) {
                match why {
                    TakenBack::Withdrawn => self.cancel(location),
                    TakenBack::Braked(outlet) => self.defer(outlet, location),
                }
            }
            self.commit()?;
            waiting = round.waiting;
            if !is_quiet {
                continue;
            }
            if round.is_empty && ending.is_none() && !self.deferred.is_empty() {
                ending = self.deal_with_deferred().err();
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
        let Counters {
            read,
            write,
            skip,
            filter,
            ..
        } = self.counters;
        let all_ended = read == write + skip + filter && self.unopened.is_empty();
        std::mem::take(&mut self.open)
            .into_values()
            .try_for_each(|(chunk, _)| self.cycle.put_back(chunk))?;
        ending
            .or(self.lanes.failure())
            .or(self.put_off.take())
            .filter(|_| !all_ended)
            .map_or(Ok(()), Err)
    }

    /// With the lanes empty, whether nothing more will enter them.
    fn is_over(&mut self, ending: bool) -> bool {
        let relay = self.cycle.relay;
        let outage_policy =
            self.cycle.stall_timeout + relay.outlets.all[0].dispatcher.settings().timeout;
        if !self.turns.is_empty()
            && (self.turns.still_for() > outage_policy
                || self.put_off.is_some()
                || self.lanes.failure().is_some())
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
        self.lanes.give_up_on_stalled(self.cycle.stall_timeout)?;
        if self.checked.elapsed() > STALE_AFTER {
            self.cancel_withdrawn()?;
        }
        self.follow_brake();
        let is_hungry = || {
            waiting
                < relay.outlets.all[0]
                    .dispatcher
                    .demand(false)
                    .portion
                    .min(5000)
        };
        if !self.unopened.is_empty() && self.open.len() < MOST_OPEN_CHUNKS && is_hungry() {
            self.open_next()?;
        }
        if let Some(order) = self.cycle.order.filter(|_| self.unopened.is_empty()) {
            order.listed(self.cycle.instance_id);
        }
        self.turns
            .take_due()
            .into_iter()
            .for_each(|location| self.send_unless_braked(location));
        // The lanes start nothing without a permit, so a one-shot command must not wait for ever.
        if relay.outage_policy.waits_forever {
            Ok(())
        } else {
            lease.await_permit(&relay.outage_policy)
        }
    }

    fn open_next(&mut self) -> Result<()> {
        let number = self.unopened[0];
        let chunk = self.cycle.take(number)?;
        self.unopened.pop_front();
        let Some(chunk) = chunk else { return Ok(()) };
        let is_stale = self.cycle.is_restart
            || Utc::now().timestamp_millis() - chunk.read_ms > STALE_AFTER.as_millis() as i64;
        let mut pending: Vec<MessageRef> = chunk
            .pending()
            .into_iter()
            .map(|index| (number, index))
            .collect();
        self.counters.read += pending.len();
        let messages = chunk.messages.clone();
        self.open.insert(number, (chunk, pending.len()));

        let withdrawn = if is_stale {
            self.withdrawn(&pending)?
        } else {
            HashSet::new()
        };
        pending.retain(|location| {
            !self.at(*location).1.intended || self.take_over_intent(*location).is_continue()
        });
        let own_gateway = self.cycle.relay.outlets.all[0].name();
        if self.open[&number].0.own_gateway.as_deref() != Some(own_gateway) {
            self.note((number, 0), Event::OwnGateway(own_gateway.into()));
        }
        for location in pending {
            if withdrawn.contains(&location) {
                self.cancel(location);
            } else if !self.turns.join(&messages[location.1], location) {
                self.send_unless_braked(location);
            }
        }
        Ok(())
    }

    /// Records the doubt about a message whose request an earlier process may have started. Breaks if that ends it.
    fn take_over_intent(&mut self, location: MessageRef) -> ControlFlow<()> {
        const REASON: &str = "its request may have been under way when the process ended";
        let (outlets, progress) = (&self.cycle.relay.outlets, self.at(location).1);
        let tries = progress.tries_after_crash();
        // The job may have been given another gateway since, and the message stays with the one that may have it.
        if progress.gateway.is_none()
            && let Some(name) = self.open[&location.0].0.own_gateway.clone()
        {
            self.note(location, Event::Routed(name));
        }
        let outlet = self
            .at(location)
            .1
            .gateway
            .as_deref()
            .and_then(|name| outlets.find(name))
            .unwrap_or(0);
        if outlets.all[outlet].dispatcher.settings().on_unknown == OnUnknown::Hold {
            let tries = Tries {
                attempts: tries.attempts + 1,
                ..tries
            };
            self.finish(
                location,
                tries.outcome(Status::Unknown, REASON, Utc::now().timestamp_micros()),
            );
            return ControlFlow::Break(());
        }
        self.note(
            location,
            Event::Waiting {
                tries,
                reason: REASON.into(),
            },
        );
        ControlFlow::Continue(())
    }

    fn send_unless_braked(&mut self, location: MessageRef) {
        match self.braked_outlet(location) {
            Some(outlet) => self.defer(outlet, location),
            None => self.send(location),
        }
    }

    /// The outlet that a message goes to first, if the brake holds for that.
    fn braked_outlet(&self, location: MessageRef) -> Option<usize> {
        let Relay { brake, outlets, .. } = self.cycle.relay;
        brake
            .has_streak()
            .then(|| outlets.entrance(self.at(location).0))
            .filter(|outlet| brake.holds(*outlet))
    }

    fn defer(&mut self, outlet: usize, location: MessageRef) {
        if self.at(location).1.intended {
            self.note(location, Event::NotStarted);
        }
        self.deferred.add(outlet, location);
    }

    /// Takes messages out of the lanes when the brake begins to hold, and puts them back when it is released.
    fn follow_brake(&mut self) {
        let relay = self.cycle.relay;
        for outlet in self.deferred.newly_held(relay.brake.holding()) {
            let caught =
                |location: &MessageRef| relay.outlets.entrance(self.at(*location).0) == outlet;
            let caught: HashSet<MessageRef> =
                self.lanes.waiting().into_iter().filter(caught).collect();
            let taken = self.lanes.withdraw(|location| caught.contains(&location));
            self.taken_back.extend(
                taken
                    .into_iter()
                    .map(|location| (location, TakenBack::Braked(outlet))),
            );
        }
        self.deferred
            .take_released()
            .into_iter()
            .for_each(|location| self.send_unless_braked(location));
    }

    /// With the lanes empty, tries a few of the messages that wait for the brake, or else gives up on them
    /// for this execution. An error is the reason to open no further chunk.
    fn deal_with_deferred(&mut self) -> Result<()> {
        let relay = self.cycle.relay;
        let can_open_more = !self.unopened.is_empty() && self.open.len() < MOST_OPEN_CHUNKS;
        let Some(reason) = relay.brake.reason().filter(|_| !can_open_more) else {
            return Ok(());
        };
        let trial = self.deferred.take_trial();
        if !trial.is_empty() {
            trial.into_iter().for_each(|location| self.send(location));
            return Ok(());
        }
        let deferred = self.deferred.take_all().into_iter().collect();
        if self.can_return_rows() {
            self.return_rows(&deferred);
        }
        let error = self.put_off.insert(Error::Unavailable(reason));
        if relay.can_pass_over() || self.cycle.order.is_some() {
            Ok(())
        } else {
            Err(error.clone())
        }
    }

    /// Only a poll reads a row again. Under `ordered`, a later row could be read before it.
    fn can_return_rows(&self) -> bool {
        matches!(self.cycle.origin, Origin::Poll | Origin::Urgent) && self.cycle.order.is_none()
    }

    /// Gives back to the source each row whose messages are all among `deferred`, and surely were not accepted.
    fn return_rows(&mut self, deferred: &HashSet<MessageRef>) {
        let mut returned = Vec::new();
        for (&number, (chunk, _)) in &self.open {
            let is_unsent = |index: usize| {
                deferred.contains(&(number, index))
                    && !chunk.progress[index].tries.may_have_arrived()
            };
            let rows = chunk.rows().filter(|row| row.clone().all(is_unsent));
            returned.extend(rows.flatten().map(|index| (number, index)));
        }
        returned
            .into_iter()
            .for_each(|location| self.note(location, Event::Returned));
    }

    /// Hands a message to its gateway, unless it cannot be sent, or it is too late for that or too early.
    fn send(&mut self, location: MessageRef) {
        let (relay, (message, progress)) = (self.cycle.relay, self.at(location));
        let (tries, urgent, expires_at) =
            (progress.tries, message.row.urgent, message.row.expires_at);
        if let Some(defect) = message.row.defect.clone() {
            return self.end(location, Status::Rejected, &defect);
        }
        if expires_at.is_some_and(|expiry| expiry <= Utc::now().timestamp_micros()) {
            return self.end(location, Status::Expired, "it expired before it was sent");
        }
        let closes_at = match message.row.windowed.then(|| relay.settings.window_now()) {
            Some(WindowState::ClosedUntil(opens)) => {
                self.put_off = Some(Error::OutsideWindow(
                    (opens - Utc::now()).to_std().unwrap_or_default(),
                ));
                return self.note(
                    location,
                    Event::Waiting {
                        tries,
                        reason: "outside the sending window".into(),
                    },
                );
            }
            Some(WindowState::OpenUntil(closes)) => Some(closes.timestamp_micros()),
            _ => None,
        };
        let known = progress
            .gateway
            .as_deref()
            .and_then(|name| relay.outlets.find(name));
        // Only the gateway that may have a message can drop its repeat. A replay has an operator's consent.
        let must_stay = tries.may_have_arrived() && message.replay_of().is_none();
        let outlet = match known {
            Some(outlet) => outlet,
            None if must_stay && progress.gateway.is_some() => {
                return self.end(
                    location,
                    Status::Unknown,
                    "it may have reached a gateway that the job no longer has",
                );
            }
            None if must_stay => 0,
            None => match relay.outlets.route(message) {
                Ok(outlet) => outlet,
                Err(cause) => return self.end(location, Status::Rejected, &cause),
            },
        };
        if tries.in_doubt
            >= relay.outlets.all[outlet]
                .dispatcher
                .settings()
                .on_unknown
                .most_in_doubt()
        {
            return self.end(
                location,
                Status::Unknown,
                "`on_unknown` allows it no further try",
            );
        }
        if known.is_none() && outlet != 0 {
            self.note(
                location,
                Event::Routed(relay.outlets.all[outlet].name().into()),
            );
        }
        let deadline = expires_at.into_iter().chain(closes_at).min();
        self.lanes.add(
            (outlet, urgent),
            PendingMessage::new(
                self.open[&location.0].0.messages.clone(),
                location,
                tries,
                deadline,
            ),
        );
    }

    fn receive(&mut self, outlet: usize, location: MessageRef, event: Event) {
        let outlets = &self.cycle.relay.outlets;
        match (event, outlets.after(outlet)) {
            (
                Event::Ended(Outcome {
                    status: Status::Rejected,
                    ..
                }),
                Some(next),
            ) => {
                self.note(location, Event::Routed(outlets.all[next].name().into()));
                self.send(location);
            }
            (Event::Ended(outcome), _) => self.finish(location, outcome),
            (event, _) => {
                // A message in doubt stays with its gateway, even if the job is given another.
                let leaves_doubt =
                    matches!(&event, Event::Waiting { tries, .. } if tries.in_doubt > 0);
                if leaves_doubt && self.at(location).1.gateway.is_none() {
                    self.note(location, Event::Routed(outlets.all[outlet].name().into()));
                }
                self.note(location, event);
            }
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
        let mut cancelled = self
            .lanes
            .withdraw(|location| withdrawn.contains(&location));
        cancelled.extend(
            self.turns
                .withdraw(|location| withdrawn.contains(&location)),
        );
        self.taken_back.extend(
            cancelled
                .into_iter()
                .map(|location| (location, TakenBack::Withdrawn)),
        );
        self.checked = Instant::now();
        Ok(())
    }

    /// Those of `places` whose rows were deleted or edited since they were read.
    fn withdrawn(&self, places: &[MessageRef]) -> Result<HashSet<MessageRef>> {
        if places.is_empty() || self.cycle.origin == Origin::Replay {
            return Ok(HashSet::new());
        }
        let messages: Vec<&Message> = places.iter().map(|location| self.at(*location).0).collect();
        let there = self.cycle.relay.source.still_there(&messages)?;
        Ok(places
            .iter()
            .zip(there)
            .filter(|(_, there)| !there)
            .map(|(location, _)| *location)
            .collect())
    }

    fn at(&self, (number, index): MessageRef) -> (&Message, &Progress) {
        let chunk = &self.open[&number].0;
        (&chunk.messages[index], &chunk.progress[index])
    }

    fn cancel(&mut self, location: MessageRef) {
        self.end(location, Status::Cancelled, Outcome::WITHDRAWN);
        // Whatever has that key now is not this message's to delete.
        self.note(location, Event::Removed);
    }

    fn end(&mut self, location: MessageRef, status: Status, reason: &str) {
        self.finish(
            location,
            self.at(location)
                .1
                .tries
                .outcome(status, reason, Utc::now().timestamp_micros()),
        );
    }

    /// Ends a message. While the brake holds, one that surely was not accepted waits instead, so that its row
    /// stays. Under `ordered` it would block those behind it, and a replay has no row.
    fn finish(&mut self, location: MessageRef, outcome: Outcome) {
        let may_wait = matches!(
            outcome.status,
            Status::Rejected | Status::Failed | Status::Expired
        ) && self.cycle.order.is_none()
            && self.cycle.origin != Origin::Replay;
        let Some(outlet) = may_wait.then(|| self.braked_outlet(location)).flatten() else {
            return self.note(location, Event::Ended(outcome));
        };
        let (message, progress) = self.at(location);
        self.cycle.tell_brake(message, &outcome);
        self.note(
            location,
            Event::Waiting {
                tries: progress.tries,
                reason: outcome.response,
            },
        );
        self.deferred.add(outlet, location);
    }

    fn note(&mut self, (number, index): MessageRef, event: Event) {
        let (chunk, pending) = self
            .open
            .get_mut(&number)
            .expect("open while a message is pending");
        match &event {
            Event::Ended(outcome) => {
                *pending -= 1;
                self.cycle
                    .count(&mut self.counters, &chunk.messages[index], outcome);
                self.turns.ended(&chunk.messages[index], (number, index));
            }
            Event::Returned => {
                *pending -= 1;
                self.cycle.count_returned(&mut self.counters);
            }
            Event::Waiting { reason, tries } => {
                self.last_response = Some((chunk.messages[index].clone(), reason.clone()));
                // An event that changes nothing need not grow the journal.
                let progress = &chunk.progress[index];
                if *tries == progress.tries
                    && !progress.intended
                    && progress.last_response.is_some()
                {
                    return;
                }
            }
            _ => {}
        }
        chunk.record(index, event);
    }

    fn commit(&mut self) -> Result<()> {
        let committed = chunk::write_journal(
            self.cycle.lease,
            self.open.values_mut().map(|(chunk, _)| chunk),
        )?;
        self.counters.commit += usize::from(committed);
        self.lanes.committed();
        if self.unopened.is_empty() {
            self.cycle.reservation = None;
        }
        self.turns.committed();
        let done: Vec<_> = self
            .open
            .extract_if(.., |_, (_, pending)| *pending == 0)
            .collect();
        done.into_iter()
            .try_for_each(|(_, (chunk, _))| self.cycle.put_back(chunk))
    }
}
