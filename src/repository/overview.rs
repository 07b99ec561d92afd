//! How a job is doing, from the repository alone. Every age is by the database's clock.

use std::time::Duration;

use serde::Serialize;

use super::audit::OpenCommand;
use super::execution::BatchStatus;
use super::instance::OPEN;
use super::streak::Streak;
use super::{Repository, audit, node, streak, ticket};
use crate::db::{Record, sql};
use crate::error::Result;

#[derive(Debug, Default)]
pub(crate) struct Overview {
    pub instructions: Vec<OpenCommand>,
    pub nodes: Vec<NodeView>,
    /// Messages that are read and not yet settled.
    pub queued: i64,
    /// Not counting those that wait for the sending window.
    pub oldest_queued_ms: Option<i64>,
    /// The last failed execution of an instance that is still open, and why it failed.
    pub failure: Option<(i64, String)>,
    pub streaks: Vec<Streak>,
}

/// A live process, in one of its roles.
#[derive(Debug, Clone, Serialize)]
pub(crate) struct NodeView {
    pub name: String,
    pub role: String,
    #[serde(skip)]
    pub polled_ms_ago: i64,
    /// As it was given to [`super::Node::report_gateways`].
    #[serde(skip)]
    pub gateways: String,
    /// Why it cannot queue some waiting rows.
    #[serde(skip)]
    pub stranded: Option<String>,
}

/// `lease` names what the job's daemon holds.
pub(crate) fn load(repository: &Repository, job: &str, lease: &str) -> Result<Overview> {
    let now = repository.db.dialect().now_millis();
    let nodes = format!(
        "SELECT role, host, pid, {now} - polled_ms, gateways, stranded FROM pitcher_node WHERE expires_ms > {now} \
             AND (job_name IN (?, ?) OR job_name IN (SELECT name FROM pitcher_ticket t WHERE t.job_name = ?)) \
             ORDER BY role, host, pid"
    );
    // Only the sending window puts off an instance that has not failed.
    let chunks = format!(
        "SELECT unsettled, {now} - read_ms, (SELECT COUNT(*) FROM pitcher_instance p \
             WHERE p.job_instance_id = c.job_instance_id AND p.failures = 0 AND p.retry_ms > {now}) \
             FROM pitcher_chunk c WHERE job_name = ?"
    );
    // LOWER and the sum keep the planner on the few open instances, and off all executions.
    let failure = format!(
        "SELECT e.JOB_EXECUTION_ID, e.EXIT_MESSAGE FROM pitcher_instance p \
             JOIN BATCH_JOB_EXECUTION e ON e.JOB_INSTANCE_ID = p.job_instance_id \
             WHERE {OPEN} AND LOWER(e.STATUS) = 'failed' ORDER BY e.JOB_EXECUTION_ID + 0 DESC LIMIT 1"
    );
    repository.db.run(|connection| {
        let chunks = connection.all(&sql!(chunks, job), |row| {
            Ok((
                row.int(0)?,
                (row.int(2)? == 0).then_some(row.int(1)?.max(0)),
            ))
        })?;
        Ok(Overview {
            instructions: audit::select_open(connection, job)?,
            nodes: connection.all(&sql!(nodes, job, lease, job), read_node)?,
            queued: chunks.iter().map(|(unsettled, _)| unsettled).sum(),
            oldest_queued_ms: chunks.iter().filter_map(|(_, age)| *age).max(),
            streaks: streak::select(connection, job)?,
            failure: connection.first(&sql!(failure, job).replanned(), |row| {
                Ok((row.int(0)?, row.text(1)))
            })?,
        })
    })
}

/// An execution of an open instance that is not getting on, although it has not failed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Interrupted {
    /// It counts as running, but no live process holds its job.
    Crashed(i64),
    Stopped(i64),
}

pub(crate) fn interrupted(repository: &Repository, job: &str) -> Result<Vec<Interrupted>> {
    let query = format!(
        "SELECT e.JOB_EXECUTION_ID, e.STATUS, p.handed_over + (SELECT COUNT(*) FROM pitcher_lease l \
             JOIN pitcher_node n ON n.job_name = l.job_name AND n.node_id = l.node_id \
             WHERE l.job_name = p.job_name AND n.expires_ms > {}) \
             FROM pitcher_instance p JOIN BATCH_JOB_EXECUTION e ON e.JOB_EXECUTION_ID = p.job_execution_id WHERE {OPEN}",
        repository.db.dialect().now_millis()
    );
    let read = |row: &Record| {
        Ok(match BatchStatus::parse(&row.text(1)) {
            BatchStatus::Stopped => Some(Interrupted::Stopped(row.int(0)?)),
            status if status.is_running() && row.int(2)? == 0 => {
                Some(Interrupted::Crashed(row.int(0)?))
            }
            _ => None,
        })
    };
    Ok(repository
        .db
        .run(|connection| connection.all(&sql!(query, job), read))?
        .into_iter()
        .flatten()
        .collect())
}

/// Whether a ticket of `job` has waited for `age`, and no worker has published it again or claimed it.
pub(crate) fn lacks_worker(repository: &Repository, job: &str, age: Duration) -> Result<bool> {
    let dialect = repository.db.dialect();
    let query = format!(
        "SELECT COUNT(*) FROM {} WHERE t.job_name = ? AND t.ending IS NULL AND n.node_id IS NULL AND t.published_ms < {} - ?",
        ticket::with_holders(dialect),
        dialect.now_millis()
    );
    Ok(repository
        .db
        .run(|connection| connection.number(&sql!(query, job, age.as_millis() as i64)))?
        > 0)
}

fn read_node(row: &Record) -> Result<NodeView> {
    let name = node::label(&row.text(1), row.int(2)?);
    Ok(NodeView {
        name,
        role: row.text(0),
        polled_ms_ago: row.int(3)?,
        gateways: row.text(4),
        stranded: Some(row.text(5)).filter(|reason| !reason.is_empty()),
    })
}
