//! `delete`: takes the rows that have a committed outcome out of the source.

use std::ops::Range;

use super::CycleStep;
use crate::error::{Error, Result};
use crate::queue::{Chunk, Event};
use crate::relay::Cycle;
use crate::repository::{Counters, StepExecution};

/// With this many rows that cannot be removed the fault is the table's, and nothing new is read.
pub(crate) const MOST_STUCK_ROWS: usize = 1000;

pub(super) struct Delete;

impl CycleStep<Cycle<'_>> for Delete {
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
            let Some(mut chunk) = cycle.take(number)? else {
                continue;
            };
            // A row leaves once all its messages have ended.
            let is_due = |row: &Range<usize>| {
                let progress = &chunk.progress[row.clone()];
                progress.iter().all(|one| one.outcome.is_some())
                    && progress.iter().any(|one| !one.removed)
            };
            let rows: Vec<_> = chunk.rows().filter(is_due).collect();
            counters.read += rows.len();
            let removed = most_at_once(cycle, &rows).and_then(|most| {
                rows.chunks(most)
                    .try_for_each(|rows| remove(cycle, &mut chunk, rows, counters, &mut refusal))
            });
            cycle.put_back(chunk)?;
            removed?;
        }
        cycle.counts.stuck = counters.read - counters.write;
        refusal.map_or(Ok(()), |cause| {
            let stuck = cycle.counts.stuck;
            Err(Error::Failed(format!(
                "{stuck} row(s) cannot be removed. They stay held, and are not sent again: {cause}"
            )))
        })
    }
}

/// Where a failure leaves writes behind, trying the other rows of its set again would repeat them.
fn most_at_once(cycle: &Cycle<'_>, rows: &[Range<usize>]) -> Result<usize> {
    Ok(if rows.len() <= 1 || cycle.relay.source.removes_singly()? {
        1
    } else {
        rows.len()
    })
}

/// Halves a set that the source refuses, so that one row which cannot go holds back no other.
fn remove(
    cycle: &Cycle<'_>,
    chunk: &mut Chunk,
    rows: &[Range<usize>],
    counters: &mut Counters,
    refusal: &mut Option<String>,
) -> Result<()> {
    let indices = || rows.iter().cloned().flatten();
    let ended: Vec<_> = indices()
        .filter_map(|index| chunk.ended(index, &cycle.relay.settings.gateway))
        .collect();
    let result = loop {
        cycle.lease.await_permit(&cycle.relay.outage_policy)?;
        match cycle.relay.source.remove(&ended, cycle.lease.permit()) {
            Err(Error::LeaseLapsed) => continue,
            result => break result,
        }
    };
    match (result, rows) {
        (Ok(()), _) => {
            indices().for_each(|index| chunk.record(index, Event::Removed));
            counters.write += rows.len();
            counters.commit += 1;
        }
        (Err(Error::Failed(cause) | Error::Duplicate(cause)), [only]) => {
            // A trigger or a constraint may quote the row in its error.
            let (message, privacy) = (&chunk.messages[only.start], &cycle.relay.settings.privacy);
            refusal.get_or_insert_with(|| {
                format!(
                    "row {}: {}",
                    privacy.key_of(message),
                    privacy.about(message.payload()).hide(&cause)
                )
            });
        }
        (Err(Error::Failed(_) | Error::Duplicate(_)), _) => {
            let (left, right) = rows.split_at(rows.len() / 2);
            remove(cycle, chunk, left, counters, refusal)?;
            remove(cycle, chunk, right, counters, refusal)?;
        }
        (Err(error), _) => return Err(error),
    }
    Ok(())
}
