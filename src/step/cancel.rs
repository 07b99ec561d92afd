//! `cancel`: ends messages without sending them. `delete` and `complete` then settle them as any others.

use std::time::Duration;

use chrono::Utc;

use super::CycleStep;
use crate::error::{Error, Result};
use crate::message::Status;
use crate::queue::{Chunk, Event};
use crate::relay::Cycle;
use crate::repository::{StepExecution, Ticket, chunk, ticket};
use crate::source::Source;

pub(crate) struct Cancel<'a> {
    /// Only the messages whose rows are waiting here, or else all.
    pub among: Option<&'a dyn Source>,
    /// Whether the instance still has rows to read, and so must stay open.
    pub has_unread: bool,
}

impl CycleStep<Cycle<'_>> for Cancel<'_> {
    fn name(&self) -> &str {
        "cancel"
    }

    fn always(&self) -> bool {
        true
    }

    fn run(&self, cycle: &mut Cycle<'_>, execution: &mut StepExecution) -> Result<()> {
        for number in cycle.chunk_numbers()? {
            take_from_workers(cycle, number)?;
            let Some(mut chunk) = cycle.take(number)? else {
                continue;
            };
            let unwanted = self.unwanted(&chunk)?;
            execution.counters.read += unwanted.len();
            cycle.counts.unsent += chunk.pending().len() - unwanted.len();
            for index in unwanted {
                let outcome = chunk.progress[index].tries_after_crash().outcome(
                    Status::Cancelled,
                    "an operator cancelled it",
                    Utc::now().timestamp_micros(),
                );
                cycle.count(&mut execution.counters, &chunk.messages[index], &outcome);
                chunk.record(index, Event::Ended(outcome));
            }
            execution.counters.commit +=
                usize::from(chunk::write_journal(cycle.lease, [&mut chunk])?);
            cycle.put_back(chunk)?;
        }
        if self.has_unread || cycle.counts.unsent > 0 {
            Err(Error::Stopped)
        } else {
            Ok(())
        }
    }
}

impl Cancel<'_> {
    fn unwanted(&self, chunk: &Chunk) -> Result<Vec<usize>> {
        let mut pending = chunk.pending();
        let Some(source) = self.among else {
            return Ok(pending);
        };
        pending.retain(|index| chunk.messages[*index].replay_of().is_none());
        if pending.is_empty() {
            return Ok(pending);
        }
        let there = source.still_there(&Vec::from_iter(
            pending.iter().map(|index| &chunk.messages[*index]),
        ))?;
        Ok(pending
            .into_iter()
            .zip(there)
            .filter_map(|(index, there)| there.then_some(index))
            .collect())
    }
}

/// A master that died may have left the chunk with a worker. That is halted too, or has only a few urgent messages.
fn take_from_workers(cycle: &Cycle<'_>, number: usize) -> Result<()> {
    let (lease, ticket) = (
        cycle.lease,
        Ticket::Chunk {
            instance_id: cycle.instance_id,
            number,
        },
    );
    while cycle.is_restart
        && cycle.relay.broker.is_some()
        && !ticket::withdraw(lease.repository(), ticket, lease.job())?
    {
        if !cycle
            .relay
            .outage_policy
            .stop
            .sleep(Duration::from_millis(50))
        {
            return Err(Error::Stopped);
        }
    }
    Ok(())
}
