//! The library's entry point.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use prometheus::IntCounter;

use crate::admin::Admin;
use crate::broker::Broker;
use crate::config::Config;
use crate::daemon::{StuckAlert, serve, worker};
use crate::error::Result;
use crate::gateway::{Dispatcher, Gateway};
use crate::job::{FlowRun, Launch, Master, RunMode, Summary, flow, launch, lease};
use crate::message::Key;
use crate::metrics::Metrics;
use crate::relay::{Observer, Relay};
use crate::repository::{Origin, Parameters, Repository, instance};
use crate::source::{Scan, Source};
use crate::stop::{OutagePolicy, Stop};

/// How far a run has come, for a progress bar.
#[derive(Clone)]
pub(crate) struct Meter {
    ended: Vec<IntCounter>,
    total: Arc<AtomicU64>,
}

impl Meter {
    /// How many messages have ended, and how many rows were waiting at the start.
    pub fn read(&self) -> (u64, u64) {
        (
            self.ended.iter().map(IntCounter::get).sum(),
            self.total.load(Ordering::Relaxed),
        )
    }
}

/// Runs the jobs of one config.
#[derive(Clone)]
pub struct Pitcher {
    pub(crate) config: Arc<Config>,
    pub(crate) stop: Stop,
    /// For a sub-job, whose `stop` is its parent's step's: that of the process.
    pub(crate) outer_stop: Option<Stop>,
    pub(crate) meter: Option<Meter>,
    pub(crate) metrics: Metrics,
    pub(crate) own_sources: HashMap<String, Arc<dyn Source>>,
    pub(crate) own_gateways: HashMap<String, Arc<dyn Gateway>>,
    pub(crate) code: HashMap<String, flow::Code>,
    /// Jobs that share a gateway share its limits.
    pub(crate) dispatchers: Arc<Mutex<HashMap<String, Dispatcher>>>,
    pub(crate) broker: Arc<Mutex<Option<Arc<dyn Broker>>>>,
}

