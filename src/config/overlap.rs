//! Finds the jobs that may read the same table, so that no row is sent twice by two of them.

use std::cmp::Reverse;
use std::sync::Arc;

use indexmap::IndexMap;

use super::job::JobSettings;
use super::location::ConfigLocation;
use super::source::{Neighbour, Relation, SourceSettings, words};
use crate::error::Result;

/// A job that reads a table.
struct TableJob {
    name: String,
    location: ConfigLocation,
    source: Arc<SourceSettings>,
}

/// Fills in the `neighbours` of each job's source. Fails if two jobs plainly read the same rows.
pub(super) fn find_neighbours(jobs: &mut IndexMap<String, JobSettings>) -> Result<()> {
    let mut table_jobs = Vec::new();
    for job in jobs.values() {
        if let Some(source) = &job.source {
            table_jobs.push(TableJob {
                name: job.name.clone(),
                location: job.location.clone(),
                source: Arc::new(source.clone()),
            });
        }
    }
    // A job that adds conditions to another's `where` was written for those rows, so it goes first.
    table_jobs.sort_by_key(|job| Reverse(job.source.conditions().map_or(1, |all| all.len())));
    for (position, job) in table_jobs.iter().enumerate() {
        if let Some(source) = &mut jobs[&job.name].source {
            source.neighbours = neighbours_of(position, &table_jobs)?;
        }
    }
    Ok(())
}

/// Returns the neighbours of the job at `position` in `jobs`.
fn neighbours_of(position: usize, jobs: &[TableJob]) -> Result<Vec<Neighbour>> {
    let job = &jobs[position];
    let mut neighbours = Vec::new();
    for (other_position, other) in jobs.iter().enumerate() {
        if other_position == position || !may_be_same_table(&job.source, &other.source) {
            continue;
        }
        let neighbour = Neighbour {
            job: other.name.clone(),
            location: other.location.clone(),
            source: other.source.clone(),
            relation: relation_between(&job.source, &other.source),
            is_earlier: other_position < position,
        };
        if neighbour.relation == Relation::Competes {
            if !neighbour.is_earlier {
                continue;
            }
            if job.source.url == other.source.url
                && job.source.table == other.source.table
                && job.source.asks_for_same_rows(&other.source)
            {
                return Err(neighbour.same_rows_error(&job.location));
            }
        }
        neighbours.push(neighbour);
    }
    Ok(neighbours)
}

/// Compares the tables' names without their schemas. The URLs are not compared, because two
/// different ones may lead to one database.
fn may_be_same_table(one: &SourceSettings, other: &SourceSettings) -> bool {
    let last_word = |table: &str| words(table).last().map(str::to_lowercase);
    one.url.dialect() == other.url.dialect() && last_word(&one.table) == last_word(&other.table)
}

fn relation_between(one: &SourceSettings, other: &SourceSettings) -> Relation {
    if has_separate_mark(one, other) && has_separate_mark(other, one) {
        Relation::SharesRows
    } else {
        Relation::Competes
    }
}

/// Returns whether `source` has a mark, and `other` marks none of the columns by which `source`
/// knows a marked row. The two may still both set a column such as `updated_at`.
fn has_separate_mark(source: &SourceSettings, other: &SourceSettings) -> bool {
    let Some(mark) = &source.mark else {
        return false;
    };
    let mut status_columns = Vec::new();
    for (column, value) in mark.entries() {
        if SourceSettings::tells_status(value) {
            status_columns.push(column.as_str());
        }
    }
    if status_columns.is_empty() {
        status_columns.extend(source.marked_columns().take(1));
    }
    match &source.filter {
        Some(filter) => status_columns.extend(words(filter).filter(|word| source.marks(word))),
        // With no `where`, the first such column alone says whether a row is marked.
        None => status_columns.truncate(1),
    }
    !status_columns.iter().any(|column| other.marks(column))
}
