//! One tokio-cron-scheduler for all schedules of a daemon.
//!
//! Its cron jobs keep the UTC offset that they were created with, so each fire is worked out here
//! and added as a one-shot job. Its clock ticks only twice a second, so that job is set a little
//! early, and a timer covers the rest.

use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use chrono_tz::Tz;
use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tokio::sync::Notify;
use tokio_cron_scheduler::{Job, JobScheduler, JobSchedulerError};

use crate::config::Schedule;
use crate::error::{Error, Result};
use crate::stop::Stop;

/// A one-shot job is set this long before its fire.
const LEAD: Duration = Duration::from_secs(2);
const AFTER_ERROR: Duration = Duration::from_secs(1);

/// Its thread starts with the first schedule.
#[derive(Default)]
pub(super) struct Scheduler(Mutex<Option<StartedScheduler>>);

struct StartedScheduler {
    jobs: JobScheduler,
    runtime: Runtime,
}

impl StartedScheduler {
    fn start() -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("scheduler")
            .enable_time()
            .build()?;
        let started = runtime.block_on(async {
            let jobs = JobScheduler::new().await?;
            jobs.start().await?;
            Ok::<_, JobSchedulerError>(jobs)
        });
        let jobs = started.map_err(|error| Error::Failed(format!("scheduler: {error}")))?;
        Ok(Self { jobs, runtime })
    }
}

impl Scheduler {
    /// Calls `on_fire` at each fire of `schedule`, until `until` is requested.
    pub fn add(
        &self,
        schedule: &Schedule,
        zone: Tz,
        on_fire: impl Fn() + Send + Sync + 'static,
        until: &Stop,
    ) -> Result<()> {
        let mut slot = self.0.lock();
        let started = match &mut *slot {
            Some(started) => started,
            empty => empty.insert(StartedScheduler::start()?),
        };
        let jobs = started.jobs.clone();
        let schedule = schedule.clone();
        let until = until.clone();
        let keep_firing = async move {
            while let Err(error) = fire_on(&jobs, &schedule, zone, &on_fire).await {
                log::error!("scheduler: {error}");
                tokio::time::sleep(AFTER_ERROR).await;
            }
        };
        started.runtime.spawn(async move {
            tokio::select! {
                () = keep_firing => {}
                () = until.requested() => {}
            }
        });
        Ok(())
    }
}

async fn fire_on(
    jobs: &JobScheduler,
    schedule: &Schedule,
    zone: Tz,
    on_fire: &(impl Fn() + Sync),
) -> Result<(), JobSchedulerError> {
    while let Some(fire) = schedule.next_after(Utc::now(), zone) {
        while let Ok(left) = (fire - Utc::now()).to_std() {
            if left <= LEAD * 2 {
                tokio::time::sleep(left).await;
                continue;
            }
            let is_near = Arc::new(Notify::new());
            let notifier = is_near.clone();
            let job = Job::new_one_shot(left - LEAD, move |_, _| notifier.notify_one())?;
            let id = jobs.add(job).await?;
            is_near.notified().await;
            // The job may have removed itself already.
            let _ = jobs.remove(&id).await;
        }
        on_fire();
    }
    Ok(())
}
