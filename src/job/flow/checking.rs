//! Finding what would fail a job of steps, without running or changing anything.

use std::thread;
use std::time::Duration;

use chrono::Utc;
use uuid::Uuid;

use super::program::Obstacle;
use super::{launching, names, program};
use crate::config::{
    Config, ConfigLocation, FlowSettings, GatewaySettings, Hook, Mode, StepSettings,
};
use crate::db::{Connection, DatabaseUrl, Objection, ObjectionKind, Role, StatementCheck};
use crate::error::{Error, Result};
use crate::job::Resources;
use crate::repository::Parameters;
use crate::step::task;
use crate::template::{Template, Variables};
use crate::{db, gateway};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) enum Finding {
    /// A run would fail.
    Failure(Error),
    /// A run may fail, depending on something that cannot be seen from here.
    Warning(String),
}

impl Finding {
    /// A failure, unless there is an `excuse` under which a run would still work.
    fn new(error: Error, excuse: Option<String>) -> Self {
        match excuse {
            Some(excuse) => Self::Warning(format!("{error}. This is no fault if {excuse}")),
            None => Self::Failure(error),
        }
    }
}

/// Tries the names, programs, statements, hosts and listeners of a job of steps.
pub(crate) fn check_flow(config: &Config, flow: &FlowSettings) -> Vec<Finding> {
    let parameters = match default_parameters(flow) {
        Ok(parameters) => parameters,
        Err(error) => return vec![Finding::Failure(error)],
    };
    let mut findings = check_names(config, flow, &parameters);
    let mut on_workers = false;
    for (position, step) in flow.steps.iter().enumerate() {
        on_workers |= config.broker.is_some() && step.mode != Mode::Sync;
        let (location, earlier) = (
            flow.step_location(position),
            steps_before(config, flow, position),
        );
        let check = StepCheck {
            config,
            step,
            location: &location,
            parameters: &parameters,
            earlier,
            on_workers,
        };
        findings.extend(check.templates());
        findings.extend(check.command());
        findings.extend(
            check
                .statements()
                .unwrap_or_else(|error| vec![check.unreachable_database(error)]),
        );
        if let Some(call) = &step.http {
            findings.extend(check_host(&GatewaySettings::for_call(
                &call.url,
                CONNECT_TIMEOUT,
                &location,
            )));
        }
        findings.extend(check_listeners(
            config,
            [&step.on_finish, &step.on_failure],
            &location,
            on_workers,
        ));
    }
    findings.extend(check_listeners(
        config,
        [&flow.on_finish, &flow.on_failure],
        &flow.location,
        on_workers,
    ));
    findings
}

/// `hooks` are the `on_finish` and the `on_failure` at `place`.
pub(crate) fn check_listeners(
    config: &Config,
    hooks: [&Option<Hook>; 2],
    location: &ConfigLocation,
    on_workers: bool,
) -> Vec<Finding> {
    let check = |(key, hook): (&str, &Option<Hook>)| {
        let (hook, location) = (hook.as_ref()?, location.child(key));
        if let Some(url) = &hook.webhook {
            return check_host(&GatewaySettings::for_call(url, CONNECT_TIMEOUT, &location));
        }
        let (Obstacle::File(cause) | Obstacle::NotInstalled(cause)) =
            program::obstacle(&hook.command, &config.folder)?;
        Some(Finding::new(
            location.error(cause),
            workers_excuse(on_workers),
        ))
    };
    ["on_finish", "on_failure"]
        .into_iter()
        .zip(hooks)
        .filter_map(check)
        .collect()
}

/// Fails if the config itself keeps a scheduled job from ever running.
pub(crate) fn require_names_of_fires(config: &Config) -> Result<()> {
    for flow in config.flows.values().filter(|flow| flow.schedule.is_some()) {
        if let Some(missing) = names::missing(config, flow, &default_parameters(flow)?).first() {
            return Err(missing.error(FIX_FOR_A_FIRE));
        }
    }
    Ok(())
}

