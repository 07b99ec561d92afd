//! Removing a job's old history and results as a side task, whose failure is only logged.

use std::time::{Duration, Instant};

use crate::config::Retention;
use crate::repository::{Lease, prune};

/// Prunes for up to a second. Those who run pitcher from cron have no daemon to do it for them.
pub(super) fn prune_briefly(lease: &Lease, retention: &Retention) {
    let started = Instant::now();
    prune_while(lease, retention, || {
        started.elapsed() < Duration::from_secs(1)
    });
}

/// `go_on` is asked between batches.
pub(crate) fn prune_while(lease: &Lease, retention: &Retention, go_on: impl Fn() -> bool) {
    let job = lease.job();
    match prune::old_history(lease.repository(), job, retention, go_on) {
        Ok(0) => {}
        Ok(total) => log::info!("{job}: pruned {total} old instance(s) and result(s)"),
        Err(error) => log::warn!("{job}: cannot prune: {error}"),
    }
}
