//! How many of this process's jobs are busy.
//!
//! A busy job has threads that look every few milliseconds whether they may go on. Hundreds of
//! those would leave no processor to the threads that they wait for.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

/// This many jobs look as often as they like. More of them share that many looks.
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

/// Returns how long to rest between two looks, which is `shortest` unless many jobs are busy.
pub(crate) fn rest(shortest: Duration) -> Duration {
    shortest * (BUSY_JOBS.load(Ordering::Relaxed) / UNCROWDED_JOBS).max(1)
}
