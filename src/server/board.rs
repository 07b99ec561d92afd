//! What answers the dashboard, or the monitors: a console, and a recent look at every job.

use std::sync::Arc;
use std::thread;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::admin::{Admin, JobStatus};
use crate::error::{Error, Result};
use crate::job::Resources;
use crate::privacy;

/// The other threads stay free for receipts, even while a source hangs.
const MOST_CALLS: usize = 3;

pub(super) struct Board {
    pub admin: Admin,
    /// With until when it stands.
    statuses: Mutex<Option<(Result<Vec<JobStatus>>, Instant)>>,
    calls: Arc<Semaphore>,
    restarts: Mutex<Vec<JoinHandle<()>>>,
}

impl Board {
    pub fn new(resources: &Resources) -> Self {
        let calls = Arc::new(Semaphore::new(MOST_CALLS));
        Self {
            admin: Admin::new(resources),
            statuses: Mutex::default(),
            calls,
            restarts: Mutex::default(),
        }
    }

    /// However many ask, counting the backlog takes a small part of a source's time.
    pub fn statuses(&self) -> Result<Vec<JobStatus>> {
        let (mut known, started) = (self.statuses.lock(), Instant::now());
        known.take_if(|(_, until)| *until < started);
        let (statuses, _) = known.get_or_insert_with(|| {
            let statuses = self
                .admin
                .config()
                .job_names()
                .map(|job| self.admin.status(job, None))
                .collect();
            (
                statuses,
                Instant::now()
                    + (started.elapsed() * 10)
                        .clamp(Duration::from_millis(500), Duration::from_secs(10)),
            )
        });
        statuses.clone()
    }

    pub fn forget_statuses(&self) {
        *self.statuses.lock() = None;
    }

    /// Runs `work` where it may block.
    pub async fn answer<T: IntoResponse>(
        self: Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    ) -> Response {
        let turn = self.calls.clone().acquire_owned().await;
        let answer = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            work(&self).map_err(refusal).into_response()
        });
        answer
            .await
            .unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
    }

    /// For a job of steps that an operator restarts, which may take hours.
    pub fn in_background(&self, work: impl FnOnce() + Send + 'static) {
        let mut restarts = self.restarts.lock();
        restarts.retain(|restart| !restart.is_finished());
        restarts.push(thread::spawn(work));
    }

    pub fn await_restarts(&self) {
        std::mem::take(&mut *self.restarts.lock())
            .into_iter()
            .for_each(|restart| _ = restart.join());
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
