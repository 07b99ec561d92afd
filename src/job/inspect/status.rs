//! Whether a job is well.

use std::time::Duration;

use serde::Serialize;

use crate::error::Result;
use crate::job::{Pitcher, serve};
use crate::repository::{Overview, Repository};

#[derive(Debug, Serialize)]
pub(crate) struct JobStatus {
    pub job: String,
    /// The rows that are due in the source, the queued ones included.
    pub backlog: Option<u64>,
    #[serde(flatten)]
    pub overview: Overview,
    /// What a monitor should wake someone for.
    pub troubles: Vec<String>,
}

impl Pitcher {
    /// `max_age` is how long a message may wait, and how late a poll may be.
    pub(crate) fn status(&self, repository: &Repository, job: &str, max_age: Duration) -> Result<JobStatus> {
        let is_over = |millis: Option<i64>, limit: Duration| {
            millis.is_some_and(|millis| millis > limit.as_millis() as i64)
        };
        if self.config.flows.contains_key(job) {
            let overview =
                Overview { last_poll_ms_ago: None, ..repository.overview(job, &serve::schedule_lease(job))? };
            let troubles = overview.last_error.iter().map(|error| format!("it failed: {error}")).collect();
            return Ok(JobStatus { job: job.to_owned(), backlog: None, overview, troubles });
        }
        let (settings, mut overview) = (self.config.job(job)?, repository.overview(job, job)?);
        overview.last_poll_ms_ago.take_if(|_| settings.schedule.is_some());
        let backlog = self.relay(settings, &self.one_shot()).and_then(|relay| relay.source.count());
        let is_late =
            is_over(overview.last_poll_ms_ago, max_age + settings.poll_interval + repository.heartbeat());
        let is_stuck =
            is_over(overview.oldest_wait_ms, max_age) && !matches!(settings.window_now(), Some(Err(_)));
        let troubles = [
            overview.paused.then(|| "it is paused".to_owned()),
            overview.master.is_none().then(|| "no node is its master".to_owned()),
            (is_late && !overview.paused).then(|| "its master is not polling".to_owned()),
            is_stuck
                .then(|| format!("a message has waited for over {}", humantime::format_duration(max_age))),
            backlog.as_ref().err().map(|error| format!("its source cannot be read: {error}")),
        ];
        Ok(JobStatus {
            job: job.to_owned(),
            backlog: backlog.ok(),
            overview,
            troubles: troubles.into_iter().flatten().collect(),
        })
    }
}
