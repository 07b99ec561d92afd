//! The lanes of one `dispatch` step: one for each gateway and urgency that its messages need.

use std::collections::BTreeMap;
use std::time::Duration;

use super::parts::Relay;
use crate::error::{Error, Result};
use crate::gateway::{LaneHandle, MessageRef, PendingMessage, Stall};
use crate::queue::Event;
use crate::stop::Permit;

/// How long a one-shot command tries a gateway that it has never reached.
const FIRST_CONTACT: Duration = Duration::from_secs(2);

/// An outlet, and whether the lane is for urgent messages.
pub(crate) type LaneKey = (usize, bool);

/// What all the lanes have for the step.
pub(crate) struct Round {
    /// Each with its outlet.
    pub events: Vec<(usize, MessageRef, Event)>,
    pub late: Vec<MessageRef>,
    pub rest: Duration,
    pub waiting: usize,
    pub is_empty: bool,
}

pub(crate) struct SendSession<'a> {
    relay: &'a Relay,
    permit: &'a Permit,
    open: BTreeMap<LaneKey, LaneHandle>,
    /// Parcels that are handed over at the next commit.
    outgoing: BTreeMap<LaneKey, Vec<PendingMessage>>,
    /// Why each gateway that was given up on for this execution was.
    given_up: BTreeMap<usize, Error>,
    closed: bool,
}

impl<'a> SendSession<'a> {
    pub fn new(relay: &'a Relay, permit: &'a Permit) -> Self {
        Self {
            relay,
            permit,
            open: BTreeMap::new(),
            outgoing: BTreeMap::new(),
            given_up: BTreeMap::new(),
            closed: false,
        }
    }

    pub fn add(&mut self, key: LaneKey, parcel: PendingMessage) {
        self.outgoing.entry(key).or_default().push(parcel);
    }

    pub fn has_outgoing(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// Says that all events so far are committed, which lets the parcels that rest on them go.
    pub fn committed(&mut self) {
        self.open.values().for_each(LaneHandle::committed);
        for ((outlet, urgent), parcels) in std::mem::take(&mut self.outgoing) {
            if !self.closed && !self.given_up.contains_key(&outlet) {
                let (to, stop) = (
                    &self.relay.outlets.all[outlet],
                    &self.relay.outage_policy.stop,
                );
                let open = || {
                    to.dispatcher
                        .lane(to.protocol.clone(), self.permit, stop, urgent)
                };
                self.open
                    .entry((outlet, urgent))
                    .or_insert_with(open)
                    .submit(parcels);
            }
        }
    }

    pub fn round(&self) -> Round {
        let mut all = Round {
            events: Vec::new(),
            late: Vec::new(),
            rest: Duration::MAX,
            waiting: 0,
            is_empty: self.outgoing.is_empty(),
        };
        for ((outlet, _), lane) in &self.open {
            let round = lane.round();
            all.events.extend(
                round
                    .events
                    .into_iter()
                    .map(|(location, event)| (*outlet, location, event)),
            );
            all.late.extend(round.late);
            all.rest = all.rest.min(round.rest);
            all.waiting += round.waiting;
            all.is_empty &= round.is_empty;
        }
        all
    }

    pub fn waiting(&self) -> Vec<MessageRef> {
        self.open.values().flat_map(LaneHandle::waiting).collect()
    }

    pub fn withdraw(&self, unwanted: impl Fn(MessageRef) -> bool) -> Vec<MessageRef> {
        self.open
            .values()
            .flat_map(|lane| lane.withdraw(&unwanted))
            .collect()
    }

    pub fn close(&mut self) {
        self.open.values().for_each(LaneHandle::close);
        self.closed = true;
    }

    /// Closes the lanes of each gateway through which nothing has gone for `endurance`.
    /// Fails if that leaves new messages nowhere to go.
    pub fn give_up_on_stalled(&mut self, stall_timeout: Duration) -> Result<()> {
        let is_spent = |stall: &Stall| match self.relay.outage_policy.waits_forever {
            true => stall.lasted >= stall_timeout,
            false if !stall.ever_passed && stall.cause.starts_with("cannot connect") => {
                stall.outage >= FIRST_CONTACT
            }
            false => stall.lasted.max(stall.outage) + stall.closed_for >= stall_timeout,
        };
        for ((outlet, _), lane) in &self.open {
            if let Some(stall) = lane.stall().filter(is_spent) {
                let settings = self.relay.outlets.all[*outlet].dispatcher.settings();
                let cause = format!(
                    "gateway {} at {:?}: {}",
                    settings.name, settings.url, stall.cause
                );
                self.given_up
                    .entry(*outlet)
                    .or_insert(Error::Unavailable(cause));
                lane.close();
            }
        }
        match self.failure() {
            Some(error) if self.given_up.contains_key(&0) && !self.relay.outlets.has_route() => {
                Err(error)
            }
            _ => Ok(()),
        }
    }

    pub fn failure(&self) -> Option<Error> {
        self.given_up.values().next().cloned()
    }
}
