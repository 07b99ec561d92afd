//! `pitcher_lookup` is a sparse index of the results.
//!
//! An index entry for every result would cost a good part of sending it. But neighbours mostly
//! share their status and all but the end of their key, so one row here stands for a whole run of
//! them. The day comes first in the key, which keeps inserts among a few pages however much is
//! stored.

use std::collections::VecDeque;

use chrono::{DateTime, TimeDelta, Utc};
use md5::{Digest, Md5};
use uuid::{Builder, Uuid};

use super::Repository;
use crate::db::{Connection, FromRow, Sql, Values, row_struct, sql};
use crate::error::Result;
use crate::message::time_of;

const PAGE_SIZE: usize = 1000;
/// Nearly every message ends within this long of its id's time. If some end later, an extra row
/// under day 0 spans from the oldest of them to the time they were stored, so that a search by time
/// finds them.
const USUAL_DELAY: TimeDelta = TimeDelta::seconds(5);

/// What results can be found by.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Term<'a> {
    Any,
    Status(&'a str),
    KeyPrefix(&'a str),
    /// The recipient in its canonical spelling, or `None` if the job named no such column at the
    /// time.
    Recipient(Option<&'a str>),
}

impl<'a> Term<'a> {
    /// Returns the term for a status. `SENT` and `DELIVERED` have none, because nearly all results
    /// have one of them, and a search through all results finds them as quickly.
    pub fn status(name: &'a str) -> Option<Self> {
        (!["SENT", "DELIVERED"].contains(&name)).then_some(Self::Status(name))
    }

    /// Returns the term for a key. It leaves out up to three final digits, so that neighbouring
    /// keys share it.
    pub fn key(key: &'a str) -> Self {
        let digits = key
            .bytes()
            .rev()
            .take(3)
            .take_while(u8::is_ascii_digit)
            .count();
        Self::KeyPrefix(&key[..key.len() - digits])
    }

    /// Returns the number that stands for this term in the table. It is stored, so it must never
    /// change.
    fn number(self) -> i64 {
        let (kind, text) = match self {
            Self::Any => return 0,
            Self::Recipient(None) => return 1,
            Self::Status(name) => ("s", name),
            Self::KeyPrefix(prefix) => ("k", prefix),
            Self::Recipient(Some(recipient)) => ("r", recipient),
        };
        let digest = Md5::new().chain_update(kind).chain_update(text).finalize();
        i64::from_le_bytes(digest[..8].try_into().expect("eight bytes"))
    }
}

row_struct! {
    /// The results from one id to another, both included.
    #[derive(Debug, Clone, Copy)]
    pub(super) struct Stretch {
        pub first: Uuid = "first_id",
        pub last: Uuid = "last_id",
        /// How many of those results have the term.
        pub results: usize,
    }
}

impl Stretch {
    pub fn of(id: Uuid) -> Self {
        Self {
            first: id,
            last: id,
            results: 1,
        }
    }
}

/// Returns the lowest id of `time`. An id starts with the time its row was read, so the primary key
/// finds results by time.
pub(super) fn first_id_at(time: DateTime<Utc>) -> Uuid {
    Builder::from_unix_timestamp_millis(time.timestamp_millis().max(0) as u64, &[0; 10]).into_uuid()
}

fn day_of(id: Uuid) -> i64 {
    time_of(id).map_or(0, |time| time.timestamp() / 86_400)
}

/// The rows for the results of one transaction.
#[derive(Default)]
pub(super) struct LookupEntries(Vec<(i64, Stretch)>);

impl LookupEntries {
    /// Adds the results with these `ids`, which are neighbours in time, under one term each.
    pub fn add<'a>(&mut self, ids: &[Uuid], terms: impl Iterator<Item = Option<Term<'a>>>) {
        let mut previous = None;
        for (&id, term) in ids.iter().zip(terms) {
            match (term, self.0.last_mut()) {
                (None, _) => {}
                (_, Some((_, stretch))) if term == previous => {
                    *stretch = Stretch {
                        first: stretch.first.min(id),
                        last: stretch.last.max(id),
                        results: stretch.results + 1,
                    };
                }
                (Some(term), _) => self.0.push((term.number(), Stretch::of(id))),
            }
            previous = term;
        }
    }

    pub fn insert(
        mut self,
        connection: &mut Connection,
        job: &str,
        instance_id: i64,
    ) -> Result<()> {
        let Some(oldest) = self.0.iter().map(|(_, stretch)| stretch.first).min() else {
            return Ok(());
        };
        if oldest < first_id_at(Utc::now() - USUAL_DELAY) {
            connection.execute(&sql!(
                "INSERT INTO pitcher_lookup \
                 (job_name, day, term, last_id, job_instance_id, first_id, results) \
                 VALUES (?, 0, 0, ?, ?, ?, 0)",
                job,
                Uuid::now_v7(),
                instance_id,
                oldest
            ))?;
        }
        self.0.sort_unstable_by_key(|(term, _)| *term);
        let stretches = self.0.iter().map(|(_, stretch)| stretch);
        connection.insert_all(
            "pitcher_lookup",
            vec![
                ("job_name", Values::same(job)),
                (
                    "day",
                    Values::alike(stretches.clone().map(|stretch| day_of(stretch.last))),
                ),
                ("term", Values::each(self.0.iter().map(|(term, _)| *term))),
                (
                    "last_id",
                    Values::each(stretches.clone().map(|stretch| stretch.last)),
                ),
                ("job_instance_id", Values::same(instance_id)),
                (
                    "first_id",
                    Values::each(stretches.clone().map(|stretch| stretch.first)),
                ),
                (
                    "results",
                    Values::each(stretches.map(|stretch| stretch.results)),
                ),
            ],
        )
    }
}

/// Returns the statement that lists a stored result under the status that a receipt is about to
/// give it, if that status has a term.
pub(super) fn add_status(id: Uuid, status: &str) -> Option<Sql<'static>> {
    Some(sql!(
        "INSERT INTO pitcher_lookup \
         (job_name, day, term, last_id, job_instance_id, first_id, results) \
         SELECT job_name, ?, ?, message_id, job_instance_id, message_id, 1 \
         FROM pitcher_result WHERE message_id = ?",
        day_of(id),
        Term::status(status)?.number(),
        id,
    ))
}

