//! `pitcher_lookup`: a sparse index of the results.
//!
//! An index entry for every result would cost a good part of sending it. But neighbours mostly share
//! their status and all but the end of their key, so one row here stands for a whole run of them.
//! The day comes first in the key, which keeps inserts among a few pages however much is stored.

use std::collections::VecDeque;

use chrono::{DateTime, TimeDelta, Utc};
use md5::{Digest, Md5};
use uuid::Uuid;

use super::Repository;
use super::result::{first_id_at, read_id};
use crate::db::{Connection, Dialect, Sql, Values, sql};
use crate::error::Result;
use crate::message::time_of;

const PAGE: usize = 1000;
/// Nearly every message ends within this long of its id's time. Where some do not, a row under day 0
/// spans from the oldest of them to the time they were stored.
const PROMPT: TimeDelta = TimeDelta::seconds(5);

/// What results can be found by.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Term<'a> {
    Any,
    Status(&'a str),
    Stem(&'a str),
    /// In its canonical spelling. `None` while the job named no such column.
    Recipient(Option<&'a str>),
}

impl<'a> Term<'a> {
    /// Nearly all are `SENT` or `DELIVERED`, and so are found among any.
    pub fn status(name: &'a str) -> Option<Self> {
        (!["SENT", "DELIVERED"].contains(&name)).then_some(Self::Status(name))
    }

    /// A key without the last three digits.
    pub fn key(key: &'a str) -> Self {
        let digits = key
            .bytes()
            .rev()
            .take(3)
            .take_while(u8::is_ascii_digit)
            .count();
        Self::Stem(&key[..key.len() - digits])
    }

    /// This is a stored format.
    fn number(self) -> i64 {
        let (kind, text) = match self {
            Self::Any => return 0,
            Self::Recipient(None) => return 1,
            Self::Status(name) => ("s", name),
            Self::Stem(stem) => ("k", stem),
            Self::Recipient(Some(recipient)) => ("r", recipient),
        };
        let digest = Md5::new().chain_update(kind).chain_update(text).finalize();
        i64::from_le_bytes(digest[..8].try_into().expect("eight bytes"))
    }
}

/// Results from one id to another, of which `results` had the term.
#[derive(Debug, Clone, Copy)]
pub(super) struct Stretch {
    pub first: Uuid,
    pub last: Uuid,
    pub results: usize,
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

fn day_of(id: Uuid) -> i64 {
    time_of(id).map_or(0, |time| time.timestamp() / 86_400)
}

/// The rows for the results of one transaction.
#[derive(Default)]
pub(super) struct Entries(Vec<(i64, Stretch)>);

impl Entries {
    /// Adds the results with these `ids`, which are neighbours in time, under one term each.
    pub fn add<'a>(&mut self, ids: &[Uuid], terms: impl Iterator<Item = Option<Term<'a>>>) {
        let mut previous = None;
        for (&id, term) in ids.iter().zip(terms) {
            match (term, self.0.last_mut()) {
                (None, _) => {}
                (_, Some((_, run))) if term == previous => {
                    *run = Stretch {
                        first: run.first.min(id),
                        last: run.last.max(id),
                        results: run.results + 1,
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
        let Some(oldest) = self.0.iter().map(|(_, run)| run.first).min() else {
            return Ok(());
        };
        if oldest < first_id_at(Utc::now() - PROMPT) {
            connection.execute(&sql!(
                "INSERT INTO pitcher_lookup VALUES (?, 0, 0, ?, ?, ?, 0)",
                job,
                Uuid::now_v7(),
                instance_id,
                oldest
            ))?;
        }
        self.0.sort_unstable_by_key(|(term, _)| *term);
        let runs = self.0.iter().map(|(_, run)| run);
        connection.insert_all(
            "pitcher_lookup",
            vec![
                ("job_name", Values::same(job)),
                (
                    "day",
                    Values::alike(runs.clone().map(|run| day_of(run.last))),
                ),
                ("term", Values::each(self.0.iter().map(|(term, _)| *term))),
                ("last_id", Values::each(runs.clone().map(|run| run.last))),
                ("job_instance_id", Values::same(instance_id)),
                ("first_id", Values::each(runs.clone().map(|run| run.first))),
                ("results", Values::each(runs.map(|run| run.results))),
            ],
        )
    }
}

/// Adds a stored result under a status that a receipt is about to give it.
pub(super) fn add_status(id: Uuid, status: &str) -> Option<Sql<'static>> {
    Some(sql!(
        "INSERT INTO pitcher_lookup SELECT job_name, ?, ?, message_id, job_instance_id, message_id, 1 \
         FROM pitcher_result WHERE message_id = ?",
        day_of(id),
        Term::status(status)?.number(),
        id,
    ))
}

/// Removes some of the rows before `id` whose results are gone.
pub(super) fn prune(dialect: Dialect, job: &str, before: Uuid, limit: usize) -> Sql<'_> {
    const KEY: &str = "job_name, day, term, last_id, job_instance_id";
    let stale = format!(
        "pitcher_lookup WHERE job_name = ? AND day <= ? AND last_id < ? AND NOT EXISTS (SELECT 1 FROM pitcher_result r \
         WHERE r.message_id BETWEEN first_id AND last_id AND r.job_name = pitcher_lookup.job_name) LIMIT {limit}"
    );
    let delete = match dialect {
        Dialect::Mysql => format!("DELETE FROM {stale}"),
        _ => format!("DELETE FROM pitcher_lookup WHERE ({KEY}) IN (SELECT {KEY} FROM {stale})"),
    };
    sql!(delete, job, day_of(before), before).replanned()
}

/// No result that ended since `time` has a lower id than this.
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
    let late = repository
        .db
        .run(|connection| connection.first(&query, |row| read_id(row, 0)))?;
    Ok(first_id_at(time - PROMPT).min(late.unwrap_or(Uuid::max())))
}

/// The stretches that have one of some terms, by their last id and the newest first.
pub(super) struct Stretches<'a> {
    repository: &'a Repository,
    job: &'a str,
    terms: Vec<i64>,
    since: Uuid,
    /// Those that are left. The last is being read, up to `through`.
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
            match self.page.get(PAGE - 1) {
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
        let [first, last] = ["first_id", "last_id"].map(|column| db.dialect().as_text(column));
        let mut query = sql!(
            format!(
                "SELECT {first}, {last} AS id, results FROM pitcher_lookup \
                 WHERE job_name = ? AND day = ? AND last_id BETWEEN ? AND ? AND term IN "
            ),
            self.job,
            self.days.end - 1,
            self.since,
            self.through,
        );
        query
            .list(self.terms.iter().copied())
            .push(&format!(" ORDER BY last_id DESC LIMIT {PAGE}"));
        let query = query.replanned();
        db.run(|connection| {
            connection.all(&query, |row| {
                Ok(Stretch {
                    first: read_id(row, 0)?,
                    last: read_id(row, 1)?,
                    results: row.int(2)? as usize,
                })
            })
        })
    }
}