impl Pitcher {
    /// Connects to nothing until it is asked to run.
    pub fn new(config: Config) -> Self {
        Self {
            config: Arc::new(config),
            stop: Stop::default(),
            outer_stop: None,
            meter: None,
            metrics: Metrics::default(),
            own_sources: HashMap::new(),
            own_gateways: HashMap::new(),
            code: HashMap::new(),
            dispatchers: Arc::default(),
            broker: Arc::default(),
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

    /// Has the workers hear of their work through `broker`. The config then needs no `[broker]`.
    pub fn with_broker(self, broker: impl Broker + 'static) -> Self {
        Self {
            broker: Arc::new(Mutex::new(Some(Arc::new(broker)))),
            ..self
        }
    }

    /// Asking this for a stop lets the requests in flight finish, and ends the run.
    pub fn stop(&self) -> &Stop {
        &self.stop
    }

    /// Has runs count their backlog first, and report their progress.
    pub(crate) fn meter(&mut self) -> Meter {
        let ended = self
            .config
            .jobs
            .keys()
            .flat_map(|job| self.metrics.outcomes(job))
            .collect();
        self.meter
            .get_or_insert(Meter {
                ended,
                total: Arc::default(),
            })
            .clone()
    }

    /// Connects to the repository, to read its history.
    pub fn repository(&self) -> Result<Repository> {
        Repository::open(&self.config.repository, &self.one_shot())
    }

    /// Runs a job as `pitcher run-job` does. A job of steps may be handed to the workers.
    pub fn run_job(&self, job: &str, parameters: &Parameters) -> Result<Summary> {
        self.run(job, parameters, false)
    }

    /// As [`Self::run_job`], but waits for the workers.
    pub fn run_job_to_its_end(&self, job: &str, parameters: &Parameters) -> Result<Summary> {
        self.run(job, parameters, true)
    }

    /// Sends the first `rows` waiting rows of a relay, and restarts nothing.
    pub(crate) fn run_sample(&self, job: &str, rows: usize, observer: Observer) -> Result<Summary> {
        let (mut relay, repository) = self.connect(job)?;
        relay.observer = Some(observer);
        lease::once(&repository, job, &self.stop, |lease| {
            Master::run(&relay, lease, RunMode::Sample(rows))
        })
    }

    pub(crate) fn connect(&self, job: &str) -> Result<(Relay, Repository)> {
        let mut relay = self.relay(self.config.job(job)?, &self.one_shot())?;
        let repository = self.repository()?;
        self.attach(&mut relay, &repository)?;
        Ok((relay, repository))
    }

    pub(crate) fn run(&self, job: &str, parameters: &Parameters, wait: bool) -> Result<Summary> {
        if let Some(flow) = self.config.flows.get(job) {
            return FlowRun::new(self, flow, &self.repository()?)?.run(parameters, None, wait);
        }
        let result = self.run_relay(job, parameters);
        StuckAlert::default().look(&Admin::new(self), self.config.job(job)?, false);
        result
    }

    pub(crate) fn run_relay(&self, job: &str, parameters: &Parameters) -> Result<Summary> {
        let (relay, repository) = self.connect(job)?;
        if !parameters.as_slice().is_empty() {
            launch::refuse_if_complete(&repository, job, parameters)?;
        }
        relay
            .source
            .warnings()?
            .iter()
            .for_each(|warning| log::warn!("{job}: {warning}"));
        if let Some(meter) = &self.meter {
            meter
                .total
                .fetch_add(relay.source.count()?, Ordering::Relaxed);
        }
        lease::once(&repository, job, &self.stop, |lease| {
            let goal = match parameters.as_slice() {
                [] => RunMode::Drain,
                _ => RunMode::Instance(
                    Launch::named(lease, parameters.clone(), Origin::User)?.into(),
                ),
            };
            let summary = Master::run(&relay, lease, goal)?;
            if summary.error.is_none() {
                serve::prune_briefly(lease, &self.config.retention);
            }
            Ok(summary)
        })
    }

    /// Restarts every failed, stopped or crashed instance of `job` now, the oldest first.
    pub fn restart_failed(&self, job: &str) -> Result<Summary> {
        if let Some(flow) = self.config.flows.get(job) {
            return FlowRun::new(self, flow, &self.repository()?)?.restart_failed(false);
        }
        let (settings, repository) = (self.config.job(job)?, self.repository()?);
        if instance::all_open(&repository, job)?.is_empty() {
            return Ok(Summary::new(job));
        }
        let mut relay = self.relay(settings, &self.one_shot())?;
        self.attach(&mut relay, &repository)?;
        lease::once(&repository, job, &self.stop, |lease| {
            Master::run(&relay, lease, RunMode::Restart)
        })
    }

    /// Takes steps and messages from the broker until a stop.
    pub fn work(&self) -> Result<()> {
        worker::Worker::run(self)
    }

    /// The same jobs, under a stop of their own.
    pub(crate) fn until(&self, stop: Stop) -> Self {
        Self {
            stop,
            outer_stop: self.outer_stop.clone().or(Some(self.stop.clone())),
            ..self.clone()
        }
    }

    /// Whether this is a sub-job that was told to stop, in a process that goes on.
    pub(crate) fn is_cut_short(&self) -> bool {
        self.stop.is_requested()
            && self
                .outer_stop
                .as_ref()
                .is_some_and(|outer| !outer.is_requested())
    }

    /// Whether `job` is a relay whose rows, up to the last that the first call saw, are all gone.
    /// That is how a `job` step waits for a relay that a daemon holds.
    pub(crate) fn has_relayed(
        &self,
        job: &str,
        backlog: &mut Option<(Relay, Option<Key>)>,
    ) -> Result<bool> {
        let Some(settings) = self.config.jobs.get(job) else {
            return Ok(false);
        };
        let (relay, last) = match backlog {
            Some(known) => known,
            None => {
                let relay = self.relay(settings, &self.one_shot())?;
                let last = relay.source.last_key()?;
                backlog.insert((relay, last))
            }
        };
        let scan = Scan {
            after: None,
            through: last.as_ref(),
            rows: 1,
            bytes: 1,
            urgent: None,
            outside_window: false,
            from_end: false,
            is_held: &|_| false,
        };
        Ok(last.is_none() || relay.source.read(&scan)?.rows.is_empty())
    }

    /// Polls and fires every job until a stop, standing by where another node is master. It does not listen on `[server]`.
    ///
    /// ```no_run
    /// let pitcher = pitcher::Pitcher::new(pitcher::Config::load("pitcher.toml")?);
    /// let stop = pitcher.stop().clone();
    /// let daemon = std::thread::spawn(move || pitcher.serve());
    /// // When the program shuts down:
    /// stop.request();
    /// daemon.join().expect("it does not panic")?;
    /// # Ok::<(), pitcher::Error>(())
    /// ```
    pub fn serve(&self) -> Result<()> {
        serve::serve(self)
    }

    pub(crate) fn metrics(&self) -> &Metrics {
        &self.metrics
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn one_shot(&self) -> OutagePolicy {
        OutagePolicy::one_shot(self.stop.clone())
    }
}
