//! `delete`: takes the rows that have a committed outcome out of the source.

use super::{Cycle, Step};
use crate::error::{Error, Result};
use crate::message::Event;
use crate::repository::{Chunk, Counters, StepExecution};

pub(super) struct Delete;

impl Step<Cycle<'_>> for Delete {
    fn name(&self) -> &str {
        "delete"
    }

    fn always(&self) -> bool {
        true
    }

    fn run(&self, cycle: &mut Cycle<'_>, execution: &mut StepExecution) -> Result<()> {
        let counters = &mut execution.counters;
        let mut refusal = None;
        for number in cycle.chunk_numbers()? {
            let Some(mut chunk) = cycle.take(number)? else { continue };
            let indices = chunk.ended_but_not(|progress| progress.removed);
            counters.read += indices.len();
            let removed = remove(cycle, &mut chunk, &indices, counters, &mut refusal);
            cycle.put_back(chunk)?;
            removed?;
        }
        cycle.tally.stuck = counters.read - counters.write;
        refusal.map_or(Ok(()), |cause| {
            let stuck = cycle.tally.stuck;
            Err(Error::Failed(format!(
                "{stuck} row(s) cannot be removed. They stay held, and are not sent again: {cause}"
            )))
        })
    }
}

/// Halves a set that the source refuses, so that one row which cannot go holds back no other.
fn remove(
    cycle: &Cycle<'_>,
    chunk: &mut Chunk,
    indices: &[usize],
    counters: &mut Counters,
    refusal: &mut Option<String>,
) -> Result<()> {
    if indices.is_empty() {
        return Ok(());
    }
    let ended: Vec<_> = indices.iter().map(|index| chunk.ended(*index)).collect();
    let result = loop {
        cycle.lease.await_permit(&cycle.relay.patience)?;
        match cycle.relay.source.remove(&ended, cycle.lease.permit()) {
            Err(Error::LeaseLapsed) => continue,
            result => break result,
        }
    };
    match (result, indices) {
        (Ok(()), _) => {
            indices.iter().for_each(|index| chunk.note(*index, Event::Removed));
            counters.write += indices.len();
            counters.commit += 1;
        }
        (Err(Error::Failed(cause) | Error::Duplicate(cause)), [only]) => {
            refusal.get_or_insert_with(|| format!("row {}: {cause}", chunk.messages[*only].row.key));
        }
        (Err(Error::Failed(_) | Error::Duplicate(_)), _) => {
            let (left, right) = indices.split_at(indices.len() / 2);
            remove(cycle, chunk, left, counters, refusal)?;
            remove(cycle, chunk, right, counters, refusal)?;
        }
        (Err(error), _) => return Err(error),
    }
    Ok(())
}
