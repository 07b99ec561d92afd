//! A relay's `on_failure`: called once when the relay has been stuck for `stuck_after`.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::admin::{Admin, Trouble};
use crate::app::Pitcher;
use crate::config::JobSettings;
use crate::job::{HookEvent, hook};
use crate::privacy;
use crate::repository::alarm;

/// Every node keeps watch, since a relay that is stuck may have no master.
pub(crate) fn post(pitcher: &Pitcher) {
    for job in pitcher
        .config
        .jobs
        .values()
        .filter(|job| job.on_failure.is_some())
    {
        let (admin, job, mut stuck_alert) =
            (Admin::new(pitcher), job.clone(), StuckAlert::default());
        let interval = (job.stuck_after / 4).min(Duration::from_secs(15));
        // The job gets one interval to start before the first look.
        let mut is_first = true;
        pitcher.stop.spawn_until_requested(interval, move || {
            if !std::mem::take(&mut is_first) {
                stuck_alert.look(&admin, &job, true);
            }
        });
    }
}

#[derive(Default)]
pub(crate) struct StuckAlert {
    troubled_since: Option<Instant>,
    /// For when the repository, which remembers this for all nodes, is what is away.
    has_called: bool,
}

impl StuckAlert {
    fn forget(&mut self, admin: &Admin, job: &JobSettings) {
        self.has_called = false;
        let _ = admin
            .repository()
            .and_then(|repository| alarm::clear(&repository, &job.name));
    }

    pub fn look(&mut self, admin: &Admin, job: &JobSettings, is_serving: bool) {
        let Some(hook) = &job.on_failure else { return };
        let mut troubles = admin.health(&job.name);
        troubles.retain(|trouble| is_serving || *trouble != Trouble::NoMaster);
        if troubles.is_empty() {
            self.troubled_since = None;
            return self.forget(admin, job);
        }
        let lasted = self
            .troubled_since
            .get_or_insert_with(Instant::now)
            .elapsed();
        // An old message is proof enough, once a heartbeat has had time to tell of a relay that just resumed.
        let is_settled =
            !is_serving || lasted > admin.config().repository.lease.min(Duration::from_secs(5));
        let counts = |trouble: &&Trouble| {
            lasted >= job.stuck_after
                || is_settled && matches!(trouble, Trouble::Stuck(_) | Trouble::Unsent(_))
        };
        let Some(trouble) = troubles.iter().find(counts) else {
            return;
        };
        if std::mem::replace(&mut self.has_called, true)
            || !admin
                .repository()
                .and_then(|repository| alarm::raise(&repository, &job.name))
                .unwrap_or(true)
        {
            return;
        }
        let reason = privacy::clean(&trouble.to_string());
        log::error!("{}: stuck: {reason}", job.name);
        let event = HookEvent {
            kind: "relay.stuck",
            job: &job.name,
            status: "STUCK",
            step: None,
            execution_id: None,
            data: json!({ "job": job.name, "reason": reason }),
        };
        if let Err(error) = hook::call(admin.config(), hook, &event) {
            log::error!(
                "{}: its listener failed, and will be called again: {error}",
                job.name
            );
            self.forget(admin, job);
        }
    }
}
