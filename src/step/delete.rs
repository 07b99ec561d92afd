//! `delete`: deletes or marks the source's rows whose outcomes are committed.

use std::ops::Range;

use super::cycle_step::CycleStep;
use crate::error::{Error, Result};
use crate::queue::{Chunk, Event};
use crate::relay::{Cycle, RelayContext};
use crate::repository::{Counters, StepExecution};

/// With this many rows that cannot be removed the fault is the table's, and nothing new is read.
pub(crate) const MOST_STUCK_ROWS: usize = 1000;

pub(crate) struct DeleteStep;

impl CycleStep for DeleteStep {
    fn name(&self) -> &'static str {
        "delete"
    }

    fn always_runs(&self) -> bool {
        true
    }

    fn run(&self, cycle: &mut Cycle<'_>, execution: &mut StepExecution) -> Result<()> {
        let mut remover = RowRemover {
            context: cycle.context,
            counters: &mut execution.counters,
            first_refusal: None,
        };
        for number in cycle.chunk_numbers()? {
            let Some(mut chunk) = cycle.take_chunk(number)? else {
                continue;
            };
            let removed = remover.remove_ended_rows(&mut chunk);
            cycle.put_back(chunk)?;
            removed?;
        }
        let stuck = remover.counters.read - remover.counters.write;
        cycle.counts.stuck = stuck;
        match remover.first_refusal {
            None => Ok(()),
            Some(cause) => Err(Error::Failed(format!(
                "{stuck} row(s) cannot be removed. They stay held, and are not sent again: {cause}"
            ))),
        }
    }
}

struct RowRemover<'a> {
    context: &'a RelayContext<'a>,
    counters: &'a mut Counters,
    first_refusal: Option<String>,
}

impl RowRemover<'_> {
    /// A row is removed once all its messages have ended.
    fn remove_ended_rows(&mut self, chunk: &mut Chunk) -> Result<()> {
        let is_due = |row: &Range<usize>| {
            let progress = &chunk.progress[row.clone()];
            progress.iter().all(|one| one.outcome.is_some())
                && progress.iter().any(|one| !one.removed)
        };
        let rows: Vec<_> = chunk.rows().filter(is_due).collect();
        self.counters.read += rows.len();
        // Where a failure leaves writes behind, trying the other rows again would repeat them.
        let at_once = if rows.len() <= 1 || self.context.relay.source.removes_singly()? {
            1
        } else {
            rows.len()
        };
        for rows in rows.chunks(at_once) {
            self.remove(chunk, rows)?;
        }
        Ok(())
    }

    /// Halves a set that the source refuses, so that one row which cannot go keeps no other.
    fn remove(&mut self, chunk: &mut Chunk, rows: &[Range<usize>]) -> Result<()> {
        let RelayContext { relay, lease, .. } = *self.context;
        let indices = rows.iter().cloned().flatten();
        let ended: Vec<_> = indices
            .clone()
            .filter_map(|index| chunk.ended(index, &relay.settings.gateway))
            .collect();
        let result = loop {
            lease.await_permit(&relay.outage_policy)?;
            match relay.source.remove(&ended, lease.permit()) {
                Err(Error::LeaseLapsed) => {}
                result => break result,
            }
        };
        let cause = match result {
            Ok(()) => {
                for index in indices {
                    chunk.record(index, Event::Removed);
                }
                self.counters.write += rows.len();
                self.counters.commit += 1;
                return Ok(());
            }
            Err(Error::Failed(cause) | Error::Duplicate(cause)) => cause,
            Err(error) => return Err(error),
        };
        if let [only] = rows {
            // A trigger or a constraint may quote the row in its error.
            let message = &chunk.messages[only.start];
            let privacy = &relay.settings.privacy;
            let censor = privacy.censor_for(message.payload());
            self.first_refusal.get_or_insert_with(|| {
                format!("row {}: {}", privacy.key_of(message), censor.hide(&cause))
            });
            return Ok(());
        }
        let (first_half, second_half) = rows.split_at(rows.len() / 2);
        self.remove(chunk, first_half)?;
        self.remove(chunk, second_half)
    }
}