/// Logs what would fail a job's next fire. The daemon goes on, because a file or a server can be
/// mended before then, and the other jobs must run. It does not wait for servers to answer either.
pub(crate) fn log_failures_of_fires(resources: &Resources, job: &str) {
    let Some(flow) = resources
        .config
        .flows
        .get(job)
        .filter(|flow| flow.schedule.is_some())
    else {
        return;
    };
    let (config, flow) = (resources.config.clone(), flow.clone());
    thread::spawn(move || {
        let children = config
            .with_sub_steps(&flow.steps)
            .into_iter()
            .filter_map(|step| config.sub_flow(step));
        for finding in [&flow]
            .into_iter()
            .chain(children)
            .flat_map(|flow| check_flow(&config, flow))
        {
            if let Finding::Failure(error) = finding {
                log::error!("{}: mend this before its next fire: {error}", flow.name);
            }
        }
    });
}

const FIX_FOR_A_FIRE: &str = "A fire of the schedule has only `params`, so add it there";

/// The parameters of a fire, or else of a `run-job` that gives none.
fn default_parameters(flow: &FlowSettings) -> Result<Parameters> {
    launching::parameters(
        flow,
        &Parameters::default(),
        flow.schedule.as_ref().map(|_| Utc::now()),
    )
}

fn check_names(config: &Config, flow: &FlowSettings, parameters: &Parameters) -> Vec<Finding> {
    let missing = names::missing(config, flow, parameters);
    let failures = |fix| {
        missing
            .iter()
            .map(|missing| Finding::Failure(missing.error(fix)))
            .collect()
    };
    if flow.schedule.is_some() {
        return failures(FIX_FOR_A_FIRE);
    }
    // A sub-job inherits parameters, so its names are checked with those of the job that runs it.
    if missing.is_empty() || !callers(config, flow).is_empty() {
        return Vec::new();
    }
    if !flow.params.is_empty() {
        return failures("Add it to `params`");
    }
    let mut arguments: Vec<_> = missing
        .iter()
        .map(|missing| format!("{}=VALUE", missing.name))
        .collect();
    arguments.sort();
    arguments.dedup();
    vec![Finding::Warning(format!(
        "it has no `params`, so the command line must give the names that its steps use: run-job {} {}",
        flow.name,
        arguments.join(" ")
    ))]
}

fn check_host(settings: &GatewaySettings) -> Option<Finding> {
    let error = gateway::http::check_connection(settings).err()?;
    Some(Finding::Failure(
        error.about(&settings.location.to_string()),
    ))
}

fn workers_excuse(on_workers: bool) -> Option<String> {
    on_workers.then(|| "the workers have it".to_owned())
}

/// Each job that runs `flow`, with the position of the step that does.
fn callers<'a>(config: &'a Config, flow: &FlowSettings) -> Vec<(&'a FlowSettings, usize)> {
    let steps = config
        .flows
        .values()
        .flat_map(|caller| (0..caller.steps.len()).map(move |at| (caller, at)));
    steps
        .filter(|(caller, at)| caller.steps[*at].job.as_ref() == Some(&flow.name))
        .collect()
}

/// The steps that may have run before this one, in its own job, its callers and their sub-jobs.
fn steps_before<'a>(
    config: &'a Config,
    flow: &'a FlowSettings,
    position: usize,
) -> Vec<&'a StepSettings> {
    let mut steps = config.with_sub_steps(&flow.steps[..position]);
    for (caller, position) in callers(config, flow) {
        steps.extend(steps_before(config, caller, position));
    }
    steps
}

struct StepCheck<'a> {
    config: &'a Config,
    step: &'a StepSettings,
    location: &'a ConfigLocation,
    parameters: &'a Parameters,
    earlier: Vec<&'a StepSettings>,
    /// Whether another machine may run it.
    on_workers: bool,
}

