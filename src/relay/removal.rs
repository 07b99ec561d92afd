//! One try at removing some rows from the source. A row that is locked or refused does not keep the
//! others from being removed.

use std::collections::{HashSet, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use super::context::RelayContext;
use crate::error::{Error, Result};
use crate::message::{Ended, Key};
use crate::source::Removal;

/// After this many blocked sets in a row, or this long with only blocked sets, all remaining rows
/// count as locked. The lock is then probably on the whole table, and halving would not help.
const MOST_BLOCKED_IN_A_ROW: usize = 64;
const LONGEST_BLOCKED: Duration = Duration::from_millis(2500);

/// What became of the rows. Each is named by its position among those that were tried.
#[derive(Default)]
pub(crate) struct RemovalReport {
    pub removed: Vec<usize>,
    pub locked: Vec<usize>,
    /// The source refused each of these rows, for this reason.
    pub refused: Vec<(usize, String)>,
    pub commits: usize,
    /// This ended the try early, so some rows are in none of the lists.
    pub error: Option<Error>,
}

/// Tries to remove the rows of `ended`, in which the messages of one row are next to each other.
pub(crate) fn remove_rows(context: &RelayContext<'_>, ended: &[Ended<'_>]) -> RemovalReport {
    let rows: Vec<_> = ended
        .chunk_by(|a, b| a.message.row.key == b.message.row.key)
        .collect();
    let mut report = RemovalReport::default();
    if !rows.is_empty() {
        report.error = remove_in_sets(context, &rows, &mut report).err();
    }
    report
}

/// Halves each set that the source refuses or finds blocked. The larger sets go first, so that most
/// rows are gone early.
fn remove_in_sets(
    context: &RelayContext<'_>,
    rows: &[&[Ended<'_>]],
    report: &mut RemovalReport,
) -> Result<()> {
    let source = &context.relay.source;
    // Where a failure leaves writes behind, trying the other rows again would repeat them.
    let at_once = if source.removes_singly()? {
        1
    } else {
        source.most_rows_per_removal().clamp(1, rows.len())
    };
    let mut sets: VecDeque<Range<usize>> = (0..rows.len())
        .step_by(at_once)
        .map(|start| start..rows.len().min(start + at_once))
        .collect();
    let mut blocked_in_a_row = 0;
    let mut blocked_since = Instant::now();
    while blocked_in_a_row < MOST_BLOCKED_IN_A_ROW
        && blocked_since.elapsed() < LONGEST_BLOCKED
        && let Some(set) = sets.pop_front()
    {
        let result = remove_under_permit(context, &rows[set.clone()].concat());
        if matches!(result, Ok(Removal::Blocked)) {
            blocked_in_a_row += 1;
        } else {
            blocked_in_a_row = 0;
            blocked_since = Instant::now();
        }
        match result {
            Ok(Removal::AllExcept(locked)) => {
                let locked: HashSet<Key> = locked.into_iter().collect();
                for position in set {
                    if locked.contains(&rows[position][0].message.row.key) {
                        report.locked.push(position);
                    } else {
                        report.removed.push(position);
                    }
                }
                report.commits += 1;
            }
            Ok(Removal::Blocked) | Err(Error::Failed(_) | Error::Duplicate(_)) if set.len() > 1 => {
                let middle = set.start.midpoint(set.end);
                sets.extend([set.start..middle, middle..set.end]);
            }
            Ok(Removal::Blocked) => report.locked.push(set.start),
            Err(Error::Failed(cause) | Error::Duplicate(cause)) => {
                report.refused.push((set.start, cause));
            }
            Err(error) => return Err(error),
        }
    }
    report.locked.extend(sets.into_iter().flatten());
    report.locked.sort_unstable();
    report.refused.sort_unstable();
    Ok(())
}

fn remove_under_permit(context: &RelayContext<'_>, ended: &[Ended<'_>]) -> Result<Removal> {
    let RelayContext { relay, lease, .. } = *context;
    loop {
        lease.await_permit(&relay.outage_policy)?;
        match relay.source.remove_unlocked(ended, lease.permit()) {
            Err(Error::LeaseLapsed) => {}
            result => return result,
        }
    }
}
