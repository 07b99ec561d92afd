//! `read`: commits rows to the queue, each with the id that it keeps for good.

use chrono::Utc;

use super::CycleStep;
use crate::error::{Error, Result};
use crate::message::Message;
use crate::privacy::Privacy;
use crate::queue::Chunk;
use crate::relay::{Cycle, ReadLimit};
use crate::repository::{StepExecution, Writes, chunk};

const CHUNK: ReadLimit = ReadLimit {
    rows: 5000,
    bytes: 1 << 20,
};

pub(super) struct Read;

impl CycleStep<Cycle<'_>> for Read {
    fn name(&self) -> &str {
        "read"
    }

    /// A poll has its rows already, so its cycle exists whole or not at all.
    fn run_in_memory(
        &self,
        cycle: &mut Cycle<'_>,
        execution: &mut StepExecution,
    ) -> Option<Writes> {
        let messages = cycle.polled.take()?;
        count(&messages, &cycle.relay.settings.privacy, execution);
        let chunks = into_chunks(messages, cycle.instance_id, 0);
        let writes = chunk::insert(cycle.lease, &chunks);
        cycle.adopt(chunks);
        Some(writes)
    }

    /// Any other instance takes every waiting row, going on behind the last that it queued.
    fn run(&self, cycle: &mut Cycle<'_>, execution: &mut StepExecution) -> Result<()> {
        let (relay, lease, id) = (cycle.relay, cycle.lease, cycle.instance_id);
        let mut next_number = chunk::numbers(lease.repository(), id)?
            .pop()
            .map_or(0, |last| last + 1);
        let page = ReadLimit {
            rows: CHUNK.rows.min(relay.settings.max_queue_size.div_ceil(4)),
            ..CHUNK
        };
        cycle.reader.take_all(relay, lease, id, page, |messages| {
            if relay.is_halted(false) {
                return Err(Error::Stopped);
            }
            count(&messages, &relay.settings.privacy, execution);
            let chunks = into_chunks(messages, id, next_number);
            next_number += chunks.len();
            lease.commit(&chunk::insert(lease, &chunks))
        })?;
        cycle.order.inspect(|order| order.has_read(id));
        Ok(())
    }
}

fn count(messages: &[Message], privacy: &Privacy, execution: &mut StepExecution) {
    let (Some(first), Some(last)) = (messages.first(), messages.last()) else {
        return;
    };
    let (context, counters) = (&mut execution.run.context, &mut execution.counters);
    context
        .entry("first_key")
        .or_insert(privacy.key_of(first).into());
    context.insert("last_key".to_owned(), privacy.key_of(last).into());
    counters.read += messages.len();
    counters.write += messages.len();
    counters.commit += 1;
}

fn into_chunks(messages: Vec<Message>, instance_id: i64, first_number: usize) -> Vec<Chunk> {
    let (mut chunks, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while messages.peek().is_some() {
        let (mut taken, mut bytes) = (Vec::with_capacity(messages.len().min(CHUNK.rows)), 0);
        // The messages of one row stay together.
        let fits = |taken: &[Message], bytes: usize, next: &Message| {
            taken.len() < CHUNK.rows && bytes < CHUNK.bytes
                || taken
                    .last()
                    .is_some_and(|last| last.row.key == next.row.key)
        };
        while let Some(message) = messages.next_if(|next| fits(&taken, bytes, next)) {
            bytes += message.size();
            taken.push(message);
        }
        chunks.push(Chunk::new(
            instance_id,
            first_number + chunks.len(),
            Utc::now().timestamp_millis(),
            taken,
        ));
    }
    chunks
}
