//! Getting a job's lease, and keeping it while work runs.

use std::thread;
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::repository::{Acquire, Lease, Node, Repository, preflight};
use crate::stop::Stop;

/// How often a node that wants the lease looks at it.
const LOOK: Duration = Duration::from_millis(200);
/// After an outage of the repository, how long a standby leaves its master to renew.
const GRACE: Duration = Duration::from_secs(5);

/// For a one-shot command: waits until a held lease is renewed, which refuses, or runs out.
pub(crate) fn once<T>(
    repository: &Repository,
    job: &str,
    stop: &Stop,
    work: impl FnOnce(&Lease) -> Result<T>,
) -> Result<T> {
    let (node, mut first_seen) = (&Node::this_process(), None);
    loop {
        let holder = match crate::repository::lease::acquire(repository, job, job, node)? {
            Acquire::Won(lease) => return hold(&lease, work),
            Acquire::Held(holder) => holder,
        };
        if first_seen.is_none() {
            log::info!(
                "{job}: held by {}; waiting to see whether that process is alive",
                holder.name
            );
        }
        if *first_seen.get_or_insert_with(|| holder.clone()) != holder {
            return Err(Error::RunningElsewhere(format!(
                "job `{job}` is running on {}",
                holder.name
            )));
        }
        if !stop.sleep(LOOK) {
            return Err(Error::Stopped);
        }
    }
}

/// For a daemon: stands by until the lease is free.
pub(crate) fn stand_by(
    repository: &Repository,
    name: &str,
    job: &str,
    stop: &Stop,
) -> Result<Lease> {
    // A standby that could not take over must say so now, and not on the day that it is needed.
    preflight::check_writable(repository)?;
    let node = &Node::this_process();
    let (mut master, mut last_beat) = (None, None::<Instant>);
    let mut bid_from = Instant::now();
    loop {
        match crate::repository::lease::other_holder(repository, name, node) {
            Ok(Some(holder)) => {
                if master.replace(holder.name.clone()).as_ref() != Some(&holder.name) {
                    log::info!("{job}: standing by; the master is {}", holder.name);
                }
                if last_beat.is_none_or(|at| at.elapsed() >= repository.heartbeat()) {
                    last_beat = crate::repository::lease::beat_as_standby(repository, name, node)
                        .ok()
                        .map(|()| Instant::now());
                }
            }
            Ok(None) if Instant::now() < bid_from => {}
            Ok(None) => {
                if let Acquire::Won(lease) =
                    crate::repository::lease::acquire(repository, name, job, node)?
                {
                    return Ok(lease);
                }
            }
            // The master could not renew either. If it lives, it has outcomes to commit.
            Err(Error::Unavailable(_)) => bid_from = Instant::now() + GRACE,
            Err(error) => return Err(error),
        }
        if !stop.sleep(LOOK) {
            // A row that stays behind expires by itself.
            let _ = crate::repository::lease::leave(repository, name, node);
            return Err(Error::Stopped);
        }
    }
}

/// Renews `lease` while `work` runs, and then frees it.
pub(crate) fn hold<T>(lease: &Lease, work: impl FnOnce(&Lease) -> Result<T>) -> Result<T> {
    let done = Stop::default();
    let result = thread::scope(|scope| {
        scope.spawn(|| {
            let interval = lease.repository().heartbeat();
            let mut pause = interval;
            while done.sleep(pause) && lease.check().is_ok() {
                pause = if lease.renew().is_ok() {
                    interval
                } else {
                    LOOK.min(interval)
                };
            }
        });
        let _done = done.on_drop();
        work(lease)
    });
    if let Err(error) = lease.release() {
        log::warn!(
            "{}: the lease stays held until it expires: {error}",
            lease.job()
        );
    }
    result
}
