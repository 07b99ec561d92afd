//! One lease per job: the master election, the overlap guard and the crash detector.
//!
//! - The lease is held while its holder's heartbeat has not expired, by the database's clock.
//! - Each new holder raises the epoch. Each write share-locks the lease row and checks the epoch,
//!   so a deposed master commits nothing, and a takeover waits for the writes under way.
//! - Requests and deletes leave the repository's reach, so they check a local deadline instead. It
//!   counts from before the last renewal and ends a little before the database's does.
//! - A lease that expired but was not taken is renewed, so an outage of the repository costs its
//!   master nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::node::Node;
use super::record::Writes;
use super::throughput::Throughput;
use super::{Repository, instance, node, preflight, throughput};
use crate::db::{Connection, Dialect, sql};
use crate::error::{Error, Result};
use crate::stop::{OutagePolicy, Permit};

pub(crate) enum Acquire {
    Won(Lease),
    Held(Holder),
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Holder {
    pub name: String,
    /// Changes whenever the holder renews.
    pub seen_ms: i64,
}

#[derive(Clone)]
pub(crate) struct Lease(Arc<Shared>);

struct Shared {
    repository: Repository,
    /// The job's own name, or one that starts with `@` for a part of its work.
    name: String,
    job: String,
    node: Node,
    epoch: i64,
    permit: Permit,
    lost: AtomicBool,
    /// Two share locks that both want to become exclusive would deadlock.
    renewing: parking_lot::Mutex<()>,
}

/// Another live node that holds the lease of `job`, asked for once.
pub(crate) fn other_holder(
    repository: &Repository,
    job: &str,
    node: &Node,
) -> Result<Option<Holder>> {
    repository
        .db
        .once(|connection| holder(connection, job, node))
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
    let epoch = repository.db.run(|connection| {
        asked = Instant::now();
        // Looking first keeps a loser from holding up the master's writes.
        match holder(connection, name, node)? {
            Some(holder) => Ok(Err(holder)),
            None => connection.transaction(repository.lease, |connection| {
                take(repository, connection, name, node)
            }),
        }
    })?;
    Ok(epoch.map_or_else(Acquire::Held, |epoch| {
        let lease = Lease(Arc::new(Shared {
            repository: repository.clone(),
            name: name.to_owned(),
            job: job.to_owned(),
            node: node.clone(),
            epoch,
            permit: Permit::default(),
            lost: AtomicBool::new(false),
            renewing: Default::default(),
        }));
        lease.confirmed(asked);
        Acquire::Won(lease)
    }))
}

fn take(
    repository: &Repository,
    connection: &mut Connection,
    job: &str,
    node: &Node,
) -> Result<Result<i64, Holder>> {
    let lock = match connection.dialect() {
        Dialect::Mysql => "ON DUPLICATE KEY UPDATE epoch = epoch",
        _ => "ON CONFLICT (job_name) DO UPDATE SET epoch = pitcher_lease.epoch",
    };
    connection.execute(&sql!(
        format!("INSERT INTO pitcher_lease VALUES (?, 0, NULL) {lock}"),
        job
    ))?;
    if let Some(holder) = holder(connection, job, node)? {
        return Ok(Err(holder));
    }
    let take = "UPDATE pitcher_lease SET epoch = epoch + 1, node_id = ? WHERE job_name = ?";
    connection.execute(&sql!(take, &node.id, job))?;
    node::remove_dead(connection, job)?;
    node.beat(connection, job, role(job), repository.lease)?;
    match instance::fail_abandoned_runs(connection, job)? {
        0 => {}
        crashed => log::warn!("{job}: found {crashed} crashed execution(s) to restart"),
    }
    connection
        .number(&sql!(
            "SELECT epoch FROM pitcher_lease WHERE job_name = ?",
            job
        ))
        .map(Ok)
}

pub(crate) fn beat_as_standby(repository: &Repository, job: &str, node: &Node) -> Result<()> {
    repository
        .db
        .once(|connection| node.beat(connection, job, "standby", repository.lease))
}

pub(crate) fn leave(repository: &Repository, job: &str, node: &Node) -> Result<()> {
    repository.db.once(|connection| node.leave(connection, job))
}

fn role(lease: &str) -> &'static str {
    if lease.starts_with('@') && !lease.starts_with("@schedule") {
        "worker"
    } else {
        "master"
    }
}

