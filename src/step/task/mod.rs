//! The steps of a job of steps. They share nothing but the repository, so any worker can run one.

mod chunk;
mod command;
mod http;
mod sql;

pub use chunk::{Chunked, ItemReader};
pub(crate) use command::{CommandStep, run_command};
pub(crate) use http::HttpStep;
pub(crate) use sql::{SqlStep, bound};

use crate::error::{Error, Result};
use crate::repository::{Context, Counters, Lease, Parameters, StepExecution, record};
use crate::stop::Stop;

/// A step of your own. After a crash or a failure it runs again, with the context that it last saved.
pub trait Step: Send + Sync {
    /// Does the work. A long step calls [`StepRun::check`] as it goes.
    fn run(&self, run: &mut StepRun<'_>) -> Result<()>;
}

impl<F: Fn(&mut StepRun<'_>) -> Result<()> + Send + Sync> Step for F {
    fn run(&self, run: &mut StepRun<'_>) -> Result<()> {
        self(run)
    }
}

/// What a running step can see and do.
pub struct StepRun<'a> {
    pub(crate) lease: &'a Lease,
    pub(crate) execution_id: i64,
    pub(crate) instance_id: i64,
    pub(crate) parameters: &'a Parameters,
    pub(crate) step: &'a mut StepExecution,
    pub(crate) stop: Stop,
}

impl StepRun<'_> {
    /// The value of a job parameter.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.parameters
            .as_slice()
            .iter()
            .find(|parameter| parameter.name == name)
            .map(|parameter| parameter.value.as_str())
    }

    /// What the step remembers. It is saved at each checkpoint, and at the end.
    pub fn context(&mut self) -> &mut Context {
        &mut self.step.run.context
    }

    /// What the step has done.
    pub fn counters(&mut self) -> &mut Counters {
        &mut self.step.counters
    }

    /// Commits the context and the counters.
    pub fn checkpoint(&mut self) -> Result<()> {
        self.step.counters.commit += 1;
        record::step(self.lease, self.execution_id, self.step)
    }

    /// Fails once the step must end: at its `timeout`, at a stop, or when another node may be running it.
    pub fn check(&self) -> Result<()> {
        if self.stop.is_requested() {
            Err(Error::Stopped)
        } else {
            self.lease.permit().require()
        }
    }

    /// The parameters as a JSON object, for templates.
    fn payload(&self) -> String {
        let pairs = self
            .parameters
            .as_slice()
            .iter()
            .map(|parameter| (parameter.name.as_str(), parameter.value.as_str()));
        serde_json::Value::from_iter(pairs).to_string()
    }
}
