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
mod pacing;
mod restarts;
mod serve;
mod summary;
mod supervisor;
mod tenure;
mod wiring;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use self::launch::Launch;
pub use self::summary::Summary;
use self::supervisor::{Goal, Supervisor};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::gateway::{Dispatcher, Gateway};
use crate::repository::{Node, Origin, Parameters, Repository};
use crate::source::{Source, Table};
use crate::stop::{Patience, Stop};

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
    own_sources: HashMap<String, Arc<dyn Source>>,
    own_gateways: HashMap<String, Arc<dyn Gateway>>,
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
            own_sources: HashMap::new(),
            own_gateways: HashMap::new(),
            dispatchers: Mutex::default(),
        }
    }

    /// Has `job` read from `source`. Its config then needs no `[jobs.NAME.source]`.
    pub fn with_source(mut self, job: &str, source: impl Source + 'static) -> Self {
        self.own_sources.insert(job.to_owned(), Arc::new(source));
        self
    }

    /// Has `gateway` build the requests and judge the replies of `[gateways.NAME]`, whose limits,
    /// rules and TLS settings still hold.
    pub fn with_gateway(mut self, name: &str, gateway: impl Gateway + 'static) -> Self {
        self.own_gateways.insert(name.to_owned(), Arc::new(gateway));
        self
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
        let trigger = Table::open(self.config.job(job)?, &self.one_shot(), self.config.repository.lease)?
            .notify_trigger();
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
}
