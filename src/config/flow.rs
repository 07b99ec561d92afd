//! `[jobs.NAME]` with `steps`.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use indexmap::IndexMap;
use serde::Deserialize;

use super::gateway::{Method, WebUrl};
use super::job::Misfire;
use super::location::ConfigLocation;
use super::schedule::{Schedule, Zone};
use super::{Config, values};
use crate::db::{DatabaseUrl, split_named};
use crate::error::{Result, suggest};
use crate::template::{Document, Rule, Template};

/// The name under which a step's templates see all parameters as one object.
const ALL_PARAMETERS: &str = "row";

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct FlowSettings {
    pub steps: Vec<StepSettings>,
    pub params: IndexMap<String, Template>,
    pub schedule: Option<Schedule>,
    pub timezone: Zone,
    pub misfire: Misfire,
    pub restart: Restart,
    pub on_finish: Option<Hook>,
    pub on_failure: Option<Hook>,
    #[serde(skip)]
    pub name: String,
    #[serde(skip)]
    pub location: ConfigLocation,
    #[serde(skip)]
    pub folder: PathBuf,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Restart {
    #[default]
    Manual,
    Auto,
}

/// Who runs a step, and when the next one starts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Whoever ended the last step runs it, and the next starts when it ends.
    #[default]
    Sync,
    /// Any worker runs it, and the next starts when it ends.
    Async,
    /// Any worker runs it, and the next starts at once.
    Detached,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct StepSettings {
    pub name: String,
    pub command: Vec<Template>,
    #[serde(deserialize_with = "values::names")]
    pub sql: Vec<String>,
    /// The database of `sql`. The default is the repository's.
    pub url: Option<DatabaseUrl>,
    pub http: Option<HttpCall>,
    pub job: Option<String>,
    /// Whether a program brings the step's code.
    #[serde(skip)]
    pub is_own: bool,
    pub mode: Mode,
    #[serde(deserialize_with = "values::age")]
    pub timeout: Option<Duration>,
    pub retries: u32,
    pub start_limit: Option<std::num::NonZeroUsize>,
    pub always: bool,
    pub on_finish: Option<Hook>,
    pub on_failure: Option<Hook>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a table, such as { url = \"https://…\" }"
)]
pub(crate) struct HttpCall {
    pub url: WebUrl,
    pub method: Option<Method>,
    #[serde(default)]
    pub headers: IndexMap<String, Template>,
    pub body: Option<Document>,
    pub success: Option<Rule>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "{ command = […] } or { webhook = \"https://…\", secret = \"whsec_…\" }"
)]
pub(crate) struct Hook {
    #[serde(default)]
    pub command: Vec<String>,
    pub webhook: Option<WebUrl>,
    pub secret: Option<String>,
}

impl Hook {
    pub fn signing_key(&self) -> Option<Vec<u8>> {
        let secret = self.secret.as_deref()?;
        BASE64_STANDARD
            .decode(secret.strip_prefix("whsec_").unwrap_or(secret))
            .ok()
            .filter(|key| (24..=64).contains(&key.len()))
    }

    pub(super) fn check(&self, location: &ConfigLocation) -> Result<()> {
        match (self.command.is_empty(), &self.webhook) {
            (false, None) if self.secret.is_none() => Ok(()),
            (true, Some(_)) if self.signing_key().is_some() => Ok(()),
            (true, Some(_)) => {
                Err(location
                    .error("a webhook needs a `secret`: whsec_ and 24 to 64 bytes in Base64"))
            }
            _ => Err(location.error("give it either `command`, or `webhook` and `secret`")),
        }
    }
}

impl StepSettings {
    pub fn templates(&self) -> Vec<&Template> {
        let http = self.http.iter().flat_map(|call| {
            call.headers
                .values()
                .chain(call.body.iter().flat_map(Document::templates))
        });
        self.command.iter().chain(http).collect()
    }

    /// The parameters that its templates and statements name.
    pub fn parameter_names(&self) -> BTreeSet<&str> {
        let shown = self
            .templates()
            .into_iter()
            .flat_map(Template::variables)
            .map(String::as_str);
        let bound = self
            .sql
            .iter()
            .flat_map(|statement| split_named(statement).0)
            .map(|(_, name)| name);
        shown
            .filter(|name| *name != ALL_PARAMETERS)
            .chain(bound)
            .collect()
    }

