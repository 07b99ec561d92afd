//! Finding results.

use std::ops::ControlFlow;
use std::time::Instant;

use chrono::{DateTime, Utc};
use uuid::Uuid;

use super::Repository;
use super::lookup::{Stretch, Stretches, Term, lowest_id_since};
use super::result::read_id;
use crate::db::{Sql, Value};
use crate::error::Result;

/// How much one query covers.
const MOST_STRETCHES: usize = 200;
const MOST_RESULTS: usize = 500;

#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct ResultFilter<'a> {
    pub id: Option<Uuid>,
    pub key: Option<&'a str>,
    pub status: Option<&'a str>,
    /// In its canonical spelling. It only narrows the search: the caller checks each payload.
    pub recipient: Option<&'a str>,
    pub since: Option<DateTime<Utc>>,
    pub ended_by: Option<DateTime<Utc>>,
    /// When to give up.
    pub deadline: Option<Instant>,
    /// Leaves `response`, `receipt` and `payload` empty.
    pub brief: bool,
}

impl ResultFilter<'_> {
    fn terms(&self) -> Vec<Term<'_>> {
        match (self.key, self.recipient) {
            (Some(key), _) => vec![Term::key(key)],
            (_, Some(_)) => vec![Term::Recipient(self.recipient), Term::Recipient(None)],
            _ => vec![self.status.and_then(Term::status).unwrap_or(Term::Any)],
        }
    }
}

#[derive(Debug)]
pub(crate) struct StoredResult {
    pub id: Uuid,
    pub key: String,
    pub status: String,
    pub is_replay: bool,
    /// Why it cannot be replayed.
    pub no_replay: Option<String>,
    /// When its message expires, in milliseconds since 1970.
    pub expires_ms: Option<i64>,
    /// Whether the sending window leaves its message alone.
    pub any_hour: bool,
    pub gateway: String,
    pub response: String,
    pub receipt: String,
    pub payload: String,
}

/// Visits the results that `filter` lets through, the newest first.
pub(crate) fn each_result(
    repository: &Repository,
    job: &str,
    filter: &ResultFilter<'_>,
    mut visit: impl FnMut(StoredResult) -> ControlFlow<()>,
) -> Result<()> {
    if let Some(id) = filter.id {
        by_ids(repository, job, filter, &[id])?
            .into_iter()
            .for_each(|result| _ = visit(result));
        return Ok(());
    }
    let since = filter.since.map_or(Ok(Uuid::nil()), |time| {
        lowest_id_since(repository, job, time)
    })?;
    let mut stretches = Stretches::new(repository, job, &filter.terms(), since)?;
    // Stretches may overlap. What lies from this id up has been visited.
    let mut covered = Uuid::max();
    loop {
        let (mut batch, mut size) = (Vec::new(), 0);
        while batch.len() < MOST_STRETCHES
            && size < MOST_RESULTS
            && let Some(stretch) = stretches.next()?
        {
            size += stretch.results;
            batch.push(stretch);
        }
        let Some(lowest) = batch.iter().map(|stretch| stretch.first).min() else {
            return Ok(());
        };
        let found = results_in(repository, job, filter, &batch)?
            .into_iter()
            .rev();
        if found
            .filter(|result| (since..covered).contains(&result.id))
            .try_for_each(&mut visit)
            .is_break()
        {
            return Ok(());
        }
        covered = covered.min(lowest);
        if filter
            .deadline
            .is_some_and(|deadline| Instant::now() > deadline)
        {
            return Ok(());
        }
    }
}

/// Those of a few `ids` that `filter` lets through, the oldest first.
pub(crate) fn by_ids(
    repository: &Repository,
    job: &str,
    filter: &ResultFilter<'_>,
    ids: &[Uuid],
) -> Result<Vec<StoredResult>> {
    results_in(
        repository,
        job,
        filter,
        &Vec::from_iter(ids.iter().copied().map(Stretch::of)),
    )
}

fn results_in(
    repository: &Repository,
    job: &str,
    filter: &ResultFilter<'_>,
    stretches: &[Stretch],
) -> Result<Vec<StoredResult>> {
    let mut query = Sql::raw(format!(
        "SELECT {}, source_key, status, replay_of IS NOT NULL, no_replay, gateway, {}, expires_ms, any_hour FROM pitcher_result WHERE (",
        repository.db.dialect().as_text("message_id"),
        if filter.brief {
            "NULL, NULL, NULL"
        } else {
            "response, receipt, payload"
        },
    ));
    let (single, wide): (Vec<&Stretch>, _) = stretches
        .iter()
        .partition(|stretch| stretch.first == stretch.last);
    query.push("message_id IN ").list(
        single
            .iter()
            .map(|stretch| stretch.first)
            .chain([Uuid::nil()]),
    );
    for stretch in wide {
        query
            .push(" OR message_id BETWEEN ")
            .bind(stretch.first)
            .push(" AND ")
            .bind(stretch.last);
    }
    query.push(") AND job_name = ").bind(job);
    for (test, value) in [
        ("source_key = ", filter.key.map(Value::from)),
        ("status = ", filter.status.map(Value::from)),
        (
            "completed_at >= ",
            filter
                .since
                .map(|time| Value::Instant(time.timestamp_micros())),
        ),
        (
            "completed_at <= ",
            filter
                .ended_by
                .map(|time| Value::Instant(time.timestamp_micros())),
        ),
    ] {
        value.map(|value| query.push(" AND ").push(test).bind(value));
    }
    let query = query.replanned();
    let mut found = repository.db.run(|connection| {
        connection.all(&query, |row| {
            let [key, status, no_replay, gateway, response, receipt, payload] =
                [1, 2, 4, 5, 6, 7, 8].map(|column| row.text(column));
            let (is_replay, no_replay) = (
                row.int(3)? == 1,
                Some(no_replay).filter(|reason| !reason.is_empty()),
            );
            Ok(StoredResult {
                id: read_id(row, 0)?,
                key,
                status,
                is_replay,
                no_replay,
                expires_ms: row.optional_int(9)?,
                any_hour: row.int(10)? == 1,
                gateway,
                response,
                receipt,
                payload,
            })
        })
    })?;
    found.sort_unstable_by_key(|result| result.id);
    Ok(found)
}
