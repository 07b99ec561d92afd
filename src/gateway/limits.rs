//! How large a gateway's requests may be, and how many of them one job may have.

use crate::config::GatewaySettings;

/// With at least this much `concurrency`, a job leaves one sender to the gateway's other jobs.
const LEAST_CONCURRENCY_TO_SPARE: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct SendLimits {
    /// The most messages in a request.
    pub batch: usize,
    /// The most requests that one job has in flight. The last sender stays free for the others, so
    /// that a job whose requests all time out does not keep them waiting.
    pub requests_of_one_job: usize,
    rate: Option<f64>,
}

impl SendLimits {
    pub fn new(settings: &GatewaySettings, jobs: usize) -> Self {
        let mut limits = Self {
            batch: settings.batch,
            requests_of_one_job: settings.concurrency,
            rate: settings.rate,
        };
        if let Some(rate) = settings.rate {
            // After a batch, no request may start until the rate has caught up with it. So batches
            // are smaller when other jobs would have to wait.
            let seconds = if jobs > 1 { 0.1 } else { 1.0 };
            limits.batch = settings.batch.min((rate * seconds).ceil() as usize);
        }
        if jobs > 1 && settings.concurrency >= LEAST_CONCURRENCY_TO_SPARE {
            limits.requests_of_one_job -= 1;
        }
        limits
    }

    /// Returns how many messages `rate` allows in `seconds`, but at least one full batch.
    pub fn allowed_by_rate(self, seconds: f64) -> usize {
        match self.rate {
            Some(rate) => self.batch.max((rate * seconds) as usize),
            None => usize::MAX,
        }
    }
}