/// Returns a statement that deletes up to `limit` rows that end before `before` and whose results
/// are gone.
pub(super) fn prune(
    repository: &Repository,
    job: &str,
    before: Uuid,
    limit: usize,
) -> Sql<'static> {
    const KEY: &str = "job_name, day, term, last_id, job_instance_id";
    let stale = format!(
        "pitcher_lookup WHERE job_name = ? AND day <= ? AND last_id < ? AND NOT EXISTS (SELECT 1 FROM pitcher_result r \
         WHERE r.message_id BETWEEN first_id AND last_id AND r.job_name = pitcher_lookup.job_name) LIMIT {limit}"
    );
    let stale = sql!(stale, job, day_of(before), before);
    repository
        .dialect()
        .delete_limited("pitcher_lookup", KEY, &stale)
        .replanned()
}

/// Returns an id that no result that ended since `time` is below.
pub(super) fn lowest_id_since(
    repository: &Repository,
    job: &str,
    time: DateTime<Utc>,
) -> Result<Uuid> {
    let first = repository.db.dialect().as_text("first_id");
    let query = format!(
        "SELECT {first} AS id FROM pitcher_lookup WHERE job_name = ? AND day = 0 AND term = 0 AND last_id >= ? \
         ORDER BY first_id LIMIT 1"
    );
    let query = sql!(query, job, first_id_at(time)).replanned();
    let late = repository.db.run(|connection| connection.value(&query))?;
    Ok(first_id_at(time - USUAL_DELAY).min(late.unwrap_or(Uuid::max())))
}

/// Reads the stretches that have one of some terms, a page at a time and the newest first.
pub(super) struct Stretches<'a> {
    repository: &'a Repository,
    job: &'a str,
    terms: Vec<i64>,
    since: Uuid,
    /// The days that are left. The last of them is being read, downwards from the id `through`.
    days: std::ops::Range<i64>,
    through: Uuid,
    page: VecDeque<Stretch>,
}

impl<'a> Stretches<'a> {
    pub fn new(
        repository: &'a Repository,
        job: &'a str,
        terms: &[Term<'_>],
        since: Uuid,
    ) -> Result<Self> {
        let day = |end: &str| {
            let query = sql!(
                format!("SELECT {end}(day) FROM pitcher_lookup WHERE job_name = ? AND day > 0"),
                job
            )
            .replanned();
            repository.db.run(|connection| connection.number(&query))
        };
        Ok(Self {
            repository,
            job,
            terms: terms.iter().map(|term| term.number()).collect(),
            since,
            days: day("MIN")?.max(day_of(since))..day("MAX")? + 1,
            through: Uuid::max(),
            page: VecDeque::new(),
        })
    }

    pub fn next(&mut self) -> Result<Option<Stretch>> {
        while self.page.is_empty() && !self.days.is_empty() {
            self.page = self.read_page()?.into();
            match self.page.get(PAGE_SIZE - 1) {
                // Others may end with the same id, so the next page starts with all of them.
                Some(last) => {
                    self.through = last.last;
                    self.page.retain(|stretch| stretch.last > self.through);
                }
                None => self.days.end -= 1,
            }
        }
        Ok(self.page.pop_front())
    }

    fn read_page(&self) -> Result<Vec<Stretch>> {
        let db = &self.repository.db;
        let columns = Stretch::columns(db.dialect());
        let mut query = sql!(
            format!(
                "SELECT {columns} FROM pitcher_lookup \
                 WHERE job_name = ? AND day = ? AND last_id BETWEEN ? AND ? AND term IN "
            ),
            self.job,
            self.days.end - 1,
            self.since,
            self.through,
        );
        query
            .list(self.terms.iter().copied())
            .push(&format!(" ORDER BY last_id DESC LIMIT {PAGE_SIZE}"));
        let query = query.replanned();
        db.run(|connection| connection.rows(&query))
    }
}
