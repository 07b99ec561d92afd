//! How a node competes for a lease.

use std::collections::HashMap;
use std::time::Instant;

use super::held::{Lease, role_of_holder};
use crate::db::{Connection, FromRow, Sql, row_struct, sql};
use crate::error::Result;
use crate::repository::node::{self, Beat, Node};
use crate::repository::{Repository, instance, preflight};

pub(crate) enum Acquire {
    Won(Lease),
    Held(Holder),
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Holder {
    pub name: String,
    pub(super) node_id: String,
    /// The time of the holder's last heartbeat, which changes whenever it renews.
    pub seen_ms: i64,
}

row_struct! {
    struct HolderRow {
        lease_name: String = "l.job_name",
        holder_id: String = "l.node_id",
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
    let beat = Beat {
        node,
        lease_name: name,
        role: role_of_holder(name),
    };
    node::beat(connection, &beat, repository.lease)?;
    let crashed = instance::fail_abandoned_runs(connection, name)?;
    if crashed > 0 {
        log::warn!("{name}: found {crashed} crashed execution(s) to restart");
    }
    let query = sql!("SELECT epoch FROM pitcher_lease WHERE job_name = ?", name);
    let epoch = connection.number(&query)?;
    Ok(Takeover::Done { epoch })
}

/// Returns the live node other than `node` that holds the lease `name`.
fn holder(connection: &mut Connection, name: &str, node: &Node) -> Result<Option<Holder>> {
    let holder = holders(connection, &[name])?.remove(name);
    Ok(holder.filter(|holder| holder.node_id != node.id))
}

/// Returns the holder of each of the leases `names` that a live node holds.
pub(super) fn holders(
    connection: &mut Connection,
    names: &[&str],
) -> Result<HashMap<String, Holder>> {
    let columns = HolderRow::columns(connection.dialect());
    let mut query = Sql::raw(format!(
        "SELECT {columns} FROM pitcher_lease l \
         JOIN pitcher_node n ON n.job_name = l.job_name AND n.node_id = l.node_id \
         WHERE n.expires_ms > {} AND l.job_name IN ",
        connection.dialect().now_millis()
    ));
    query.list(names.iter().copied());
    let mut holders = HashMap::new();
    for row in connection.rows::<HolderRow>(&query)? {
        let holder = Holder {
            name: node::label(&row.host, row.pid),
            node_id: row.holder_id,
            seen_ms: row.seen_ms,
        };
        holders.insert(row.lease_name, holder);
    }
    Ok(holders)
}
