//! Runs the periodic background tasks of a daemon's jobs: pruning, warnings and stuck alerts. They
//! share a few threads, which exist only while there is work.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;
use tokio::{select, task, time};

use crate::error::Result;
use crate::stop::Stop;

/// Pruning has its own threads, because it may block for as long as the repository is away.
pub(super) static PRUNING: ChoreKind = ChoreKind::with_threads(2);
pub(super) static WARNINGS: ChoreKind = ChoreKind::with_threads(4);
/// Alerts get the most threads, because checking a job whose source hangs blocks one for a while.
pub(super) static ALERTS: ChoreKind = ChoreKind::with_threads(16);

/// Each kind has threads of its own, so that one that hangs delays no other.
pub(super) struct ChoreKind {
    threads: Semaphore,
}

impl ChoreKind {
    const fn with_threads(count: usize) -> Self {
        Self {
            threads: Semaphore::const_new(count),
        }
    }

    /// Calls `work` soon, and again after each `interval`, until `until` is requested. Jobs wait in
    /// line for a thread, and each has one call at a time. A panic ends only that call.
    pub fn repeat(
        &'static self,
        interval: Duration,
        until: &Stop,
        work: impl FnMut() + Send + 'static,
    ) -> Result<()> {
        let work = Arc::new(parking_lot::Mutex::new(work));
        let until = until.clone();
        let keep_calling = async move {
            while let Ok(thread) = self.threads.acquire().await {
                let work = work.clone();
                let call = task::spawn_blocking(move || {
                    let _thread = thread;
                    work.lock()();
                });
                // An error here is a panic, which the panic hook has already printed.
                let _ = call.await;
                time::sleep(interval).await;
            }
        };
        runtime()?.spawn(async move {
            select! {
                biased;
                () = until.requested() => {}
                () = keep_calling => {}
            }
        });
        Ok(())
    }
}

fn runtime() -> Result<&'static Runtime> {
    /// This is the sum of the threads of all kinds, so that no kind waits for another's.
    const MOST_THREADS: usize = 22;
    static RUNTIME: OnceLock<std::io::Result<Runtime>> = OnceLock::new();
    let built = RUNTIME.get_or_init(|| {
        Builder::new_multi_thread()
            .worker_threads(1)
            .max_blocking_threads(MOST_THREADS)
            .thread_name("chore")
            .enable_time()
            .build()
    });
    built
        .as_ref()
        .map_err(|error| std::io::Error::from(error.kind()).into())
}
