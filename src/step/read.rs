//! `read`: commits rows to the queue, each with the id that it keeps for good.

use chrono::Utc;

use super::{Cycle, Intake, Room, Step};
use crate::error::{Error, Result};
use crate::message::Message;
use crate::repository::{Chunk, Counters, StepExecution};

const CHUNK: Room = Room { rows: 5000, bytes: 1 << 20 };

pub(super) struct Read;

impl Step<Cycle<'_>> for Read {
    fn name(&self) -> &str {
        "read"
    }

    fn run(&self, cycle: &mut Cycle<'_>, execution: &mut StepExecution) -> Result<()> {
        let (relay, lease, instance_id) = (cycle.relay, cycle.lease, cycle.instance_id);
        let context = &mut execution.run.context;
        let mut enqueue = |messages: Vec<Message>, first_number: usize| {
            if let (Some(first), Some(last)) = (messages.first(), messages.last()) {
                context.entry("first_key").or_insert(first.row.key.to_string().into());
                context.insert("last_key".to_owned(), last.row.key.to_string().into());
            }
            let count = messages.len();
            let chunks = into_chunks(messages, instance_id, first_number);
            if count > 0 {
                lease.enqueue(&chunks)?;
                let Counters { read, write, commit, .. } = &mut execution.counters;
                (*read, *write, *commit) = (*read + count, *write + count, *commit + 1);
            }
            Ok::<_, Error>(chunks)
        };
        match &mut cycle.intake {
            Intake::Found(messages) if messages.is_empty() => {}
            Intake::Found(messages) => {
                let chunks = enqueue(std::mem::take(messages), 0)?;
                cycle.adopt(chunks);
            }
            Intake::EveryWaitingRow => {
                let last = lease.repository().chunk_numbers(instance_id)?.pop();
                let last = last
                    .map(|number| lease.repository().load_chunk(instance_id, number))
                    .transpose()?
                    .flatten();
                let after = last.as_ref().and_then(|chunk| Some(chunk.messages.last()?.row.key.clone()));
                let mut next_number = last.map_or(0, |chunk| chunk.number + 1);
                let page = Room { rows: CHUNK.rows.min(relay.settings.max_queue_size.div_ceil(4)), ..CHUNK };
                cycle.reader.take_all(relay, lease, (instance_id, after), page, |messages| {
                    next_number += enqueue(messages, next_number)?.len();
                    if relay.patience.stop.is_requested() { Err(Error::Stopped) } else { Ok(()) }
                })?;
            }
        }
        Ok(())
    }
}

fn into_chunks(messages: Vec<Message>, instance_id: i64, first_number: usize) -> Vec<Chunk> {
    let (mut chunks, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while messages.peek().is_some() {
        let (mut taken, mut bytes) = (Vec::with_capacity(messages.len().min(CHUNK.rows)), 0);
        while let Some(message) = messages.next_if(|_| taken.len() < CHUNK.rows && bytes < CHUNK.bytes) {
            bytes += message.row.payload.len();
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