fn holder(connection: &mut Connection, job: &str, node: &Node) -> Result<Option<Holder>> {
    let query = format!(
        "SELECT n.host, n.pid, n.seen_ms FROM pitcher_lease l \
         JOIN pitcher_node n ON n.job_name = l.job_name AND n.node_id = l.node_id \
         WHERE l.job_name = ? AND l.node_id <> ? AND n.expires_ms > {}",
        connection.dialect().now_millis()
    );
    connection.first(&sql!(query, job, &node.id), |row| {
        Ok(Holder {
            name: node::label(&row.text(0), row.int(1)?),
            seen_ms: row.int(2)?,
        })
    })
}

impl Lease {
    pub fn repository(&self) -> &Repository {
        &self.0.repository
    }

    pub fn job(&self) -> &str {
        &self.0.job
    }

    /// The same for every node that competes for this lease, and for no other.
    pub fn owner(&self) -> String {
        format!("{} {}", self.repository().id(), self.job())
    }

    pub fn node(&self) -> &Node {
        &self.0.node
    }

    /// Valid while no other node can be master.
    pub fn permit(&self) -> &Permit {
        &self.0.permit
    }

    /// Fails once another node is known to have taken over.
    pub fn check(&self) -> Result<()> {
        match self.0.lost.load(Ordering::Relaxed) {
            true => Err(Error::RunningElsewhere(format!(
                "another node took over job `{}`",
                self.job()
            ))),
            false => Ok(()),
        }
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

    pub fn renew(&self) -> Result<()> {
        let _renewing = self.0.renewing.lock();
        let (asked, duration) = (Instant::now(), self.repository().lease);
        self.repository().reserved.once(|connection| {
            connection.hurry(duration / 3);
            self.fenced(connection, |connection| {
                self.node()
                    .beat(connection, &self.0.name, role(&self.0.name), duration)
            })
        })?;
        self.confirmed(asked);
        self.report_throughput();
        Ok(())
    }

    /// Only a chart rests on it, so a failure is let go. A worker's messages are counted by their master.
    fn report_throughput(&self) {
        let ended = self.node().take_ended();
        if self.0.name == self.0.job && ended != Throughput::default() {
            let _ = throughput::add(self.repository(), self.job(), ended);
        }
    }

    /// Lets a standby take over at once.
    pub fn release(&self) -> Result<()> {
        if self.check().is_err() && self.0.name.starts_with('@') {
            return Ok(());
        }
        self.permit().revoke();
        self.report_throughput();
        leave(self.repository(), &self.0.name, self.node())
    }

    /// Commits `writes`, and removes this lease for good.
    pub(super) fn commit_and_delete(&self, mut writes: Writes) -> Result<()> {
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
        // Where the answer to the commit was lost, its repeat finds the lease gone.
        result.or_else(|error| {
            if matches!(error, Error::RunningElsewhere(_)) {
                Ok(())
            } else {
                Err(error)
            }
        })
    }

    fn lose(&self) {
        self.permit().revoke();
        self.0.lost.store(true, Ordering::Relaxed);
    }

    pub fn commit(&self, writes: &Writes) -> Result<()> {
        self.write(|connection| connection.execute_all(&writes.0))
    }

    /// Commits `work`, waiting out an outage. It must be safe to repeat, or insert a unique key:
    /// meeting that key on a later try shows that an earlier one committed.
    pub(super) fn write(&self, mut work: impl FnMut(&mut Connection) -> Result<()>) -> Result<()> {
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

    fn fenced(
        &self,
        connection: &mut Connection,
        work: impl FnOnce(&mut Connection) -> Result<()>,
    ) -> Result<()> {
        self.check()?;
        let lock = match connection.dialect() {
            Dialect::Sqlite => "",
            Dialect::Postgres => "FOR SHARE",
            Dialect::Mysql => "LOCK IN SHARE MODE",
        };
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

    fn confirmed(&self, asked: Instant) {
        self.permit()
            .extend(asked + self.repository().lease.mul_f32(0.9));
    }
}
