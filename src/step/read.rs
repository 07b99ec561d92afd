//! `read`: commits rows to the queue, each with the message id that it keeps for good.

use super::cycle_step::CycleStep;
use crate::clock::micros_now;
use crate::error::{Error, Result};
use crate::message::{Message, Priority};
use crate::privacy::Privacy;
use crate::queue::Chunk;
use crate::relay::{Cycle, ReadLimit, ReadRequest, RelayContext};
use crate::repository::{StepExecution, Writes, chunk};

const CHUNK: ReadLimit = ReadLimit {
    rows: 5000,
    bytes: 1 << 20,
};

pub(crate) struct ReadStep;

impl CycleStep for ReadStep {
    fn name(&self) -> &'static str {
        "read"
    }

    /// A poll has its rows already, so its cycle is committed whole or not at all.
    fn run_in_memory(
        &self,
        cycle: &mut Cycle<'_>,
        execution: &mut StepExecution,
    ) -> Option<Writes> {
        let messages = cycle.polled.take()?;
        count(&messages, &cycle.context.relay.settings.privacy, execution);
        let chunks = into_chunks(messages, cycle.instance_id, 0);
        let writes = chunk::insert(cycle.context.lease, &chunks);
        cycle.keep_new_chunks(chunks);
        Some(writes)
    }

    /// A fire, or an instance with parameters, queues every row that is waiting.
    fn run(&self, cycle: &mut Cycle<'_>, execution: &mut StepExecution) -> Result<()> {
        queue_all_rows(cycle.context, cycle.instance_id, execution)?;
        if let Some(order) = &cycle.context.order {
            order.mark_read(cycle.instance_id);
        }
        Ok(())
    }
}

/// Queues up to a queueful of urgent rows, and then all others. Only the urgent keys are held, so
/// that the second pass leaves them out and a backlog of any size still fits in memory.
fn queue_all_rows(
    context: &RelayContext<'_>,
    instance_id: i64,
    execution: &mut StepExecution,
) -> Result<()> {
    let RelayContext { relay, lease, .. } = *context;
    // The lock keeps polls away from the rows whose keys are not held.
    let mut reader = context.reader.lock();
    if !reader.load_keys(relay, lease, Some(instance_id))? {
        return Err(Error::Unavailable(
            "earlier instances hold more than max_queue_size rows. Run restart-failed first"
                .to_owned(),
        ));
    }

    // A restart goes on after the last row that was queued.
    let mut is_urgent_pass = relay.source.has_urgent();
    let mut after = None;
    let mut next_number = 0;
    for number in chunk::numbers(lease.repository(), instance_id)? {
        next_number = number + 1;
        if let Some(chunk) = chunk::load(lease.repository(), instance_id, number)?
            && let Some(last) = chunk.messages.last()
        {
            is_urgent_pass = last.row.urgent;
            after = Some(last.row.key.clone());
            if is_urgent_pass {
                reader.hold(&chunk.messages);
            }
        }
    }

    let Some(last_key) = relay.source.last_key()? else {
        return Ok(());
    };
    let most_queued = relay.settings.max_queue_size;
    let limit = CHUNK.with_rows(CHUNK.rows.min(most_queued.div_ceil(4)));
    loop {
        let request = ReadRequest {
            through: Some(&last_key),
            ..ReadRequest::new(limit, is_urgent_pass.then_some(Priority::Urgent))
        };
        let page = reader.read_without_holding(relay, after, request)?;
        if !context.control.may_send(Priority::Normal) {
            return Err(Error::Stopped);
        }
        count(&page.messages, &relay.settings.privacy, execution);
        let chunks = into_chunks(page.messages, instance_id, next_number);
        next_number += chunks.len();
        lease.commit(&chunk::insert(lease, &chunks))?;
        after = page.more_after;
        if is_urgent_pass {
            for chunk in &chunks {
                reader.hold(&chunk.messages);
            }
            if after.is_none() || context.held_keys.count() >= most_queued {
                is_urgent_pass = false;
                after = None;
            }
        } else if after.is_none() {
            return Ok(());
        }
    }
}

fn count(messages: &[Message], privacy: &Privacy, execution: &mut StepExecution) {
    let (Some(first), Some(last)) = (messages.first(), messages.last()) else {
        return;
    };
    let context = &mut execution.run.context;
    context
        .entry("first_key")
        .or_insert(privacy.key_of(first).into());
    context.insert("last_key".to_owned(), privacy.key_of(last).into());
    execution.counters.read += messages.len();
    execution.counters.write += messages.len();
    execution.counters.commit += 1;
}

fn into_chunks(messages: Vec<Message>, instance_id: i64, first_number: usize) -> Vec<Chunk> {
    let read_ms = micros_now() / 1000;
    let mut chunks = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while messages.peek().is_some() {
        let mut taken: Vec<Message> = Vec::with_capacity(messages.len().min(CHUNK.rows));
        let mut bytes = 0;
        while let Some(next) = messages.peek() {
            let is_full = taken.len() >= CHUNK.rows || bytes >= CHUNK.bytes;
            // The messages of one row stay together, since the row is removed once for all of them.
            if is_full
                && taken
                    .last()
                    .is_some_and(|last| last.row.key != next.row.key)
            {
                break;
            }
            bytes += next.size();
            taken.extend(messages.next());
        }
        let number = first_number + chunks.len();
        chunks.push(Chunk::new(instance_id, number, read_ms, taken));
    }
    chunks
}