    /// Whether it may use parameters that it does not name. A request with no `body` sends them all.
    pub fn sees_every_parameter(&self) -> bool {
        self.is_own
            || self
                .http
                .as_ref()
                .is_some_and(|call| call.body.is_none() && call.method != Some(Method::Get))
            || self
                .templates()
                .iter()
                .any(|template| template.variables().contains(ALL_PARAMETERS))
    }

    pub fn runs_a_program(&self) -> bool {
        self.is_own || !self.command.is_empty()
    }
}

impl Config {
    /// The job of steps that `step` runs, if it runs one.
    pub(crate) fn sub_flow(&self, step: &StepSettings) -> Option<&FlowSettings> {
        self.flows.get(step.job.as_ref()?)
    }

    /// `steps`, each followed by the steps of its sub-job at any depth.
    pub(crate) fn with_sub_steps<'a>(&'a self, steps: &'a [StepSettings]) -> Vec<&'a StepSettings> {
        let mut all = Vec::new();
        for step in steps {
            all.push(step);
            if let Some(flow) = self.sub_flow(step) {
                all.extend(self.with_sub_steps(&flow.steps));
            }
        }
        all
    }
}

impl FlowSettings {
    const CLOCK_VARIABLES: [&str; 2] = ["today", "yesterday"];

    pub fn step_place(&self, position: usize) -> ConfigLocation {
        self.location.child("steps").child(&position.to_string())
    }

    pub fn settle(&mut self, name: &str, location: ConfigLocation, folder: &Path) -> Result<()> {
        values::require_job_name(name, &location)?;
        if self.steps.is_empty() {
            return Err(location
                .child("steps")
                .error("a job needs at least one step"));
        }
        if self.schedule.is_none() {
            location.refuse("misfire", "it applies only to a job with a `schedule`")?;
        }
        if self.schedule.is_some()
            && !self.params.is_empty()
            && self
                .params
                .values()
                .all(|value| value.variables().is_empty())
        {
            return Err(location.child("params").error(
                "they never change, so only the first fire would run. Use `today` or `yesterday`",
            ));
        }
        let known = Self::CLOCK_VARIABLES;
        if let Some(wrong) = self
            .params
            .values()
            .flat_map(Template::variables)
            .find(|name| !known.contains(&name.as_str()))
        {
            return Err(location
                .child("params")
                .error(format!("unknown name `{wrong}`. {}", suggest(wrong, known))));
        }
        let mut names = HashSet::new();
        for (position, step) in self.steps.iter_mut().enumerate() {
            let location = location.child("steps").child(&position.to_string());
            let kinds = [
                !step.command.is_empty(),
                !step.sql.is_empty(),
                step.http.is_some(),
                step.job.is_some(),
                step.is_own,
            ];
            if !(1..=100).contains(&step.name.chars().count()) || !names.insert(step.name.clone()) {
                return Err(
                    location.error("each step needs a `name` of its own, of up to 100 characters")
                );
            }
            if kinds.iter().filter(|has| **has).count() != 1 {
                return Err(
                    location.error("a step has exactly one of `command`, `sql`, `http` and `job`")
                );
            }
            if step.sql.is_empty() {
                location.refuse("url", "it names the database of an `sql` step")?;
            }
            if step.sql.iter().any(|statement| statement.contains("{{")) {
                return Err(location
                    .child("sql")
                    .error("SQL is not a template. Write :name to bind a parameter"));
            }
            step.url.iter_mut().for_each(|url| url.anchor(folder));
            check_hooks([&step.on_finish, &step.on_failure], &location)?;
        }
        check_hooks([&self.on_finish, &self.on_failure], &location)?;
        (self.name, self.location, self.folder) = (name.to_owned(), location, folder.to_owned());
        Ok(())
    }
}

fn check_hooks(hooks: [&Option<Hook>; 2], location: &ConfigLocation) -> Result<()> {
    let mut hooks = ["on_finish", "on_failure"].into_iter().zip(hooks);
    hooks.try_for_each(|(key, hook)| {
        hook.iter()
            .try_for_each(|hook| hook.check(&location.child(key)))
    })
}
