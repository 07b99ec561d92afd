//! The config file: reading it, and saying exactly what is wrong with it.

mod expand;
mod flow;
mod gateway;
mod job;
mod location;
mod overlap;
mod schedule;
mod sections;
mod source;
mod values;
mod window;

use std::path::{Path, PathBuf};

pub use flow::Mode;
pub(crate) use flow::{FlowSettings, Hook, HttpCall, Restart, StepSettings};
pub(crate) use gateway::{Format, GatewayKind, GatewaySettings, Method, OnUnknown};
use indexmap::IndexMap;
pub(crate) use job::{JobSettings, Misfire, Ordered, Queue};
pub(crate) use overlap::{Neighbour, Relation};
pub(crate) use schedule::Schedule;
pub(crate) use sections::{
    BrokerSettings, LogSettings, RepositorySettings, Retention, ServerSettings,
};
use serde::Deserialize;
pub(crate) use source::{SourceSettings, is_word_break, words};
use toml::de::{DeTable, DeValue, ValueDeserializer};

pub(crate) use self::location::ConfigLocation;
pub(crate) use self::window::WindowState;
use crate::error::{Error, Result, suggest};

/// Everything in `pitcher.toml`, checked.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(default)]
    pub(crate) repository: RepositorySettings,
    #[serde(default)]
    pub(crate) gateways: IndexMap<String, GatewaySettings>,
    #[serde(default)]
    pub(crate) jobs: IndexMap<String, JobSettings>,
    #[serde(default)]
    pub(crate) logs: LogSettings,
    #[serde(default)]
    pub(crate) retention: Retention,
    pub(crate) server: Option<ServerSettings>,
    pub(crate) broker: Option<BrokerSettings>,
    /// The jobs that have `steps`.
    #[serde(skip)]
    pub(crate) flows: IndexMap<String, FlowSettings>,
    #[serde(skip)]
    pub(crate) folder: PathBuf,
}

/// Prints only names, since any value may hold a secret.
impl std::fmt::Debug for Config {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = out.debug_struct("Config");
        fields
            .field("gateways", &self.gateways.keys())
            .field("jobs", &Vec::from_iter(self.job_names()));
        fields.finish_non_exhaustive()
    }
}

const PATH_SEGMENT: &percent_encoding::AsciiSet =
    &percent_encoding::NON_ALPHANUMERIC.remove(b'-').remove(b'_');

impl Config {
    /// Reads and checks a config file.
    pub fn load(file: impl AsRef<Path>) -> Result<Self> {
        const LARGEST: u64 = 4 << 20;
        let file = file.as_ref();
        let unreadable = |cause: &str| Error::Usage(format!("{}: {cause}", file.display()));
        if file
            .metadata()
            .is_ok_and(|metadata| metadata.len() > LARGEST)
        {
            return Err(unreadable("larger than 4 MiB, so not a config file"));
        }
        let bytes = std::fs::read(file).map_err(|error| {
            unreadable(&format!(
                "{error}. Name the config with --config, or try `pitcher demo`"
            ))
        })?;
        let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
        if malformed {
            let line = text
                .split('\u{FFFD}')
                .next()
                .unwrap_or_default()
                .matches('\n')
                .count()
                + 1;
            return Err(unreadable(&format!(
                "line {line} is not UTF-8. Save the file as UTF-8"
            )));
        }
        Self::parse(&text, file)
    }

