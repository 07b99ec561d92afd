//! One thread renews all the leases of a process, over a connection that nothing else uses.
//!
//! It skips any row that is locked, and retries it soon. So a takeover or a write that is stuck on
//! one job's row does not make another job's lease expire.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::held::Lease;
use crate::db::{Connection, Sql, row_struct};
use crate::error::Result;
use crate::repository::{Repository, node, throughput};
use crate::roster::RosterMember;

/// A lease that could not be renewed is tried again after this long.
const RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// Keeps a lease renewed until this is dropped.
pub(crate) struct Renewal(Arc<RenewedLease>);

struct RenewedLease {
    lease: Lease,
    /// This is locked during a renewal, so that none follows the lease's release.
    is_wanted: Mutex<bool>,
}

row_struct! {
    struct EpochRow {
        job_name: String,
        node_id: Option<String>,
        epoch: i64,
    }
}

impl Renewal {
    pub fn begin(lease: &Lease) -> Result<Self> {
        let renewed = Arc::new(RenewedLease {
            lease: lease.clone(),
            is_wanted: Mutex::new(true),
        });
        lease.repository().rosters.enrol(&renewed)?;
        Ok(Self(renewed))
    }
}

impl Drop for Renewal {
    fn drop(&mut self) {
        *self.0.is_wanted.lock() = false;
    }
}

impl RosterMember for RenewedLease {
    const THREAD_NAME: &'static str = "lease";

    fn interval(&self) -> Duration {
        self.lease.repository().heartbeat()
    }

    fn serve_all(members: &[Arc<Self>]) -> Duration {
        renew_all(members)
    }
}

fn renew_all(members: &[Arc<RenewedLease>]) -> Duration {
    let repository = members[0].lease.repository();
    let mut leases = Vec::new();
    let mut locks = Vec::new();
    for member in members {
        let is_wanted = member.is_wanted.lock();
        if *is_wanted
            && let Some(no_deletion) = member.lease.hold_off_deletion()
            && member.lease.check().is_ok()
        {
            leases.push(&member.lease);
            locks.push((is_wanted, no_deletion));
        }
    }
    if leases.is_empty() {
        return repository.heartbeat();
    }
    let asked = Instant::now();
    let renewed = repository.db.run_for_leases(|connection| {
        connection.shorten_deadline(repository.lease / 3);
        connection.transaction(repository.lease, |connection| {
            let fenced = fence(repository, connection, &leases)?;
            let beats = Vec::from_iter(fenced.iter().map(|lease| lease.beat()));
            node::beat_all(connection, &beats, repository.lease)
        })
    });
    let renewed: HashSet<String> = renewed.unwrap_or_default();
    let mut pause = repository.heartbeat();
    let mut ended = Vec::new();
    for lease in leases {
        if renewed.contains(&lease.node().id) {
            lease.extend_permit(asked);
            ended.extend(lease.take_ended().map(|ended| (lease.job(), ended)));
        } else {
            pause = pause.min(RETRY_INTERVAL);
        }
    }
    if !ended.is_empty() {
        // Only a chart shows this, so a failure is ignored.
        let _ = repository.db.run_for_leases(|connection| {
            connection.shorten_deadline(repository.lease / 3);
            throughput::add(connection, &ended)
        });
    }
    pause
}

/// Share-locks the rows of `leases`, and returns those that this process still holds. A lease whose
/// row has changed is lost, and one whose row is only locked is left for the next round.
fn fence<'l>(
    repository: &Repository,
    connection: &mut Connection,
    leases: &[&'l Lease],
) -> Result<Vec<&'l Lease>> {
    let lock = repository.dialect().share_lock_unless_locked(connection)?;
    let (fenced, others) = split_by_epoch(connection, leases, lock)?;
    if !others.is_empty() {
        let (_, lost) = split_by_epoch(connection, &others, "")?;
        lost.iter().for_each(|lease| lease.lose());
    }
    Ok(fenced)
}

/// Reads the rows of `leases` with the clause `lock`. Returns the leases whose rows still have
/// their node and epoch, and then the others, whose rows have changed or were skipped.
fn split_by_epoch<'l>(
    connection: &mut Connection,
    leases: &[&'l Lease],
    lock: &str,
) -> Result<(Vec<&'l Lease>, Vec<&'l Lease>)> {
    let mut query =
        Sql::raw("SELECT job_name, node_id, epoch FROM pitcher_lease WHERE job_name IN ");
    query
        .list(leases.iter().map(|lease| lease.name()))
        .push(&format!(" {lock}"));
    let rows: Vec<EpochRow> = connection.rows(&query.uncached())?;
    let rows: HashMap<_, _> = rows.iter().map(|row| (&*row.job_name, row)).collect();
    Ok(leases.iter().partition(|lease| {
        rows.get(lease.name()).is_some_and(|row| {
            row.epoch == lease.epoch() && row.node_id.as_ref() == Some(&lease.node().id)
        })
    }))
}
