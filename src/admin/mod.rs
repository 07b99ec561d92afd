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
use crate::app::Pitcher;
use crate::config::Config;
use crate::error::Result;
use crate::relay::Relay;
use crate::repository::Repository;

/// It connects on first use, since a server may be away when a daemon starts.
pub(crate) struct Admin {
    pitcher: Pitcher,
    repository: Mutex<Option<Repository>>,
    relays: Mutex<HashMap<String, Relay>>,
}

impl Admin {
    pub fn new(pitcher: &Pitcher) -> Self {
        Self {
            pitcher: pitcher.clone(),
            repository: Mutex::default(),
            relays: Mutex::default(),
        }
    }

    pub fn pitcher(&self) -> &Pitcher {
        &self.pitcher
    }

    pub fn config(&self) -> &Config {
        &self.pitcher.config
    }

    pub fn repository(&self) -> Result<Repository> {
        let mut known = self.repository.lock();
        let repository = known
            .clone()
            .map_or_else(|| self.pitcher.repository(), Ok)?;
        Ok(known.insert(repository).clone())
    }

    /// A relay that fails is opened anew the next time, since its table may have changed.
    fn with_relay<T>(&self, job: &str, work: impl FnOnce(&Relay) -> Result<T>) -> Result<T> {
        let known = self.relays.lock().remove(job);
        let relay = known.map_or_else(
            || {
                self.pitcher
                    .relay(self.config().job(job)?, &self.pitcher.one_shot())
            },
            Ok,
        )?;
        let value = work(&relay)?;
        self.relays.lock().insert(job.to_owned(), relay);
        Ok(value)
    }
}
