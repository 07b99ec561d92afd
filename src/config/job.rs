//! `[jobs.NAME]` and its source.

use std::path::Path;
use std::time::Duration;

use chrono::Utc;
use indexmap::IndexMap;
use serde::Deserialize;

use super::flow::Hook;
use super::gateway::GatewaySettings;
use super::location::ConfigLocation;
use super::schedule::{Schedule, Zone};
use super::source::SourceSettings;
use super::values;
use super::window::{Window, WindowState};
use crate::error::{Result, suggest};
use crate::phone::Region;
use crate::privacy;
use crate::privacy::{Privacy, Redaction};
use crate::template::{Document, Field, Template};

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct JobSettings {
    pub gateway: String,
    /// Left out only by a program that brings its own `Source`.
    pub source: Option<SourceSettings>,
    pub body: Option<Document>,
    pub route: Option<Template>,
    #[serde(default, deserialize_with = "values::names")]
    pub fallback: Vec<String>,
    pub ordered: Option<Ordered>,
    pub window: Option<Window>,
    pub window_for: Option<String>,
    #[serde(default)]
    pub queue: Queue,
    #[serde(
        default = "default_poll_interval",
        deserialize_with = "values::duration::<10, _>"
    )]
    pub poll_interval: Duration,
    pub schedule: Option<Schedule>,
    #[serde(default)]
    pub timezone: Zone,
    #[serde(default)]
    pub misfire: Misfire,
    #[serde(
        default = "default_queue_size",
        deserialize_with = "values::count::<10_000_000, _>"
    )]
    pub max_queue_size: usize,
    #[serde(default = "yes")]
    pub save_results: bool,
    /// The column that says whom a message is for.
    pub recipient: Option<Field>,
    #[serde(default)]
    pub region: Region,
    #[serde(default, deserialize_with = "redaction")]
    pub redact: Redaction,
    pub on_failure: Option<Hook>,
    #[serde(
        default = "default_stuck_after",
        deserialize_with = "values::duration::<1000, _>"
    )]
    pub stuck_after: Duration,
    /// `recipient`, `region` and `redact` together.
    #[serde(skip)]
    pub privacy: Privacy,
    #[serde(skip)]
    pub name: String,
    #[serde(skip)]
    pub location: ConfigLocation,
}

fn default_poll_interval() -> Duration {
    Duration::from_secs(5)
}

fn default_stuck_after() -> Duration {
    Duration::from_secs(60)
}

fn redaction<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Redaction, D::Error> {
    Ok(Redaction(
        values::names(input)?.into_iter().map(Field::from).collect(),
    ))
}

fn default_queue_size() -> usize {
    50_000
}

fn yes() -> bool {
    true
}

/// Who sends a job's messages: its master, or any worker.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Queue {
    #[default]
    Local,
    Broker,
}

/// What becomes of a fire whose time passed while no node was up.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Misfire {
    #[default]
    Once,
    Skip,
}

/// What messages are sent one at a time, in key order.
#[derive(Debug, Clone, Deserialize)]
#[serde(
    untagged,
    expecting = "expected a column's name, or true for the whole table"
)]
pub(crate) enum Ordered {
    Table(bool),
    Column(Field),
}

impl JobSettings {
    pub(super) fn settle(
        &mut self,
        name: &str,
        location: ConfigLocation,
        folder: &Path,
        gateways: &IndexMap<String, GatewaySettings>,
    ) -> Result<()> {
        values::require_job_name(name, &location)?;
        let named = self.fallback.iter().map(|gateway| ("fallback", gateway));
        for (key, gateway) in [("gateway", &self.gateway)].into_iter().chain(named) {
            if !gateways.contains_key(gateway) {
                let known = suggest(gateway, gateways.keys().map(String::as_str));
                return Err(location
                    .child(key)
                    .error(format!("there is no [gateways.{gateway}]. {known}")));
            }
        }
        match self.schedule {
            Some(_) => location.refuse("poll_interval", "a job with a `schedule` does not poll")?,
            None => location.refuse("misfire", "it applies only to a job with a `schedule`")?,
        }
        if self.window.is_none() {
            location.refuse("window_for", "it applies only to a job with a `window`")?;
            if self.schedule.is_none() {
                location.refuse(
                    "timezone",
                    "it applies to a `schedule` or `window`; a source has its own",
                )?;
            }
        }
        if self.window.is_some() && !location.has("timezone") {
            let cause = "it needs the job's `timezone`, since a server's own is often not its customers'. Add one, such as timezone = \"Asia/Seoul\"";
            return Err(location.child("window").error(cause));
        }
        if self.schedule.is_some() {
            self.timezone.require(&location)?;
        }
        self.on_failure
            .iter()
            .try_for_each(|hook| hook.check(&location.child("on_failure")))?;
        if self.recipient.iter().any(|recipient| {
            self.redact
                .0
                .iter()
                .any(|one| one.name() == recipient.name())
        }) {
            return Err(location.child("redact").error("results are found by `recipient`, so it cannot be redacted. It is masked wherever it is shown"));
        }
        values::require_table(self.body.as_ref(), &location.child("body"))?;
        if let Some(source) = &mut self.source {
            source.settle(&location.child("source"), folder)?;
        }
        self.ordered
            .take_if(|ordered| matches!(ordered, Ordered::Table(false)));
        self.privacy = Privacy {
            redact: self.redact.clone(),
            recipient: self.recipient.clone(),
            region: self.region,
        };
        privacy::add_region(self.region);
        (self.name, self.location) = (name.to_owned(), location);
        Ok(())
    }

    pub fn polls_for_urgent(&self) -> bool {
        self.schedule.is_none()
            && self
                .source
                .as_ref()
                .is_none_or(|source| source.urgent.is_some())
    }

    pub fn is_outside_window(&self) -> bool {
        !self.window_now().is_open()
    }

    pub fn mentions(&self, gateway: &str) -> bool {
        self.gateway == gateway
            || self.fallback.iter().any(|name| name == gateway)
            || self
                .route
                .as_ref()
                .is_some_and(|route| route.source().contains(gateway))
    }

    /// How long ago the sending window last opened, if it applies to every row.
    pub fn since_window_opened(&self) -> Option<Duration> {
        let (window, now) = (
            self.window.filter(|_| self.window_for.is_none())?,
            Utc::now(),
        );
        (now - window.last_opened(now, self.timezone.get()))
            .to_std()
            .ok()
    }

    pub fn window_now(&self) -> WindowState {
        match self.window {
            Some(window) => window.at(Utc::now(), self.timezone.get()),
            None => WindowState::AlwaysOpen,
        }
    }
}
