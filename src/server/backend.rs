//! Does the blocking work behind the dashboard or the monitors, and caches the status of the jobs.

use std::sync::Arc;
use std::thread;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::admin::{Admin, JobStatus, status};
use crate::error::{Error, Result};
use crate::job::Resources;
use crate::privacy;

/// Only this many calls run at once, so that threads stay free for receipts while a source hangs.
const MOST_CALLS: usize = 3;

pub(super) struct Backend {
    pub admin: Admin,
    cache: Mutex<Option<CachedStatuses>>,
    calls: Arc<Semaphore>,
    restarts: Mutex<Vec<JoinHandle<()>>>,
}

struct CachedStatuses {
    statuses: Result<Vec<JobStatus>>,
    expires: Instant,
}

impl Backend {
    pub fn new(resources: &Resources) -> Self {
        let calls = Arc::new(Semaphore::new(MOST_CALLS));
        Self {
            admin: Admin::new(resources),
            cache: Mutex::default(),
            calls,
            restarts: Mutex::default(),
        }
    }

    /// Returns the status of every job. It is cached for ten times as long as it took to work out,
    /// so that counting the backlog takes a small part of a source's time, however many ask.
    pub fn statuses(&self) -> Result<Vec<JobStatus>> {
        let mut cache = self.cache.lock();
        let started = Instant::now();
        if let Some(cached) = &*cache
            && started <= cached.expires
        {
            return cached.statuses.clone();
        }
        let jobs = self.admin.config().job_names();
        let statuses: Result<Vec<_>> = jobs
            .map(|job| status::of_job(&self.admin, job, None))
            .collect();
        let lifetime =
            (started.elapsed() * 10).clamp(Duration::from_millis(500), Duration::from_secs(10));
        *cache = Some(CachedStatuses {
            statuses: statuses.clone(),
            expires: Instant::now() + lifetime,
        });
        statuses
    }

    pub fn forget_statuses(&self) {
        *self.cache.lock() = None;
    }

    /// Runs `work` on a thread that may block, and returns its answer or its error as a response.
    pub async fn answer<T: IntoResponse>(
        self: Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    ) -> Response {
        let permit = self.calls.clone().acquire_owned().await;
        let answer = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work(&self).map_err(refusal).into_response()
        });
        answer
            .await
            .unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
    }

    /// Runs the restart of a job of steps on a thread of its own, because it may take hours.
    pub fn in_background(&self, work: impl FnOnce() + Send + 'static) {
        let mut restarts = self.restarts.lock();
        restarts.retain(|restart| !restart.is_finished());
        restarts.push(thread::spawn(work));
    }

    pub fn await_restarts(&self) {
        let restarts = std::mem::take(&mut *self.restarts.lock());
        for restart in restarts {
            let _ = restart.join();
        }
    }
}

fn refusal(error: Error) -> (StatusCode, String) {
    let status = if error.exit_code() == 1 {
        StatusCode::SERVICE_UNAVAILABLE
    } else {
        StatusCode::BAD_REQUEST
    };
    (status, privacy::clean(&error.to_string()))
}
