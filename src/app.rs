//! [`Pitcher`], where a program that uses the library begins.

use std::sync::Arc;

use crate::broker::Broker;
use crate::config::Config;
use crate::daemon;
use crate::daemon::stuck_alert;
use crate::error::{Error, Result, suggest};
use crate::gateway::Gateway;
use crate::job::flow::{FlowRun, WaitUntil};
use crate::job::{Flow, Resources, Summary, flow, run};
use crate::repository::{Parameters, Repository};
use crate::source::Source;
use crate::stop::Stop;

/// Runs the jobs of one config.
///
/// A run can fail in two ways. It returns an error if it could not start, and a [`Summary`] with an
/// `error` if it left work undone. [`Summary::into_result`] turns the second into the first.
#[derive(Clone)]
pub struct Pitcher {
    pub(crate) resources: Resources,
}

/// The settings of `[gateways.NAME]` that a [`Gateway`] of your own has to act on itself.
#[derive(Clone)]
#[non_exhaustive]
pub struct GatewayConfig {
    /// The `url`.
    pub url: String,
    /// The `receipt_secret`, which a call with receipts has to prove that it knows.
    pub receipt_secret: Option<String>,
}

impl Pitcher {
    /// Connects to nothing until it is asked to run.
    pub fn new(config: Config) -> Self {
        Self {
            resources: Resources::new(config, run_to_its_end),
        }
    }

    /// Has `job` read from `source`. Its config then needs no `[jobs.NAME.source]`.
    pub fn with_source(mut self, job: &str, source: impl Source + 'static) -> Self {
        let sources = &mut self.resources.own_sources;
        sources.insert(job.to_owned(), Arc::new(source));
        self
    }

    /// Has `gateway` build the requests and judge the replies of `[gateways.NAME]`, whose limits,
    /// rules and TLS settings still hold.
    pub fn with_gateway(mut self, name: &str, gateway: impl Gateway + 'static) -> Self {
        self.resources.gateways.add_own(name, Arc::new(gateway));
        self
    }

    /// Has the workers hear of their work through `broker`. The config then needs no `[broker]`.
    pub fn with_broker(mut self, broker: impl Broker + 'static) -> Self {
        self.resources.set_own_broker(Arc::new(broker));
        self
    }

    /// Adds a job of steps, after the jobs that it runs. Workers must add the same.
    pub fn with_flow(mut self, flow: Flow) -> Result<Self> {
        let (name, code) = flow.add_to(Arc::make_mut(&mut self.resources.config))?;
        self.resources.flow_code.insert(name, code);
        Ok(self)
    }

    /// Returns what the config says about `[gateways.NAME]`, for building a [`Gateway`] of your
    /// own.
    pub fn gateway_config(&self, name: &str) -> Result<GatewayConfig> {
        let gateways = &self.resources.config.gateways;
        let Some(settings) = gateways.get(name) else {
            let known = suggest(name, gateways.keys().map(String::as_str));
            return Err(Error::Usage(format!(
                "there is no [gateways.{name}]. {known}"
            )));
        };
        Ok(GatewayConfig {
            url: settings.url.fixed.to_string(),
            receipt_secret: settings.receipt_secret.clone(),
        })
    }

    /// Returns the stop of all its runs. A request for it lets the requests in flight finish first.
    pub fn stop(&self) -> &Stop {
        self.resources.stop()
    }

    /// Connects to the repository, to read its history.
    pub fn repository(&self) -> Result<Repository> {
        self.resources.repository()
    }

    /// Runs a job as `pitcher run-job` does. A job of steps may be handed to the workers.
    pub fn run_job(&self, job: &str, parameters: &Parameters) -> Result<Summary> {
        run_job(&self.resources, job, parameters, WaitUntil::HandedOver)
    }

    /// As [`Self::run_job`], but waits for the workers.
    pub fn run_job_to_its_end(&self, job: &str, parameters: &Parameters) -> Result<Summary> {
        run_to_its_end(&self.resources, job, parameters)
    }

    /// Restarts every failed, stopped or crashed instance of `job` now, the oldest first.
    pub fn restart_failed(&self, job: &str) -> Result<Summary> {
        run::restart_failed(&self.resources, job)
    }

    /// Takes steps and messages from the broker until a stop.
    pub fn work(&self) -> Result<()> {
        daemon::work(&self.resources)
    }

    /// Polls and fires every job until a stop, and stands by where another node is master. It does
    /// not listen on `[server]`; for that, use `cli::main_with`.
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
        daemon::serve(&self.resources)
    }
}

fn run_to_its_end(resources: &Resources, job: &str, parameters: &Parameters) -> Result<Summary> {
    run_job(resources, job, parameters, WaitUntil::Ended)
}

fn run_job(
    resources: &Resources,
    job: &str,
    parameters: &Parameters,
    wait: WaitUntil,
) -> Result<Summary> {
    if let Some(settings) = resources.config.flows.get(job) {
        let repository = resources.repository()?;
        let run = FlowRun::new(resources, settings, &repository)?;
        return flow::run_job(&run, parameters, None, wait);
    }
    let settings = resources.config.relay(job)?;
    let result = run::relay(resources, job, parameters);
    stuck_alert::look_after_run(resources, settings);
    result
}
