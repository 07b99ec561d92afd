//! Getting a lease, and renewing it while work runs.

use std::thread;
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::repository;
use crate::repository::{Acquire, Lease, Node, Repository, preflight};
use crate::stop::Stop;

/// A node that wants a lease looks at it this often.
const LOOK_INTERVAL: Duration = Duration::from_millis(200);
/// After an outage of the repository, a standby gives its master this long to renew.
const GRACE: Duration = Duration::from_secs(5);

/// Returns the name of the lease that a daemon holds for a job of steps. It covers only the
/// schedule, so that the job can still be run and restarted by hand.
pub(crate) fn of_schedule(job: &str) -> String {
    format!("@schedule-{job}")
}

/// Runs `work` under the job's lease, for a one-shot command. If another process holds the lease,
/// this waits to see whether the lease runs out, and fails if it is renewed instead.
pub(crate) fn with_lease<T>(
    repository: &Repository,
    job: &str,
    stop: &Stop,
    work: impl FnOnce(&Lease) -> Result<T>,
) -> Result<T> {
    let node = Node::this_process();
    let mut first_seen = None;
    loop {
        let holder = match repository::lease::acquire(repository, job, job, &node)? {
            Acquire::Won(lease) => return hold(&lease, work),
            Acquire::Held(holder) => holder,
        };
        match &first_seen {
            None => {
                log::info!(
                    "{job}: held by {}; waiting to see whether that process is alive",
                    holder.name
                );
                first_seen = Some(holder);
            }
            Some(first) if *first != holder => {
                let reason = format!("job `{job}` is running on {}", holder.name);
                return Err(Error::RunningElsewhere(reason));
            }
            Some(_) => {}
        }
        if !stop.sleep(LOOK_INTERVAL) {
            return Err(Error::Stopped);
        }
    }
}

/// Waits as a standby until the lease `name` is free, and takes it. This is for a daemon.
pub(crate) fn stand_by(
    repository: &Repository,
    name: &str,
    job: &str,
    stop: &Stop,
) -> Result<Lease> {
    // A standby that could not take over must say so now, and not on the day that it is needed.
    preflight::check_writable(repository)?;
    let node = Node::this_process();
    let mut master = String::new();
    let mut next_heartbeat_at = Instant::now();
    let mut may_take_over_at = Instant::now();
    loop {
        match repository::lease::other_holder(repository, name, &node) {
            Ok(Some(holder)) => {
                if holder.name != master {
                    master = holder.name;
                    log::info!("{job}: standing by; the master is {master}");
                }
                if Instant::now() >= next_heartbeat_at
                    && repository::lease::beat_as_standby(repository, name, &node).is_ok()
                {
                    next_heartbeat_at = Instant::now() + repository.heartbeat();
                }
            }
            Ok(None) if Instant::now() < may_take_over_at => {}
            Ok(None) => {
                if let Acquire::Won(lease) =
                    repository::lease::acquire(repository, name, job, &node)?
                {
                    return Ok(lease);
                }
            }
            // The master could not renew either. If it is alive, it has outcomes to commit.
            Err(Error::Unavailable(_)) => may_take_over_at = Instant::now() + GRACE,
            Err(error) => return Err(error),
        }
        if !stop.sleep(LOOK_INTERVAL) {
            // A row that stays behind expires by itself.
            let _ = repository::lease::leave(repository, name, &node);
            return Err(Error::Stopped);
        }
    }
}

/// Renews `lease` on another thread while `work` runs, and then releases it.
pub(crate) fn hold<T>(lease: &Lease, work: impl FnOnce(&Lease) -> Result<T>) -> Result<T> {
    let done = Stop::default();
    let result = thread::scope(|scope| {
        let _done = done.on_drop();
        thread::Builder::new()
            .name("lease".to_owned())
            .spawn_scoped(scope, || keep_renewing(lease, &done))?;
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

fn keep_renewing(lease: &Lease, done: &Stop) {
    let interval = lease.repository().heartbeat();
    let mut pause = interval;
    while done.sleep(pause) && lease.check().is_ok() {
        pause = match lease.renew() {
            Ok(()) => interval,
            Err(_) => LOOK_INTERVAL.min(interval),
        };
    }
}
