//! How a node competes for a lease.

use std::time::Instant;

use super::held::{Lease, role_of_holder};
use crate::db::{Connection, FromRow, row_struct, sql};
use crate::error::Result;
use crate::repository::node::{self, Node};
use crate::repository::{Repository, instance, preflight};

pub(crate) enum Acquire {
    Won(Lease),
    Held(Holder),
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Holder {
    pub name: String,
    /// The time of the holder's last heartbeat, which changes whenever it renews.
    pub seen_ms: i64,
}

row_struct! {
    struct HolderRow {
        host: String,
        pid: i64,
        seen_ms: i64,
    }
}

/// What one try at taking a lease's row came to.
enum Takeover {
    Done { epoch: i64 },
    Refused(Holder),
}

/// Returns the live node other than `node` that holds the lease of `job`. It does not wait out an
/// outage.
pub(crate) fn other_holder(
    repository: &Repository,
    job: &str,
    node: &Node,
) -> Result<Option<Holder>> {
    repository
        .db
        .run_once(|connection| holder(connection, job, node))
}

/// Takes the lease if it is free, and fails whatever its last holder left running.
pub(crate) fn acquire(
    repository: &Repository,
    name: &str,
    job: &str,
    node: &Node,
) -> Result<Acquire> {
    preflight::check_writable(repository)?;
    let mut asked = Instant::now();
    let takeover = repository.db.run(|connection| {
        asked = Instant::now();
        // Looking before locking keeps a node that will lose from delaying the master's writes.
        match holder(connection, name, node)? {
            Some(holder) => Ok(Takeover::Refused(holder)),
            None => connection.transaction(repository.lease, |connection| {
                take(repository, connection, name, node)
            }),
        }
    })?;
    Ok(match takeover {
        Takeover::Done { epoch } => {
            Acquire::Won(Lease::new(repository, name, job, node, epoch, asked))
        }
        Takeover::Refused(holder) => Acquire::Held(holder),
    })
}

/// Locks the row of the lease `name`, and makes `node` its holder unless a live node holds it.
fn take(
    repository: &Repository,
    connection: &mut Connection,
    name: &str,
    node: &Node,
) -> Result<Takeover> {
    let insert_or_lock = format!(
        "INSERT INTO pitcher_lease (job_name, epoch, node_id) VALUES (?, 0, NULL) {}",
        repository.dialect().lock_existing_lease()
    );
    connection.execute(&sql!(insert_or_lock, name))?;
    if let Some(holder) = holder(connection, name, node)? {
        return Ok(Takeover::Refused(holder));
    }
    let update = "UPDATE pitcher_lease SET epoch = epoch + 1, node_id = ? WHERE job_name = ?";
    connection.execute(&sql!(update, &node.id, name))?;
    node::remove_dead(connection, name)?;
    node.beat(connection, name, role_of_holder(name), repository.lease)?;
    let crashed = instance::fail_abandoned_runs(connection, name)?;
    if crashed > 0 {
        log::warn!("{name}: found {crashed} crashed execution(s) to restart");
    }
    let query = sql!("SELECT epoch FROM pitcher_lease WHERE job_name = ?", name);
    let epoch = connection.number(&query)?;
    Ok(Takeover::Done { epoch })
}

/// Says that `node` is alive and waiting for the lease of `job`.
pub(crate) fn beat_as_standby(repository: &Repository, job: &str, node: &Node) -> Result<()> {
    repository
        .db
        .run_once(|connection| node.beat(connection, job, "standby", repository.lease))
}

/// Removes `node` from the live nodes of `job`, which frees the lease if it holds it.
pub(crate) fn leave(repository: &Repository, job: &str, node: &Node) -> Result<()> {
    repository
        .db
        .run_once(|connection| node.leave(connection, job))
}

fn holder(connection: &mut Connection, name: &str, node: &Node) -> Result<Option<Holder>> {
    let columns = HolderRow::columns(connection.dialect());
    let query = format!(
        "SELECT {columns} FROM pitcher_lease l \
         JOIN pitcher_node n ON n.job_name = l.job_name AND n.node_id = l.node_id \
         WHERE l.job_name = ? AND l.node_id <> ? AND n.expires_ms > {}",
        connection.dialect().now_millis()
    );
    let row = connection.row::<HolderRow>(&sql!(query, name, &node.id))?;
    Ok(row.map(|row| Holder {
        name: node::label(&row.host, row.pid),
        seen_ms: row.seen_ms,
    }))
}
