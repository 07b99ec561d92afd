//! Jobs that may read the same table, and what their settings say about the rows that they have in common.

use std::sync::Arc;

use indexmap::IndexMap;

use super::job::JobSettings;
use super::location::ConfigLocation;
use super::source::{SourceSettings, words};
use crate::error::{Error, Result};

/// Another job whose table has the same name. Only the databases can say whether it is the same table.
#[derive(Debug, Clone)]
pub(crate) struct Neighbour {
    pub job: String,
    pub location: ConfigLocation,
    pub source: Arc<SourceSettings>,
    pub relation: Relation,
    /// Whether it comes first: it has more conditions, or as many and stands earlier in the config.
    pub is_earlier: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Relation {
    /// A row is for one of the two jobs. Only the later job has the other as its neighbour.
    Competes,
    /// The jobs mark different columns, so each sends a row once.
    SharesRows,
}

impl Neighbour {
    /// The error for the job at `place`, which this neighbour leaves no row.
    pub fn same_rows_error(&self, location: &ConfigLocation) -> Error {
        location.child("source").error(format!(
            "job `{}` reads the same rows, so each would be sent twice. \
             Give each job its own `where`, or have each `mark` columns of its own",
            self.job
        ))
    }
}

/// Tells each job of its neighbours.
pub(super) fn resolve(jobs: &mut IndexMap<String, JobSettings>) -> Result<()> {
    let reader = |job: &JobSettings| {
        Some((
            job.name.clone(),
            job.location.clone(),
            Arc::new(job.source.clone()?),
        ))
    };
    let mut readers: Vec<_> = jobs.values().filter_map(reader).collect();
    // A job that adds conditions to another's `where` was written for those rows, so it comes first.
    readers.sort_by_key(|(.., source)| {
        std::cmp::Reverse(source.conditions().map_or(1, |all| all.len()))
    });
    for (position, (name, location, own)) in readers.iter().enumerate() {
        let mut neighbours = Vec::new();
        for (other_position, (job, other_place, other)) in readers.iter().enumerate() {
            if other_position == position || !own.may_be_table_of(other) {
                continue;
            }
            let shares = own.keeps_own_state_beside(other) && other.keeps_own_state_beside(own);
            let neighbour = Neighbour {
                job: job.clone(),
                location: other_place.clone(),
                source: other.clone(),
                relation: if shares {
                    Relation::SharesRows
                } else {
                    Relation::Competes
                },
                is_earlier: other_position < position,
            };
            if !shares && !neighbour.is_earlier {
                continue;
            }
            if !shares
                && own.url == other.url
                && own.table == other.table
                && own.asks_for_same_rows(other)
            {
                return Err(neighbour.same_rows_error(location));
            }
            neighbours.push(neighbour);
        }
        if let Some(source) = &mut jobs[name].source {
            source.neighbours = neighbours;
        }
    }
    Ok(())
}

impl SourceSettings {
    fn may_be_table_of(&self, other: &Self) -> bool {
        let last_word = |table: &str| words(table).last().map(str::to_lowercase);
        self.url.dialect() == other.url.dialect()
            && last_word(&self.table) == last_word(&other.table)
    }

    pub fn asks_for_same_rows(&self, other: &Self) -> bool {
        (&self.filter, &self.select) == (&other.filter, &other.select)
    }

    fn marks(&self, column: &str) -> bool {
        self.marked_columns()
            .any(|marked| marked.eq_ignore_ascii_case(column))
    }

    /// Whether this job's `where` or `select` names a column that `other` marks.
    pub fn asks_about_mark_of(&self, other: &Self) -> bool {
        self.filter
            .iter()
            .chain(&self.select)
            .flat_map(|sql| words(sql))
            .any(|word| other.marks(word))
    }

    /// Whether this job has a mark, and `other` marks none of the columns by which it knows a marked row.
    /// The two may still both set a column such as `updated_at`.
    fn keeps_own_state_beside(&self, other: &Self) -> bool {
        let Some(entries) = self.mark.as_ref().map(|mark| mark.entries()) else {
            return false;
        };
        let telling = entries
            .iter()
            .filter(|(_, value)| Self::tells_status(value));
        let mut state: Vec<&str> = telling.map(|(column, _)| column.as_str()).collect();
        if self.filter.is_none() {
            state.truncate(1);
        }
        if state.is_empty() {
            state.extend(self.marked_columns().take(1));
        }
        state.extend(
            self.filter
                .iter()
                .flat_map(|sql| words(sql))
                .filter(|word| self.marks(word)),
        );
        !state.iter().any(|column| other.marks(column))
    }

    /// Whether one job's `where` only adds conditions to the other's, so that all its rows are the other's too.
    pub fn surely_overlaps(&self, earlier: &Self) -> bool {
        let (Some(own), Some(other)) = (self.conditions(), earlier.conditions()) else {
            return false;
        };
        let is_within =
            |some: &[String], all: &[String]| some.iter().all(|condition| all.contains(condition));
        // A condition on one job's mark may ask for the rows that it has finished.
        let follows = |conditions: &[String], marker: &Self, markers_own: &[String]| {
            conditions
                .iter()
                .any(|one| !markers_own.contains(one) && words(one).any(|word| marker.marks(word)))
        };
        let follows_it = follows(&own, earlier, &other) || follows(&other, self, &own);
        !follows_it && (is_within(&own, &other) || is_within(&other, &own))
    }

    /// The conditions that AND joins in `where`. `None` if the rows depend on more than such a list.
    fn conditions(&self) -> Option<Vec<String>> {
        let filter = self.filter.as_deref().unwrap_or_default();
        let is_or = |word: &str| word.eq_ignore_ascii_case("or");
        if self.select.is_some() || words(filter).any(is_or) {
            return None;
        }
        let tokens: Vec<&str> = filter.split_whitespace().collect();
        let conditions = tokens
            .split(|token| token.eq_ignore_ascii_case("and"))
            .map(|tokens| tokens.join(" "));
        Some(
            conditions
                .filter(|condition| !condition.is_empty())
                .collect(),
        )
    }
}
