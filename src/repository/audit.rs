//! `pitcher_audit`: what operators have asked for, which is also how they reach a relay's master.
//!
//! A row is open until it is carried out, so a crash cannot leave a `cancel` half done, and a pause
//! outlives every process.

use std::sync::Arc;

use chrono::{DateTime, Local, Utc};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::result::read_id;
use super::watch::Watched;
use super::{Repository, watch};
use crate::db::{Connection, Value, sql};
use crate::error::{Error, Result};
use crate::message::time_of;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "lowercase")]
pub(crate) enum OperatorCommand {
    Pause {
        except_urgent: bool,
    },
    Resume,
    Cancel {
        #[serde(rename = "where")]
        condition: String,
    },
    Replay(Replay),
    Abandon {
        execution: i64,
    },
    Restart,
    Stop,
    Prune,
}

/// Which results to send again.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Replay {
    pub status: String,
    pub id: Option<Uuid>,
    pub since: Option<DateTime<Utc>>,
    /// What ends later was not among those that the operator was shown.
    pub ended_by: DateTime<Utc>,
    /// Whether the results of an earlier replay count.
    pub again: bool,
    /// Text that a result's response must contain.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub response: Option<String>,
}

impl Replay {
    /// `SENT` is for messages that a gateway only seemed to accept. A `DELIVERED` one would surely be doubled.
    pub const STATUSES: [&str; 7] = [
        "SENT",
        "REJECTED",
        "FAILED",
        "EXPIRED",
        "CANCELLED",
        "UNKNOWN",
        "UNDELIVERED",
    ];

    /// Whether the gateway gave its final word on them. Any other keeps its id, so that the gateway can
    /// drop a repeat; these get a new one, so that it does not.
    pub fn was_turned_down(&self) -> bool {
        ["REJECTED", "UNDELIVERED"].contains(&self.status.as_str())
    }

    /// Whether its messages may have arrived after all.
    pub fn is_in_doubt(&self) -> bool {
        ["SENT", "UNKNOWN", "FAILED"].contains(&self.status.as_str())
    }
}

/// An action that is still open.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct OpenCommand {
    pub id: Uuid,
    pub command: OperatorCommand,
}

/// Which messages a pause stops.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pause {
    All,
    ExceptUrgent,
}

impl OpenCommand {
    pub fn pause(&self) -> Option<Pause> {
        match self.command {
            OperatorCommand::Pause {
                except_urgent: true,
            } => Some(Pause::ExceptUrgent),
            OperatorCommand::Pause {
                except_urgent: false,
            } => Some(Pause::All),
            _ => None,
        }
    }
}

/// Returns the strictest pause among `open`, if there is one.
pub(crate) fn pause_among(open: &[OpenCommand]) -> Option<Pause> {
    open.iter().filter_map(OpenCommand::pause).min()
}

pub(crate) type WatchedCommands = Arc<Watched<Vec<OpenCommand>>>;

#[derive(Debug, Serialize)]
pub(crate) struct AuditEntry {
    pub job: String,
    #[serde(flatten)]
    pub action: OperatorCommand,
    pub operator: String,
    pub asked_at: Option<DateTime<Local>>,
    /// How many messages, executions or results it concerned. `None` while it is open.
    pub affected: Option<i64>,
    pub error: Option<String>,
}

/// The oldest first.
pub(super) fn select_open(connection: &mut Connection, job: &str) -> Result<Vec<OpenCommand>> {
    let id = connection.dialect().as_text("audit_id");
    let query =
        format!("SELECT {id}, detail FROM pitcher_audit WHERE job_name = ? AND done_at IS NULL");
    let mut open = connection.all(&sql!(query, job), |row| {
        Ok(OpenCommand {
            id: read_id(row, 0)?,
            command: parse(row.bytes(1))?,
        })
    })?;
    open.sort_by_key(|instruction| instruction.id);
    Ok(open)
}

fn parse(detail: &[u8]) -> Result<OperatorCommand> {
    serde_json::from_slice(detail)
        .map_err(|error| Error::Failed(format!("pitcher_audit is unreadable: {error}")))
}

fn now() -> Value<'static> {
    Value::Instant(Utc::now().timestamp_micros())
}

/// Opens a row.
pub(crate) fn open(
    repository: &Repository,
    job: &str,
    action: &OperatorCommand,
    operator: &str,
) -> Result<Uuid> {
    let (id, detail) = (
        Uuid::now_v7(),
        serde_json::to_value(action).expect("plain data"),
    );
    let insert = sql!(
        "INSERT INTO pitcher_audit (audit_id, job_name, action, detail, operator, asked_at) VALUES (?, ?, ?, ?, ?, ?)",
        id,
        job,
        detail["action"].as_str(),
        detail.to_string(),
        operator,
        now(),
    );
    match repository.db.run(|connection| connection.execute(&insert)) {
        Ok(_) | Err(Error::Duplicate(_)) => Ok(id),
        Err(error) => Err(error),
    }
}

/// Closes a row with how many things it concerned, or why it was not carried out.
pub(crate) fn close(repository: &Repository, id: Uuid, outcome: &Result<usize>) -> Result<()> {
    let error = outcome
        .as_ref()
        .err()
        .map(|error| crate::privacy::clean(&error.to_string()).replace('\0', ""));
    let update = sql!(
        "UPDATE pitcher_audit SET done_at = ?, affected = ?, error = ? WHERE audit_id = ? AND done_at IS NULL",
        now(),
        *outcome.as_ref().unwrap_or(&0),
        error,
        id,
    );
    repository
        .db
        .run(|connection| connection.execute(&update))
        .map(drop)
}

pub(crate) fn open_commands(repository: &Repository, job: &str) -> Result<Vec<OpenCommand>> {
    repository.db.run(|connection| select_open(connection, job))
}

pub(crate) fn watch_open_commands(
    repository: &Repository,
    job: &str,
    on_change: impl Fn() + Send + 'static,
) -> Result<WatchedCommands> {
    let name = job.to_owned();
    Ok(watch::start(
        repository,
        open_commands(repository, job)?,
        move |connection| select_open(connection, &name),
        on_change,
    ))
}

/// The row `id`, or else the latest few.
pub(crate) fn entries(repository: &Repository, id: Option<Uuid>) -> Result<Vec<AuditEntry>> {
    let columns = repository.db.dialect().as_text("audit_id")
        + " AS id, job_name, detail, operator, affected, error";
    let query = match id {
        Some(id) => sql!(
            format!("SELECT {columns} FROM pitcher_audit WHERE audit_id = ?"),
            id
        ),
        None => sql!(format!(
            "SELECT {columns} FROM pitcher_audit ORDER BY audit_id DESC LIMIT 10"
        )),
    };
    repository.db.run(|connection| {
        connection.all(&query, |row| {
            Ok(AuditEntry {
                asked_at: time_of(read_id(row, 0)?).map(Into::into),
                job: row.text(1),
                action: parse(row.bytes(2))?,
                operator: row.text(3),
                affected: row.optional_int(4)?,
                error: Some(row.text(5)).filter(|error| !error.is_empty()),
            })
        })
    })
}
