//! An operator's side of the jobs, for the commands and the dashboard alike. It works from any machine
//! that reaches the databases, whether or not a daemon is running.

mod check;
mod commands;
mod executions;
mod search;
mod status;

use std::collections::HashMap;

use parking_lot::Mutex;

pub(crate) use self::commands::{CommandRequest, Done};
pub(crate) use self::search::{MessageView, Search, ago};
pub(crate) use self::status::{JobStatus, Trouble};
use crate::config::Config;
use crate::error::Result;
use crate::job::Resources;
use crate::relay::Relay;
use crate::repository::Repository;

/// It connects on first use, since a server may be away when a daemon starts.
pub(crate) struct Admin {
    resources: Resources,
    relays: Mutex<HashMap<String, Relay>>,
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

    /// A relay that fails is opened anew the next time, since its table may have changed.
    fn with_relay<T>(&self, job: &str, work: impl FnOnce(&Relay) -> Result<T>) -> Result<T> {
        let known = self.relays.lock().remove(job);
        let relay = known.map_or_else(|| self.resources.relay(job), Ok)?;
        let value = work(&relay)?;
        self.relays.lock().insert(job.to_owned(), relay);
        Ok(value)
    }
}
