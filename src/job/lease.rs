//! Getting a lease, and renewing it while work runs.

use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::repository;
use crate::repository::lease::{LOOK_INTERVAL, Renewal, Sighting, Standby};
use crate::repository::{Acquire, Lease, Node, Repository, preflight};
use crate::stop::Stop;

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
    let standby = Standby::begin(repository, name, stop)?;
    let mut master = String::new();
    let mut may_take_over_at = Instant::now();
    loop {
        match standby.next_sighting() {
            Sighting::Held(holder) if holder == master => {}
            Sighting::Held(holder) => {
                master = holder;
                log::info!("{job}: standing by; the master is {master}");
            }
            Sighting::Free if Instant::now() < may_take_over_at => {}
            Sighting::Free => {
                if let Acquire::Won(lease) = standby.acquire(job)? {
                    return Ok(lease);
                }
            }
            // The master could not renew either. If it is alive, it has outcomes to commit.
            Sighting::Failed(Error::Unavailable(_)) => may_take_over_at = Instant::now() + GRACE,
            Sighting::Failed(error) => return Err(error),
            Sighting::Stopped => {
                standby.leave();
                return Err(Error::Stopped);
            }
        }
    }
}

/// Has `lease` renewed while `work` runs, and then releases it.
pub(crate) fn hold<T>(lease: &Lease, work: impl FnOnce(&Lease) -> Result<T>) -> Result<T> {
    let result = Renewal::begin(lease).and_then(|_renewal| work(lease));
    if let Err(error) = lease.release() {
        log::warn!(
            "{}: the lease stays held until it expires: {error}",
            lease.job()
        );
    }
    result
}
