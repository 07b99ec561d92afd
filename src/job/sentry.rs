//! A relay's `on_failure`: called once when the relay has been stuck for `stuck_after`.

use std::time::{Duration, Instant};

use serde_json::json;

use super::Pitcher;
use super::console::{Console, Trouble};
use super::hook::{self, Event};
use crate::config::JobSettings;
use crate::privacy;

/// Every node keeps watch, since a relay that is stuck may have no master.
pub(super) fn post(pitcher: &Pitcher) {
    for job in pitcher
        .config
        .jobs
        .values()
        .filter(|job| job.on_failure.is_some())
    {
        let (console, job, mut sentry) = (Console::new(pitcher), job.clone(), Sentry::default());
        let interval = (job.stuck_after / 4).min(Duration::from_secs(15));
        // The job gets one interval to start before the first look.
        let mut is_first = true;
        pitcher.stop.spawn_until_requested(interval, move || {
            if !std::mem::take(&mut is_first) {
                sentry.look(&console, &job, true);
            }
        });
    }
}

#[derive(Default)]
pub(super) struct Sentry {
    troubled_since: Option<Instant>,
    /// For when the repository, which remembers this for all nodes, is what is away.
    has_called: bool,
}

impl Sentry {
    fn forget(&mut self, console: &Console, job: &JobSettings) {
        self.has_called = false;
        let _ = console
            .repository()
            .and_then(|repository| repository.clear_alarm(&job.name));
    }

    pub fn look(&mut self, console: &Console, job: &JobSettings, is_serving: bool) {
        let Some(hook) = &job.on_failure else { return };
        let mut troubles = console.health(&job.name);
        troubles.retain(|trouble| is_serving || *trouble != Trouble::NoMaster);
        if troubles.is_empty() {
            self.troubled_since = None;
            return self.forget(console, job);
        }
        let lasted = self
            .troubled_since
            .get_or_insert_with(Instant::now)
            .elapsed();
        // An old message is proof enough, once a heartbeat has had time to tell of a relay that just resumed.
        let is_settled = !is_serving
            || lasted
                > console
                    .config()
                    .repository
                    .lease
                    .min(Duration::from_secs(5));
        let counts = |trouble: &&Trouble| {
            lasted >= job.stuck_after
                || is_settled && matches!(trouble, Trouble::Stuck(_) | Trouble::Unsent(_))
        };
        let Some(trouble) = troubles.iter().find(counts) else {
            return;
        };
        if std::mem::replace(&mut self.has_called, true)
            || !console
                .repository()
                .and_then(|repository| repository.raise_alarm(&job.name))
                .unwrap_or(true)
        {
            return;
        }
        let reason = privacy::clean(&trouble.to_string());
        log::error!("{}: stuck: {reason}", job.name);
        let event = Event {
            kind: "relay.stuck",
            job: &job.name,
            status: "STUCK",
            step: None,
            execution_id: None,
            data: json!({ "job": job.name, "reason": reason }),
        };
        if let Err(error) = hook::call(console.config(), hook, &event) {
            log::error!(
                "{}: its listener failed, and will be called again: {error}",
                job.name
            );
            self.forget(console, job);
        }
    }
}
