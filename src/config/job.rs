//! `[jobs.NAME]` and its source.

use std::path::Path;
use std::time::Duration;

use indexmap::IndexMap;
use serde::Deserialize;

use super::schedule::Zone;
use super::{GatewaySettings, Place, Schedule, values};
use crate::db::DatabaseUrl;
use crate::error::{Result, suggest};

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct JobSettings {
    pub gateway: String,
    pub source: SourceSettings,
    #[serde(default = "default_poll_interval", deserialize_with = "values::duration::<10, _>")]
    pub poll_interval: Duration,
    pub schedule: Option<Schedule>,
    #[serde(default)]
    pub timezone: Zone,
    #[serde(default)]
    pub misfire: Misfire,
    #[serde(default = "default_queue_size", deserialize_with = "values::count::<10_000_000, _>")]
    pub max_queue_size: usize,
    #[serde(default = "yes")]
    pub save_results: bool,
    /// The column that says whom a message is for.
    pub recipient: Option<String>,
    #[serde(skip)]
    pub name: String,
    #[serde(skip)]
    pub place: Place,
}

fn default_poll_interval() -> Duration {
    Duration::from_secs(5)
}

fn default_queue_size() -> usize {
    50_000
}

fn yes() -> bool {
    true
}

/// What becomes of a fire whose time passed while no node was up.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Misfire {
    #[default]
    Once,
    Skip,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SourceSettings {
    pub url: DatabaseUrl,
    pub table: String,
    #[serde(default, deserialize_with = "values::names")]
    pub key: Vec<String>,
    #[serde(rename = "where")]
    pub filter: Option<String>,
}

impl JobSettings {
    pub(super) fn settle(
        &mut self,
        name: &str,
        place: Place,
        folder: &Path,
        gateways: &IndexMap<String, GatewaySettings>,
    ) -> Result<()> {
        if !(1..=100).contains(&name.chars().count()) || name.trim() != name {
            return Err(place.error("a job's name has 1 to 100 characters and no outer spaces"));
        }
        if !gateways.contains_key(&self.gateway) {
            let known = suggest(&self.gateway, gateways.keys().map(String::as_str));
            let cause = format!("there is no [gateways.{}]. {known}", self.gateway);
            return Err(place.child("gateway").error(cause));
        }
        match self.schedule {
            Some(_) => place.refuse("poll_interval", "a job with a `schedule` does not poll")?,
            None => {
                place.refuse("misfire", "it applies only to a job with a `schedule`")?;
                place.refuse("timezone", "it applies only to a job with a `schedule`")?;
            }
        }
        self.source.url.anchor(folder);
        (self.name, self.place) = (name.to_owned(), place);
        Ok(())
    }
}