    /// Checks `text` as the content of `file`, whose folder is where relative paths start.
    pub fn parse(text: &str, file: &Path) -> Result<Self> {
        let absolute = std::path::absolute(file)?;
        let folder = absolute.parent().unwrap_or(&absolute);
        let mut location = ConfigLocation::new(file, text);
        let mut document =
            DeTable::parse(text).map_err(|error| location.explain_syntax(&error, text))?;
        location.index(document.get_ref());
        expand::expand(document.get_mut(), folder, &location)?;
        let flows = take_flows(document.get_mut()).map_err(|error| location.explain(&error))?;
        let mut config = Self::deserialize(toml::Deserializer::from(document))
            .map_err(|error| location.explain(&error))?;

        config.repository.url.anchor(folder);
        config.logs.dir = config.logs.dir.map(|dir| folder.join(dir));
        for (name, gateway) in &mut config.gateways {
            gateway.settle(name, location.child("gateways").child(name), folder)?;
            if config.server.is_none() {
                gateway
                    .location
                    .refuse("receipt_secret", "receipts need a [server] section")?;
            }
            let public_url = config
                .server
                .as_ref()
                .and_then(|server| server.public_url.as_ref());
            let segment = percent_encoding::utf8_percent_encode(name, PATH_SEGMENT);
            gateway.receipt_url = public_url.map(|url| {
                format!(
                    "{}/receipts/{segment}",
                    url.0.as_str().trim_end_matches('/')
                )
            });
        }
        for (name, job) in &mut config.jobs {
            job.settle(
                name,
                location.child("jobs").child(name),
                folder,
                &config.gateways,
            )?;
        }
        config
            .server
            .iter()
            .try_for_each(|server| server.check(&location.child("server")))?;
        overlap::resolve(&mut config.jobs)?;
        config.folder = folder.to_owned();
        for (name, mut flow) in flows {
            flow.settle(&name, location.child("jobs").child(&name), folder)?;
            if flow.schedule.is_some()
                || flow
                    .params
                    .values()
                    .any(|value| !value.variables().is_empty())
            {
                flow.timezone.require(&flow.location)?;
            }
            config.flows.insert(name, flow);
        }
        config
            .flows
            .keys()
            .try_for_each(|name| config.check_sub_jobs(&mut vec![name.as_str()]))?;
        Ok(config)
    }

    /// The names of the jobs: the relays, and then the jobs of steps.
    pub fn job_names(&self) -> impl Iterator<Item = &str> {
        self.jobs
            .keys()
            .chain(self.flows.keys())
            .map(String::as_str)
    }

    pub(crate) fn job(&self, name: &str) -> Result<&JobSettings> {
        self.jobs.get(name).ok_or_else(|| {
            if self.flows.contains_key(name) {
                return Error::Usage(format!(
                    "`{name}` is a job of steps, and this works only on a relay"
                ));
            }
            let known = suggest(name, self.job_names());
            Error::Usage(format!("the config has no job `{name}`. {known}"))
        })
    }

    /// The one job that was named, or else all.
    pub(crate) fn jobs_named<'a>(&'a self, name: Option<&'a str>) -> Result<Vec<&'a str>> {
        match name {
            Some(name) if self.flows.contains_key(name) => Ok(vec![name]),
            Some(name) => self.job(name).map(|_| vec![name]),
            None => Ok(self.job_names().collect()),
        }
    }

    /// Follows the `job` steps of the last job on `path`.
    pub(crate) fn check_sub_jobs<'a>(&'a self, path: &mut Vec<&'a str>) -> Result<()> {
        let Some(flow) = path.last().and_then(|name| self.flows.get(*name)) else {
            return Ok(());
        };
        for (position, name) in flow
            .steps
            .iter()
            .enumerate()
            .filter_map(|(position, step)| Some((position, step.job.as_deref()?)))
        {
            let location = flow.location.child("steps").child(&position.to_string());
            if path.contains(&name) {
                return Err(location.error(format!(
                    "these jobs run each other in a loop: {} -> {name}",
                    path.join(" -> ")
                )));
            }
            if self.job_names().all(|known| known != name) {
                return Err(location.error(format!(
                    "there is no job `{name}`. {}",
                    suggest(name, self.job_names())
                )));
            }
            path.push(name);
            self.check_sub_jobs(path)?;
            path.pop();
        }
        Ok(())
    }
}

/// A job with `steps` has other keys than a relay, so each is read as its own type.
fn take_flows(document: &mut DeTable<'_>) -> Result<Vec<(String, FlowSettings)>, toml::de::Error> {
    let Some(DeValue::Table(jobs)) = document.get_mut("jobs").map(toml::Spanned::get_mut) else {
        return Ok(Vec::new());
    };
    let (flows, relays): (Vec<_>, Vec<_>) = std::mem::take(jobs)
        .into_iter()
        .partition(|(_, job)| job.get_ref().get("steps").is_some());
    *jobs = relays.into_iter().collect();
    flows
        .into_iter()
        .map(|(name, job)| {
            Ok((
                name.get_ref().to_string(),
                FlowSettings::deserialize(ValueDeserializer::from(job))?,
            ))
        })
        .collect()
}
