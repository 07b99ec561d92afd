//! `pitcher_ticket` records the work that is handed to workers. The broker only carries the
//! tickets' names.
//!
//! A worker claims a ticket by taking the lease of the same name, and then checking that the ticket
//! is still open. So a ticket that the broker loses or repeats is harmless.

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

use super::Repository;
use super::lease::{Acquire, Lease, acquire};
use super::node::Node;
use super::writes::Writes;
use crate::db::{Dialect, FromRow, Sql, row_struct, sql};
use crate::error::Result;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Ticket {
    Step { execution_id: i64, step_id: i64 },
    Chunk { instance_id: i64, number: usize },
}

/// The broker has a queue for each kind.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum TicketKind {
    Step,
    Chunk,
}

impl TicketKind {
    pub const ALL: [Self; 2] = [Self::Step, Self::Chunk];

    pub fn name(self) -> &'static str {
        match self {
            Self::Step => "step",
            Self::Chunk => "chunk",
        }
    }
}

impl Ticket {
    pub fn kind(self) -> TicketKind {
        match self {
            Self::Step { .. } => TicketKind::Step,
            Self::Chunk { .. } => TicketKind::Chunk,
        }
    }

    pub fn parse(name: &str) -> Option<Self> {
        match name.split('-').collect::<Vec<_>>()[..] {
            ["@step", execution, step] => Some(Self::Step {
                execution_id: execution.parse().ok()?,
                step_id: step.parse().ok()?,
            }),
            ["@chunk", instance, number] => Some(Self::Chunk {
                instance_id: instance.parse().ok()?,
                number: number.parse().ok()?,
            }),
            _ => None,
        }
    }

    pub(super) fn insert(self, dialect: Dialect, job: &str) -> Sql<'static> {
        let insert = format!(
            "INSERT INTO pitcher_ticket (name, job_name, published_ms) VALUES (?, ?, {})",
            dialect.now_millis()
        );
        sql!(insert, self.to_string(), job.to_owned())
    }

    fn delete(self) -> Sql<'static> {
        sql!(
            "DELETE FROM pitcher_ticket WHERE name = ?",
            self.to_string()
        )
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Step {
                execution_id,
                step_id,
            } => write!(out, "@step-{execution_id}-{step_id}"),
            Self::Chunk {
                instance_id,
                number,
            } => write!(out, "@chunk-{instance_id}-{number}"),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum TicketState {
    Waiting,
    Claimed,
    /// The worker has done what it could. The text says why some work is left, and is empty if none
    /// is.
    Ended(String),
}

/// Returns a join of the tickets `t` with their lease `l` and its live holder `n`.
pub(super) fn with_holders(dialect: Dialect) -> String {
    format!(
        "pitcher_ticket t LEFT JOIN pitcher_lease l ON l.job_name = t.name \
         LEFT JOIN pitcher_node n ON n.job_name = t.name AND n.node_id = l.node_id AND n.expires_ms > {}",
        dialect.now_millis()
    )
}

/// Returns the job of `ticket`, if the ticket is open.
pub(crate) fn job_of(repository: &Repository, ticket: Ticket) -> Result<Option<String>> {
    let query = sql!(
        "SELECT job_name FROM pitcher_ticket WHERE name = ? AND ending IS NULL",
        ticket.to_string()
    );
    repository.db.run(|connection| connection.value(&query))
}

/// Claims `ticket` and returns its lease. Returns `None` if another worker has claimed it, or it is
/// no longer open.
pub(crate) fn claim(repository: &Repository, ticket: Ticket, job: &str) -> Result<Option<Lease>> {
    let Acquire::Won(lease) = acquire(repository, &ticket.to_string(), job, &Node::this_process())?
    else {
        return Ok(None);
    };
    match job_of(repository, ticket)? {
        Some(_) => Ok(Some(lease)),
        None => lease.commit_and_delete(Writes::default()).map(|()| None),
    }
}

/// Removes `ticket` unless a worker has claimed it, and returns whether it did.
pub(crate) fn withdraw(repository: &Repository, ticket: Ticket, job: &str) -> Result<bool> {
    match acquire(repository, &ticket.to_string(), job, &Node::this_process())? {
        Acquire::Won(lease) => finish(&lease, ticket).map(|()| true),
        Acquire::Held(_) => Ok(false),
    }
}

row_struct! {
    struct TicketRow {
        name: String,
        ending: Option<String>,
        is_claimed: bool = "n.node_id IS NOT NULL",
    }
}

/// Returns the state of each chunk ticket of an instance.
pub(crate) fn states(
    repository: &Repository,
    instance_id: i64,
) -> Result<HashMap<Ticket, TicketState>> {
    let columns = TicketRow::columns(repository.db.dialect());
    let tickets = with_holders(repository.db.dialect());
    let query = sql!(
        format!("SELECT {columns} FROM {tickets} WHERE t.name LIKE ?"),
        format!("@chunk-{instance_id}-%")
    );
    let rows: Vec<TicketRow> = repository.db.run(|connection| connection.rows(&query))?;
    let mut states = HashMap::new();
    for row in rows {
        let state = match row.ending {
            Some(cause) => TicketState::Ended(cause),
            None if row.is_claimed => TicketState::Claimed,
            None => TicketState::Waiting,
        };
        if let Some(ticket) = Ticket::parse(&row.name) {
            states.insert(ticket, state);
        }
    }
    Ok(states)
}

/// Returns the open, unclaimed tickets that the caller should publish again, and marks them as
/// published. They are those whose worker is gone, and those last published more than `age` ago.
pub(crate) fn unclaimed(repository: &Repository, kind: &str, age: Duration) -> Result<Vec<Ticket>> {
    let dialect = repository.db.dialect();
    let now = dialect.now_millis();
    let query = format!(
        "SELECT t.name FROM {} WHERE t.name LIKE ? AND t.ending IS NULL AND n.node_id IS NULL \
             AND t.published_ms < {now} - CASE WHEN l.job_name IS NULL THEN ? ELSE 1000 END \
             ORDER BY t.published_ms LIMIT 100",
        with_holders(dialect)
    );
    repository.db.run_once(|connection| {
        let query = sql!(query, format!("@{kind}-%"), age.as_millis() as i64);
        let names: Vec<String> = connection.values(&query)?;
        for name in &names {
            connection.execute(&sql!(
                format!("UPDATE pitcher_ticket SET published_ms = {now} WHERE name = ?"),
                name
            ))?;
        }
        Ok(names
            .iter()
            .filter_map(|name| Ticket::parse(name))
            .collect())
    })
}

/// Opens `ticket` anew. A worker that claimed it under an earlier master simply goes on.
pub(crate) fn issue(lease: &Lease, ticket: Ticket) -> Result<()> {
    lease.commit(&Writes(vec![
        ticket.delete(),
        ticket.insert(lease.repository().db.dialect(), lease.job()),
    ]))
}

/// Removes the ticket that this lease is for, and the lease with it.
pub(crate) fn finish(lease: &Lease, ticket: Ticket) -> Result<()> {
    lease.commit_and_delete(Writes(vec![ticket.delete()]))
}

/// Tells the master that this ticket's worker has done what it can.
pub(crate) fn end(lease: &Lease, ticket: Ticket, cause: &str) -> Result<()> {
    let update = sql!(
        "UPDATE pitcher_ticket SET ending = ? WHERE name = ?",
        crate::privacy::clean(cause),
        ticket.to_string()
    );
    lease.commit_and_delete(Writes(vec![update]))
}
