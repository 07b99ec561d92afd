//! `delete`: deletes or marks the source's rows whose outcomes are committed.

use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use super::cycle_step::CycleStep;
use crate::error::{Error, Result};
use crate::message::Ended;
use crate::queue::{Chunk, Event};
use crate::relay::{Cycle, LockedRows, RelayContext, remove_rows};
use crate::repository::{Counters, StepExecution};

/// With this many rows that cannot be removed the fault is the table's, and nothing new is read.
pub(crate) const MOST_STUCK_ROWS: usize = 1000;
/// Most locks are brief. The step goes on trying for this long, which spares the cycle a restart.
const WAIT_FOR_BRIEF_LOCKS: Duration = Duration::from_millis(100);
const BETWEEN_TRIES: Duration = Duration::from_millis(20);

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
            locked: LockedRows::default(),
            stuck: 0,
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
        let RowRemover {
            locked,
            stuck,
            first_refusal,
            ..
        } = remover;
        cycle.counts.stuck = stuck;
        cycle.locked_rows = locked;
        match (first_refusal, cycle.locked_rows.count) {
            (None, 0) => Ok(()),
            (None, locked) => Err(Error::RowsLocked(locked)),
            (Some(cause), _) => Err(Error::Failed(format!(
                "{stuck} row(s) cannot be removed. They stay held, and are not sent again: {cause}"
            ))),
        }
    }
}

/// The indices of a row's messages in its chunk.
type RowIndices = Range<usize>;

struct RowRemover<'a> {
    context: &'a RelayContext<'a>,
    counters: &'a mut Counters,
    locked: LockedRows,
    stuck: usize,
    first_refusal: Option<String>,
}

impl RowRemover<'_> {
    /// A row is removed once all its messages have ended.
    fn remove_ended_rows(&mut self, chunk: &mut Chunk) -> Result<()> {
        let is_due = |row: &RowIndices| {
            let progress = &chunk.progress[row.clone()];
            progress.iter().all(|one| one.outcome.is_some())
                && progress.iter().any(|one| !one.removed)
        };
        let mut rows: Vec<_> = chunk.rows().filter(is_due).collect();
        self.counters.read += rows.len();
        self.take_freed_rows(chunk, &mut rows);
        let mut locked = self.remove(chunk, &rows)?;
        let give_up_at = Instant::now() + WAIT_FOR_BRIEF_LOCKS;
        while !locked.is_empty() && self.locked.count == 0 && Instant::now() < give_up_at {
            thread::sleep(BETWEEN_TRIES);
            locked = self.remove(chunk, &locked)?;
        }
        for row in locked {
            self.locked.add(&messages_of(self.context, chunk, &[row]));
        }
        Ok(())
    }

    /// Takes the rows that the `lock-watch` thread has removed out of `rows`, and records their
    /// removal in `chunk`.
    fn take_freed_rows(&mut self, chunk: &mut Chunk, rows: &mut Vec<RowIndices>) {
        let mut freed = self.context.freed_rows.lock();
        if freed.is_empty() {
            return;
        }
        let is_freed = |row: &mut RowIndices| freed.remove(&chunk.messages[row.start].id);
        for row in Vec::from_iter(rows.extract_if(.., is_freed)) {
            self.counters.write += 1;
            row.for_each(|index| chunk.record(index, Event::Removed));
        }
    }

    /// Returns those of `rows` that are locked.
    fn remove(&mut self, chunk: &mut Chunk, rows: &[RowIndices]) -> Result<Vec<RowIndices>> {
        let report = remove_rows(self.context, &messages_of(self.context, chunk, rows));
        for position in &report.removed {
            for index in rows[*position].clone() {
                chunk.record(index, Event::Removed);
            }
        }
        self.counters.write += report.removed.len();
        self.counters.commit += report.commits;
        self.stuck += report.refused.len();
        if let Some((position, cause)) = report.refused.first() {
            // A trigger or a constraint may quote the row in its error.
            let message = &chunk.messages[rows[*position].start];
            let privacy = &self.context.relay.settings.privacy;
            let censor = privacy.censor_for(message.payload());
            self.first_refusal.get_or_insert_with(|| {
                format!("row {}: {}", privacy.key_of(message), censor.hide(cause))
            });
        }
        match report.error {
            Some(error) => Err(error),
            None => Ok(report
                .locked
                .iter()
                .map(|position| rows[*position].clone())
                .collect()),
        }
    }
}

fn messages_of<'a>(
    context: &'a RelayContext<'_>,
    chunk: &'a Chunk,
    rows: &[RowIndices],
) -> Vec<Ended<'a>> {
    let own_gateway = &context.relay.settings.gateway;
    let indices = rows.iter().cloned().flatten();
    indices
        .filter_map(|index| chunk.ended(index, own_gateway))
        .collect()
}