impl StepCheck<'_> {
    fn has_parameter(&self, name: &str) -> bool {
        self.parameters
            .as_slice()
            .iter()
            .any(|parameter| parameter.name == name)
    }

    /// `None` if the template uses a value that only a launch gives.
    fn render(&self, template: &Template) -> Option<Result<String, String>> {
        let pairs = self
            .parameters
            .as_slice()
            .iter()
            .map(|one| (one.name.as_str(), one.value.as_str()));
        let payload = serde_json::Value::from_iter(pairs).to_string();
        let variables: Variables = template.variables().iter().collect();
        let is_known = template
            .variables()
            .iter()
            .all(|name| self.has_parameter(name));
        is_known.then(|| template.render(&variables.over(&payload, Uuid::nil())))
    }

    fn templates(&self) -> Vec<Finding> {
        let causes = self
            .step
            .templates()
            .into_iter()
            .filter_map(|template| self.render(template)?.err());
        causes
            .map(|cause| {
                Finding::Failure(self.location.error(format!("a template fails: {cause}")))
            })
            .collect()
    }

    fn command(&self) -> Option<Finding> {
        let arguments: Vec<_> = self
            .step
            .command
            .iter()
            .map_while(|one| self.render(one)?.ok())
            .collect();
        let (cause, excuse) = match program::obstacle(&arguments, &self.config.folder)? {
            Obstacle::File(cause) => (cause, self.excuse_for_a_file()),
            Obstacle::NotInstalled(cause) => (cause, workers_excuse(self.on_workers)),
        };
        Some(Finding::new(
            self.location.child("command").error(cause),
            excuse,
        ))
    }

    fn excuse_for_a_file(&self) -> Option<String> {
        let maker = self.earlier.iter().find(|step| step.runs_a_program());
        maker
            .map(|step| format!("step `{}` creates it", step.name))
            .or(workers_excuse(self.on_workers))
    }

    fn database_of<'a>(&'a self, step: &'a StepSettings) -> &'a DatabaseUrl {
        step.url.as_ref().unwrap_or(&self.config.repository.url)
    }

    fn unreachable_database(&self, error: Error) -> Finding {
        let url = self.database_of(self.step);
        let excuse = self.excuse_for_a_file().filter(|_| url.is_file());
        Finding::new(error.about(&format!("{}: {url}", self.location)), excuse)
    }

    fn statements(&self) -> Result<Vec<Finding>> {
        let mut findings = Vec::new();
        if self.step.sql.is_empty() {
            return Ok(findings);
        }
        let mut connection = Connection::open(self.database_of(self.step), Role::Source(None))?;
        for (position, text) in self.step.sql.iter().enumerate() {
            let bound = task::bound(connection.dialect(), text, self.parameters.as_slice());
            if let Some(objection) = (StatementCheck { text, bound }).objection(&mut connection)? {
                let cause = format!("statement {}: {}", position + 1, objection.message);
                let excuse = self.excuse_for_a_statement(position, &objection);
                findings.push(Finding::new(
                    self.location.child("sql").error(cause),
                    excuse,
                ));
            }
        }
        Ok(findings)
    }

    fn excuse_for_a_statement(&self, position: usize, objection: &Objection) -> Option<String> {
        if objection.kind == ObjectionKind::Syntax {
            return None;
        }
        let text = &self.step.sql[position];
        let prepares = |earlier: &String| may_prepare(earlier, objection);
        if self.step.sql[..position].iter().any(prepares) {
            return Some("an earlier statement creates what it needs".to_owned());
        }
        // Two URLs may name one database, so the statements of every earlier step count.
        let may_create = |step: &StepSettings| {
            step.runs_a_program() || step.http.is_some() || step.sql.iter().any(prepares)
        };
        if let Some(step) = self.earlier.iter().find(|step| may_create(step)) {
            return Some(format!("step `{}` creates what it needs", step.name));
        }
        // PostgreSQL picks functions and operators by the types of the values, which only a launch gives.
        let lacks_types = self
            .database_of(self.step)
            .dialect()
            .picks_functions_by_type()
            && objection.kind == ObjectionKind::Other
            && db::split_named(text)
                .0
                .iter()
                .any(|(_, name)| !self.has_parameter(name));
        lacks_types
            .then(|| "it comes from the types of parameters that only a launch gives".to_owned())
    }
}

/// Whether running `earlier` may remove the database's `objection`.
fn may_prepare(earlier: &str, objection: &Objection) -> bool {
    let words = db::words(earlier);
    let defines_it = || {
        objection.kind != ObjectionKind::MissingTable
            || words
                .iter()
                .any(|word| objection.table_words.contains(word))
    };
    match words.first().map_or("", String::as_str) {
        "create" | "alter" | "rename" | "drop" => defines_it(),
        "select" | "with" => words.iter().any(|word| word == "into") && defines_it(),
        "truncate" => false,
        // What is left, such as CALL, SET or ATTACH, may do anything.
        first => !db::is_about_rows(first),
    }
}
