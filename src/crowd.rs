//! Counts this process's busy jobs, and lengthens their threads' sleeps when there are many.
//!
//! A busy job has threads that wake every few milliseconds to check whether they may go on.
//! Hundreds of those would leave no processor time to the threads that they wait for.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

/// Sleeps grow by their shortest length for each further group of this many busy jobs, so the
/// process as a whole wakes about as often as with this many.
const UNCROWDED_JOBS: u32 = 4;

static BUSY_JOBS: AtomicU32 = AtomicU32::new(0);

/// Counts a job as busy until it is dropped.
pub(crate) struct BusyJob(());

impl BusyJob {
    pub fn count() -> Self {
        BUSY_JOBS.fetch_add(1, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for BusyJob {
    fn drop(&mut self) {
        BUSY_JOBS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Returns how long to sleep between two checks, which is `shortest` unless many jobs are busy.
pub(crate) fn rest(shortest: Duration) -> Duration {
    shortest * (BUSY_JOBS.load(Ordering::Relaxed) / UNCROWDED_JOBS).max(1)
}
