//! A relay's `on_failure`, which is called once when the relay has been stuck for `stuck_after`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::json;

use super::chores;
use crate::admin::{Admin, Trouble, status};
use crate::config::{Hook, JobSettings};
use crate::error::Result;
use crate::job::hook::HookEvent;
use crate::job::{Resources, hook};
use crate::privacy;
use crate::repository::alarm;

/// Every node watches every relay, since one that is stuck may have no master.
pub(super) fn watch_all(resources: &Resources) -> Result<()> {
    let admin = Arc::new(Admin::new(resources));
    for job in resources.config.relays.values() {
        let Some(mut alert) = StuckAlert::new(&admin, job) else {
            continue;
        };
        let interval = (job.stuck_after / 4).min(Duration::from_secs(15));
        // The job gets one interval to start before the first look.
        let mut has_waited = false;
        let look = move || {
            if std::mem::replace(&mut has_waited, true) {
                alert.look_in_daemon();
            }
        };
        chores::ALERTS.repeat(interval, resources.stop(), look)?;
    }
    Ok(())
}

/// Looks once, for `run-job`. It cannot tell how long a trouble has lasted, and expects no master.
pub(crate) fn look_after_run(resources: &Resources, job: &JobSettings) {
    let Some(mut alert) = StuckAlert::new(&Arc::new(Admin::new(resources)), job) else {
        return;
    };
    let mut troubles = status::faults(&alert.admin, &job.name);
    troubles.retain(|trouble| *trouble != Trouble::NoMaster);
    if troubles.is_empty() {
        alert.clear();
    } else if let Some(trouble) = troubles.iter().find(|trouble| shows_its_age(trouble)) {
        alert.raise(trouble);
    }
}

/// Returns whether the trouble itself proves that it has lasted, as an old message does.
fn shows_its_age(trouble: &Trouble) -> bool {
    matches!(trouble, Trouble::Stuck(_) | Trouble::Unsent(_))
}

struct StuckAlert {
    admin: Arc<Admin>,
    job: JobSettings,
    hook: Hook,
    troubled_since: Option<Instant>,
    /// The repository remembers this for all nodes, but it may be what is away.
    is_raised: bool,
}

impl StuckAlert {
    fn new(admin: &Arc<Admin>, job: &JobSettings) -> Option<Self> {
        Some(Self {
            hook: job.on_failure.clone()?,
            admin: admin.clone(),
            job: job.clone(),
            troubled_since: None,
            is_raised: false,
        })
    }

    fn look_in_daemon(&mut self) {
        let troubles = status::faults(&self.admin, &self.job.name);
        if troubles.is_empty() {
            self.troubled_since = None;
            return self.clear();
        }
        let lasted = self
            .troubled_since
            .get_or_insert_with(Instant::now)
            .elapsed();
        // A relay that has just resumed has old messages, and its progress shows only with its next
        // heartbeat.
        let lease = self.admin.config().repository.lease;
        let has_had_heartbeat = lasted > lease.min(Duration::from_secs(5));
        let counts = |trouble: &&Trouble| {
            lasted >= self.job.stuck_after || (has_had_heartbeat && shows_its_age(trouble))
        };
        if let Some(trouble) = troubles.iter().find(counts) {
            self.raise(trouble);
        }
    }

    fn raise(&mut self, trouble: &Trouble) {
        if std::mem::replace(&mut self.is_raised, true) {
            return;
        }
        let job = &self.job.name;
        let is_first_node = self
            .admin
            .repository()
            .and_then(|repository| alarm::raise(&repository, job));
        if let Ok(false) = is_first_node {
            return;
        }
        let reason = privacy::clean(&trouble.to_string());
        log::error!("{job}: stuck: {reason}");
        let event = HookEvent {
            kind: "relay.stuck",
            job,
            status: "STUCK",
            step: None,
            execution_id: None,
            data: json!({ "job": job, "reason": reason }),
        };
        if let Err(error) = hook::call(self.admin.config(), &self.hook, &event) {
            log::error!("{job}: its listener failed, and will be called again: {error}");
            self.clear();
        }
    }

    fn clear(&mut self) {
        self.is_raised = false;
        if let Ok(repository) = self.admin.repository() {
            // If this fails, the next look clears it.
            let _ = alarm::clear(&repository, &self.job.name);
        }
    }
}
