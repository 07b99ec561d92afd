//! The connections through which an operator is answered.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;

use crate::config::Config;
use crate::error::Result;
use crate::job::Resources;
use crate::relay::Relay;
use crate::repository::Repository;
use crate::source::Table;

/// Connects on first use, because a server may be away when a daemon starts.
pub(crate) struct Admin {
    resources: Resources,
    relays: Mutex<HashMap<String, Relay>>,
}

/// The rows that are due in a relay's source.
pub(crate) struct SourceBacklog {
    pub rows: u64,
    /// How long the oldest has waited, if the source can tell.
    pub oldest_wait: Option<Duration>,
}

impl Admin {
    pub fn new(resources: &Resources) -> Self {
        Self {
            resources: resources.for_operator(),
            relays: Mutex::default(),
        }
    }

    pub fn resources(&self) -> &Resources {
        &self.resources
    }

    pub fn config(&self) -> &Config {
        &self.resources.config
    }

    pub fn repository(&self) -> Result<Repository> {
        self.resources.repository()
    }

    pub fn table(&self, job: &str) -> Result<Table> {
        self.resources.table(self.config().relay(job)?)
    }

    pub fn backlog(&self, job: &str) -> Result<SourceBacklog> {
        self.with_relay(job, |relay| {
            Ok(SourceBacklog {
                rows: relay.source.count()?,
                oldest_wait: relay.source.oldest_wait()?,
            })
        })
    }

    /// Returns what a person should mend in a relay's source before it does harm.
    pub fn source_warnings(&self, job: &str) -> Result<Vec<String>> {
        self.with_relay(job, |relay| relay.source.warnings())
    }

    /// Runs `work` on the job's relay, which is kept for the next call. After an error the relay is
    /// opened anew, because its table may have changed.
    pub(super) fn with_relay<T>(
        &self,
        job: &str,
        work: impl FnOnce(&Relay) -> Result<T>,
    ) -> Result<T> {
        let kept = self.relays.lock().remove(job);
        let relay = match kept {
            Some(relay) => relay,
            None => self.resources.relay(job)?,
        };
        let value = work(&relay)?;
        self.relays.lock().insert(job.to_owned(), relay);
        Ok(value)
    }
}
