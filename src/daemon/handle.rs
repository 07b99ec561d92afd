//! One job of a daemon: its thread, its own stop, and what happens when it fails.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::scheduler::Scheduler;
use super::{flow_job, relay_job};
use crate::backoff::Backoff;
use crate::error::{Error, Result};
use crate::job::{Resources, flow};
use crate::stop::{Stop, StopOnDrop};

const AFTER_ERROR: Backoff = Backoff {
    first: Duration::from_secs(1),
    most: Duration::from_secs(30),
};

/// What the jobs of one daemon share.
pub(super) struct Daemon {
    stop: Stop,
    scheduler: Scheduler,
    job_count: usize,
    /// The jobs that have failed, and have never been master.
    unstarted: Mutex<HashSet<String>>,
}

impl Daemon {
    pub fn new(stop: &Stop, job_count: usize) -> Self {
        Self {
            stop: stop.clone(),
            scheduler: Scheduler::default(),
            job_count,
            unstarted: Mutex::default(),
        }
    }

    /// Returns whether no job of the daemon can start. The config must then be wrong, and the
    /// daemon ends so that this is seen.
    fn note_unstarted(&self, job: &str) -> bool {
        let mut unstarted = self.unstarted.lock();
        unstarted.insert(job.to_owned());
        unstarted.len() == self.job_count
    }
}

/// Dropping this stops the job, and no other.
pub(super) struct JobHandle {
    thread: JoinHandle<Result<()>>,
    _stop: StopOnDrop,
}

impl JobHandle {
    pub fn spawn(daemon: &Arc<Daemon>, resources: &Resources, job: &str) -> Result<Self> {
        let stop = daemon.stop.child();
        let resources = resources.for_daemon(stop.clone());
        let daemon = daemon.clone();
        let job = job.to_owned();
        let thread = thread::Builder::new().name(job.clone()).spawn(move || {
            // After a panic the job's state cannot be trusted, so the process ends. The next one
            // recovers as it would from a crash.
            let result = catch_unwind(AssertUnwindSafe(|| keep_serving(&daemon, &resources, &job)))
                .unwrap_or_else(|_| Err(Error::Failed(format!("job `{job}` panicked"))));
            if result.is_err() {
                daemon.stop.request();
            }
            result
        })?;
        Ok(Self {
            thread,
            _stop: stop.on_drop(),
        })
    }

    pub fn join(self) -> Result<()> {
        self.thread.join().expect("the thread catches its panics")
    }
}

/// Stands by and leads in turn, until the job's stop. After an error it logs that and tries again.
fn keep_serving(daemon: &Daemon, resources: &Resources, job: &str) -> Result<()> {
    let stop = resources.stop();
    flow::log_failures_of_fires(resources, job);
    let mut has_been_master = false;
    let mut failures = 0;
    let mut last_error = String::new();
    while !stop.is_requested() {
        let began = Instant::now();
        let on_master = || {
            has_been_master = true;
            daemon.unstarted.lock().remove(job);
            log::info!("{job}: this node is master");
        };
        let result = match resources.config.flows.get(job) {
            Some(flow) => flow_job::serve(resources, &daemon.scheduler, flow, on_master),
            None => relay_job::serve(resources, &daemon.scheduler, job, on_master),
        };
        match result {
            Ok(()) | Err(Error::Stopped) => {}
            Err(taken_over @ Error::RunningElsewhere(_)) => log::warn!("{taken_over}"),
            Err(error) if !has_been_master && daemon.note_unstarted(job) => return Err(error),
            Err(error) => {
                if began.elapsed() > AFTER_ERROR.most {
                    failures = 0;
                }
                failures += 1;
                // The log gets each error once, however often it comes in a row.
                if failures == 1 || error.to_string() != last_error {
                    log::error!("{job}: {error}");
                    last_error = error.to_string();
                }
                stop.sleep(AFTER_ERROR.after(failures));
            }
        }
    }
    Ok(())
}
