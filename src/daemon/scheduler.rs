//! Rings at each fire of a schedule, through tokio-cron-scheduler.
//!
//! Its cron jobs keep the UTC offset that they were created with, so each fire is worked out here
//! and armed as a one-shot job. Its clock ticks twice a second, so the job is armed a little early
//! and a timer covers the rest.

use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use chrono_tz::Tz;
use tokio::sync::Notify;
use tokio_cron_scheduler::{Job, JobScheduler, JobSchedulerError};

use crate::config::Schedule;
use crate::error::{Error, Result};
use crate::stop::Stop;

const LEAD: Duration = Duration::from_secs(2);

pub(crate) fn ring_on(schedule: &Schedule, zone: Tz, ring: &dyn Fn(), stop: &Stop) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()?;
    runtime.block_on(async {
        tokio::select! {
            result = keep_ringing(schedule, zone, ring) => result.map_err(|error| Error::Failed(format!("scheduler: {error}"))),
            () = stop.requested() => Ok(()),
        }
    })
}

async fn keep_ringing(
    schedule: &Schedule,
    zone: Tz,
    ring: &dyn Fn(),
) -> Result<(), JobSchedulerError> {
    let scheduler = JobScheduler::new().await?;
    scheduler.start().await?;
    while let Some(fire) = schedule.next_after(Utc::now(), zone) {
        while let Ok(left) = (fire - Utc::now()).to_std() {
            if left <= LEAD * 2 {
                tokio::time::sleep(left).await;
                continue;
            }
            let near = Arc::new(Notify::new());
            let signal = near.clone();
            let job = scheduler
                .add(Job::new_one_shot(left - LEAD, move |_, _| {
                    signal.notify_one()
                })?)
                .await?;
            near.notified().await;
            // It may have removed itself already.
            let _ = scheduler.remove(&job).await;
        }
        ring();
    }
    Ok(())
}
