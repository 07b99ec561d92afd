//! A lease that this process has won, and the writes that it guards.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use crate::db::{Connection, sql};
use crate::error::{Error, Result};
use crate::repository::node::{Beat, Node};
use crate::repository::throughput::{self, Throughput};
use crate::repository::writes::Writes;
use crate::repository::{Repository, preflight};
use crate::stop::{OutagePolicy, Permit};

#[derive(Clone)]
pub(crate) struct Lease(Arc<HeldLease>);

struct HeldLease {
    repository: Repository,
    /// The job's own name, or one that starts with `@` for a part of its work.
    name: String,
    job: String,
    node: Node,
    epoch: i64,
    permit: Permit,
    lost: AtomicBool,
    /// This keeps a renewal apart from the deletion of the lease, because two share locks that both
    /// want to become exclusive would deadlock.
    renewing: Mutex<()>,
}

/// Returns the role that the holder of the lease `name` has in `pitcher_node`.
pub(super) fn role_of_holder(name: &str) -> &'static str {
    if name.starts_with('@') && !name.starts_with("@schedule") {
        "worker"
    } else {
        "master"
    }
}

impl Lease {
    /// Returns the lease that `node` has just won, having asked for it at `asked`.
    pub(super) fn new(
        repository: &Repository,
        name: &str,
        job: &str,
        node: &Node,
        epoch: i64,
        asked: Instant,
    ) -> Self {
        let lease = Lease(Arc::new(HeldLease {
            // Each lease has its own share of the pool, so that its stuck writes block no other
            // job.
            repository: repository.for_new_borrower(),
            name: name.to_owned(),
            job: job.to_owned(),
            node: node.clone(),
            epoch,
            permit: Permit::default(),
            lost: AtomicBool::new(false),
            renewing: Default::default(),
        }));
        lease.extend_permit(asked);
        lease
    }

    pub fn repository(&self) -> &Repository {
        &self.0.repository
    }

    pub fn job(&self) -> &str {
        &self.0.job
    }

    /// Returns a name that is the same for every node that competes for this job, and for no other.
    pub fn owner(&self) -> String {
        format!("{} {}", self.repository().id(), self.job())
    }

    pub fn node(&self) -> &Node {
        &self.0.node
    }

    /// Returns the permit to send and delete, which is valid while no other node can be master.
    pub fn permit(&self) -> &Permit {
        &self.0.permit
    }

    /// Fails once another node is known to have taken over.
    pub fn check(&self) -> Result<()> {
        if self.0.lost.load(Ordering::Relaxed) {
            return Err(Error::RunningElsewhere(format!(
                "another node took over job `{}`",
                self.job()
            )));
        }
        Ok(())
    }

    /// Waits until the permit is valid, as it is again soon after an outage of the repository.
    pub fn await_permit(&self, outage_policy: &OutagePolicy) -> Result<()> {
        let started = Instant::now();
        loop {
            self.check()?;
            match self.permit().require() {
                Err(_) if !outage_policy.is_spent(started.elapsed()) => {
                    std::thread::sleep(Duration::from_millis(20))
                }
                result => return result,
            }
        }
    }

    pub(super) fn name(&self) -> &str {
        &self.0.name
    }

    pub(super) fn epoch(&self) -> i64 {
        self.0.epoch
    }

    pub(super) fn beat(&self) -> Beat<'_> {
        Beat {
            node: self.node(),
            lease_name: self.name(),
            role: role_of_holder(self.name()),
        }
    }

    /// Keeps the lease from being deleted until the guard is dropped. Returns `None` if its
    /// deletion has begun.
    pub(super) fn hold_off_deletion(&self) -> Option<MutexGuard<'_, ()>> {
        self.0.renewing.try_lock()
    }

    /// Returns how many messages have ended since the last call, if any have. A worker's messages
    /// are counted by their master.
    pub(super) fn take_ended(&self) -> Option<Throughput> {
        let ended = self.node().take_ended();
        (self.0.name == self.0.job && ended != Throughput::default()).then_some(ended)
    }

    /// Gives the lease up, so that a standby can take over at once.
    pub fn release(&self) -> Result<()> {
        if self.check().is_err() && self.0.name.starts_with('@') {
            return Ok(());
        }
        self.permit().revoke();
        if let Some(ended) = self.take_ended() {
            // Only a chart shows this, so a failure is ignored.
            let _ = self.repository().db.run_once(|connection| {
                connection.shorten_deadline(self.repository().lease / 3);
                throughput::add(connection, &[(self.job(), ended)])
            });
        }
        self.repository()
            .db
            .run_once(|connection| self.node().leave(connection, &self.0.name))
    }

    /// Commits `writes`, and removes this lease for good.
    pub(in crate::repository) fn commit_and_delete(&self, mut writes: Writes) -> Result<()> {
        writes.push(sql!(
            "DELETE FROM pitcher_node WHERE job_name = ?",
            &self.0.name
        ));
        writes.push(sql!(
            "DELETE FROM pitcher_lease WHERE job_name = ?",
            &self.0.name
        ));
        let _no_renewal = self.0.renewing.lock();
        let result = self.commit(&writes);
        self.lose();
        // If the answer to the commit was lost, the repeated commit finds the lease gone.
        match result {
            Err(Error::RunningElsewhere(_)) => Ok(()),
            result => result,
        }
    }

    pub(super) fn lose(&self) {
        self.permit().revoke();
        self.0.lost.store(true, Ordering::Relaxed);
    }

    pub fn commit(&self, writes: &Writes) -> Result<()> {
        self.write(|connection| connection.execute_all(&writes.0))
    }

    /// Commits `work`, waiting out an outage. It must be safe to repeat, or insert a unique key:
    /// meeting that key on a later try shows that an earlier one committed.
    pub(in crate::repository) fn write(
        &self,
        mut work: impl FnMut(&mut Connection) -> Result<()>,
    ) -> Result<()> {
        let mut may_have_committed = false;
        self.repository().db.run(|connection| {
            let written = self.fenced(connection, |connection| {
                work(connection)?;
                may_have_committed = true;
                Ok(())
            });
            match written {
                Err(Error::Duplicate(_)) if may_have_committed => Ok(()),
                Err(refusal @ Error::Failed(_)) => {
                    preflight::note_refused_write(self.repository());
                    Err(refusal)
                }
                written => written,
            }
        })
    }

    /// Runs `work` in a transaction that first checks that this process still holds the lease.
    fn fenced(
        &self,
        connection: &mut Connection,
        work: impl FnOnce(&mut Connection) -> Result<()>,
    ) -> Result<()> {
        self.check()?;
        let lock = self.repository().dialect().share_lock();
        let query = sql!(
            format!("SELECT epoch FROM pitcher_lease WHERE job_name = ? AND node_id = ? {lock}"),
            &self.0.name,
            &self.0.node.id
        );
        connection.transaction(self.repository().lease, |connection| {
            if connection.number(&query)? != self.0.epoch {
                self.lose();
                return self.check();
            }
            work(connection)
        })
    }

    /// Extends the permit to a little before the lease that was asked for at `asked` can expire.
    pub(super) fn extend_permit(&self, asked: Instant) {
        self.permit()
            .extend(asked + self.repository().lease.mul_f32(0.9));
    }
}
