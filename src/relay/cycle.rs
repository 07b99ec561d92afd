//! What the four steps of one execution share.

use std::collections::BTreeMap;
use std::time::Duration;

use super::ordering::Order;
use super::parts::Relay;
use super::reader::Reader;
use crate::error::Result;
use crate::gateway::Reservation;
use crate::message::{Message, Outcome, Status};
use crate::queue::Chunk;
use crate::repository::{Counters, Lease, Origin, chunk};
use crate::stop::OutagePolicy;

/// A cycle with more chunks than this pages them through memory.
const MOST_RESIDENT_CHUNKS: usize = 6;

/// What one execution did.
#[derive(Debug, Clone, Default)]
pub(crate) struct CycleCounts {
    pub outcomes: BTreeMap<Status, u64>,
    pub unsent: usize,
    /// Messages that went back to the source, because the brake held.
    pub returned: usize,
    /// Rows that have an outcome and could not be removed.
    pub stuck: usize,
}

pub(crate) struct Cycle<'a> {
    pub relay: &'a Relay,
    pub lease: &'a Lease,
    pub reader: &'a Reader,
    pub order: Option<&'a Order>,
    pub instance_id: i64,
    /// What a poll found, until `read` takes it.
    pub polled: Option<Vec<Message>>,
    pub origin: Origin,
    pub is_restart: bool,
    /// Keeps the reader from running ahead while this cycle is on its way to `dispatch`.
    pub reservation: Option<Reservation>,
    /// How long `dispatch` goes on while nothing gets through.
    pub stall_timeout: Duration,
    pub counts: CycleCounts,
    numbers: Option<Vec<usize>>,
    resident: BTreeMap<usize, Chunk>,
}

impl<'a> Cycle<'a> {
    pub fn new(
        relay: &'a Relay,
        lease: &'a Lease,
        reader: &'a Reader,
        instance_id: i64,
        origin: Origin,
    ) -> Self {
        Self {
            relay,
            lease,
            reader,
            instance_id,
            origin,
            order: None,
            polled: None,
            is_restart: false,
            reservation: None,
            stall_timeout: OutagePolicy::LIMIT,
            counts: CycleCounts::default(),
            numbers: None,
            resident: BTreeMap::new(),
        }
    }

    pub(crate) fn is_halted(&self) -> bool {
        self.relay.is_halted(self.origin == Origin::Urgent)
    }

    /// Counts a message that has ended.
    pub(crate) fn count(&mut self, counters: &mut Counters, message: &Message, outcome: &Outcome) {
        let status = outcome.status;
        self.tell_brake(message, outcome);
        *self.counts.outcomes.entry(status).or_default() += 1;
        self.relay.outcomes[status as usize].inc();
        self.lease.node().note_end(status);
        *match status {
            Status::Sent => &mut counters.write,
            Status::Cancelled | Status::Expired => &mut counters.filter,
            _ => &mut counters.skip,
        } += 1;
    }

    /// Counts a message that went back to the source.
    pub(crate) fn count_returned(&mut self, counters: &mut Counters) {
        self.counts.returned += 1;
        counters.filter += 1;
    }

    pub(crate) fn tell_brake(&self, message: &Message, outcome: &Outcome) {
        let Relay {
            brake,
            outlets,
            settings,
            ..
        } = self.relay;
        if outcome.status == Status::Sent && brake.has_streak() {
            brake.note_accepted(outlets.entrance(message));
        } else if outcome.status.is_failure() {
            let can_replay = message.row.defect.is_none()
                && !settings.privacy.redact.applies_to(message.payload());
            brake.note_unsent(outlets.entrance(message), outcome, can_replay);
        }
    }

    /// Keeps the chunks that are all this instance has, and are about to be committed.
    pub(crate) fn adopt(&mut self, chunks: Vec<Chunk>) {
        self.numbers = Some(chunks.iter().map(|chunk| chunk.number).collect());
        self.resident = chunks
            .into_iter()
            .map(|chunk| (chunk.number, chunk))
            .collect();
    }

    /// Limits the cycle to one chunk, which is all that a worker has claimed.
    pub fn only(&mut self, number: usize) {
        self.numbers = Some(vec![number]);
    }

    pub(crate) fn chunk_numbers(&mut self) -> Result<Vec<usize>> {
        if self.numbers.is_none() {
            self.numbers = Some(chunk::numbers(self.lease.repository(), self.instance_id)?);
        }
        Ok(self.numbers.clone().unwrap_or_default())
    }

    /// A chunk that is taken and not put back is read again from the repository. So a step that
    /// fails drops whatever it had not committed.
    pub(crate) fn take(&mut self, number: usize) -> Result<Option<Chunk>> {
        match self.resident.remove(&number) {
            Some(chunk) => Ok(Some(chunk)),
            None => chunk::load(self.lease.repository(), self.instance_id, number),
        }
    }

    pub(crate) fn put_back(&mut self, mut chunk: Chunk) -> Result<()> {
        if self.resident.len() < MOST_RESIDENT_CHUNKS {
            self.resident.insert(chunk.number, chunk);
        } else {
            chunk::write_journal(self.lease, [&mut chunk])?;
        }
        Ok(())
    }
}
