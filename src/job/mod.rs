//! Launching, restarting and scheduling jobs.
//!
//! - An instance is a job's name and its identifying parameters. Once complete it never runs again.
//! - Only the holder of a job's lease launches it, so an execution that a new holder finds running
//!   has crashed. It is failed, and restarted like any other failure.
//! - `run-job`, `restart-failed` and `serve` are one [`Supervisor`] with different goals.

mod alarm;
mod engine;
mod intake;
mod launch;
mod restarts;
mod serve;
mod summary;
mod supervisor;
mod tenure;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use self::launch::Launch;
pub use self::summary::Summary;
use self::supervisor::{Goal, Supervisor};
use crate::config::{Config, JobSettings};
use crate::error::{Error, Result, suggest};
use crate::gateway::{self, Dispatcher};
use crate::logs::Traffic;
use crate::repository::{Node, Origin, Parameters, Repository};
use crate::source::{Source, Table};
use crate::step::Relay;
use crate::stop::{Patience, Stop};
use crate::template::Variables;

/// How far a run has come, for a progress bar.
#[derive(Debug, Clone, Default)]
pub struct Meter {
    ended: Arc<AtomicU64>,
    total: Arc<AtomicU64>,
}

impl Meter {
    /// How many messages have ended, and how many rows were waiting at the start.
    pub fn read(&self) -> (u64, u64) {
        (self.ended.load(Ordering::Relaxed), self.total.load(Ordering::Relaxed))
    }
}

/// Runs the jobs of one config.
pub struct Pitcher {
    config: Config,
    stop: Stop,
    node: Node,
    meter: Option<Meter>,
    /// Jobs that share a gateway share its limits.
    dispatchers: Mutex<HashMap<String, Dispatcher>>,
}

impl Pitcher {
    /// Connects to nothing until it is asked to run.
    pub fn new(config: Config) -> Self {
        Self {
            config,
            stop: Stop::default(),
            node: Node::this_process(),
            meter: None,
            dispatchers: Mutex::default(),
        }
    }

    /// Asking this for a stop lets the requests in flight finish, and ends the run.
    pub fn stop(&self) -> &Stop {
        &self.stop
    }

    /// Has runs count their backlog first, and report their progress.
    pub fn meter(&mut self) -> Meter {
        self.meter.get_or_insert_default().clone()
    }

    /// Connects to the repository, to read its history.
    pub fn repository(&self) -> Result<Repository> {
        Repository::open(&self.config.repository, &self.one_shot())
    }

    /// With no parameters, restarts what failed and then sends the backlog in cycles.
    /// With any, runs or restarts exactly the instance that they name.
    pub fn run_job(&self, job: &str, parameters: &Parameters) -> Result<Summary> {
        let relay = self.relay(self.config.job(job)?, &self.one_shot())?;
        let repository = self.repository()?;
        if !parameters.as_slice().is_empty() {
            launch::refuse_if_complete(&repository, job, parameters)?;
        }
        if let Some(meter) = &self.meter {
            meter.total.fetch_add(relay.source.count()?, Ordering::Relaxed);
        }
        tenure::once(&repository, job, &self.node, &self.stop, |lease| {
            let goal = match parameters.as_slice() {
                [] => Goal::Drain,
                _ => Goal::Instance(Launch::named(lease, parameters.clone(), Origin::User)?.into()),
            };
            let summary = Supervisor::run(&relay, lease, goal)?;
            if summary.error.is_none() {
                serve::prune_briefly(lease, &self.config.retention);
            }
            Ok(summary)
        })
    }

    /// Restarts every failed, stopped or crashed instance of `job` now, the oldest first.
    pub fn restart_failed(&self, job: &str) -> Result<Summary> {
        let (settings, repository) = (self.config.job(job)?, self.repository()?);
        if repository.open_instances(job)?.is_empty() {
            return Ok(Summary::new(job));
        }
        let relay = self.relay(settings, &self.one_shot())?;
        tenure::once(&repository, job, &self.node, &self.stop, |lease| {
            Supervisor::run(&relay, lease, Goal::Restart)
        })
    }

    /// Polls and fires every job until a stop, standing by where another node is master.
    pub fn serve(&self) -> Result<()> {
        serve::serve(self)
    }

    /// The SQL for a PostgreSQL trigger that wakes `job` as soon as a row is committed.
    pub fn notify_trigger(&self, job: &str) -> Result<String> {
        let trigger = self.table(self.config.job(job)?, &self.one_shot())?.notify_trigger();
        trigger.ok_or_else(|| {
            Error::Usage("only PostgreSQL has NOTIFY. Lower `poll_interval` instead".to_owned())
        })
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    fn one_shot(&self) -> Patience {
        Patience::one_shot(self.stop.clone())
    }

    fn table(&self, job: &JobSettings, patience: &Patience) -> Result<Table> {
        Table::open(&job.source, &job.place.child("source"), patience, self.config.repository.lease)
    }

    fn relay(&self, job: &JobSettings, patience: &Patience) -> Result<Relay> {
        let settings = &self.config.gateways[&job.gateway];
        let (gateway, source) = (gateway::build(settings)?, Arc::new(self.table(job, patience)?));
        let columns = source.columns();
        let templates = settings.templates();
        let variables = templates
            .iter()
            .flat_map(|(place, template)| template.variables().iter().map(move |name| (place.clone(), name)));
        let variables = variables.filter(|(_, name)| !Variables::BUILT_IN.contains(&name.as_str()));
        let recipient = job.recipient.iter().map(|name| (job.place.child("recipient"), name));
        if let Some((place, name)) = variables.chain(recipient).find(|(_, name)| !columns.contains(name)) {
            let known = suggest(name, columns.iter().map(String::as_str));
            return Err(place.error(format!("`{}` has no column `{name}`. {known}", job.source.table)));
        }
        if settings.batch > 1 && settings.body.is_none() && columns.iter().any(|name| name == "message_id") {
            let cause = "a batch adds `message_id` to each row, which has that column already. Give the gateway a `body`";
            return Err(settings.place.child("batch").error(cause));
        }
        let dispatcher = match self.dispatchers.lock().entry(job.gateway.clone()) {
            std::collections::hash_map::Entry::Occupied(known) => known.get().clone(),
            std::collections::hash_map::Entry::Vacant(new) => new.insert(Dispatcher::new(settings)?).clone(),
        };
        Ok(Relay {
            settings: job.clone(),
            source,
            gateway,
            dispatcher,
            traffic: Traffic::open(&self.config.logs)?.map(Arc::new),
            patience: patience.clone(),
            ended: self.meter.clone().unwrap_or_default().ended,
        })
    }
}
