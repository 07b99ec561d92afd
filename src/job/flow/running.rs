//! Running one step: its kind, its time limit and its retries.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::FlowRun;
use super::sub_job::SubJob;
use crate::backoff::Backoff;
use crate::config::StepSettings;
use crate::error::{Error, Result};
use crate::job::execution;
use crate::repository::{BatchStatus, JobExecution, Lease, Run, record};
use crate::step::{CommandStep, HttpStep, SqlStep, Step, StepRun};
use crate::stop::Stop;

const RETRY: Backoff = Backoff {
    first: Duration::from_millis(500),
    most: Duration::from_secs(30),
};

type Flag<'a> = &'a (dyn Fn() -> bool + Sync);

impl FlowRun<'_> {
    /// An error means that the step's end could not be recorded.
    pub(super) fn run_step(
        &self,
        lease: &Lease,
        execution: &JobExecution,
        step_id: i64,
        waits: &dyn Fn(),
    ) -> Result<()> {
        let Some(mut step) = execution
            .steps
            .iter()
            .find(|step| step.id == step_id)
            .cloned()
        else {
            return Ok(());
        };
        match step.run.status {
            BatchStatus::Starting => {}
            BatchStatus::Started => {
                step.run
                    .end(BatchStatus::Stopped, "its worker died or lost its lease");
                return record::step(lease, execution.id, &mut step);
            }
            _ => return Ok(()),
        }
        let settings = self
            .flow
            .steps
            .iter()
            .find(|settings| settings.name == step.name);
        settings
            .and_then(|settings| settings.job.as_ref())
            .inspect(|_| waits());
        (step.run.status, step.run.start_time) =
            (BatchStatus::Started, Run::start(None).start_time);
        record::step(lease, execution.id, &mut step)?;
        let (execution_id, instance_id, parameters) =
            (execution.id, execution.instance_id, &execution.parameters);
        let mut run = StepRun {
            lease,
            execution_id,
            instance_id,
            parameters,
            step: &mut step,
            stop: Stop::default(),
        };
        let unknown = || Error::Failed("this process's config has no such step".to_owned());
        let asked = record::watch_stop(self.repository, execution);
        let is_stopping = || self.resources.stop().is_requested() || *asked.get();
        let result = settings
            .ok_or_else(unknown)
            .and_then(|settings| self.with_retries(settings, &mut run, &is_stopping));
        // Workers start a stopped step again. That is right after a lapse or a shutdown, and only then.
        let error = result.err().map(|error| match error {
            Error::LeaseLapsed if self.broker.is_some() => Error::Stopped,
            Error::Stopped if self.broker.is_some() && self.resources.is_stopped_by_parent() => {
                Error::Failed("its parent's step ended it".to_owned())
            }
            error => error,
        });
        execution::end(&mut step.run, error.as_ref());
        record::step(lease, execution.id, &mut step)?;
        settings.inspect(|settings| self.step_ended(settings, execution, &step));
        Ok(())
    }

    fn with_retries(
        &self,
        settings: &StepSettings,
        run: &mut StepRun<'_>,
        is_stopping: Flag<'_>,
    ) -> Result<()> {
        let (step, stop) = (self.build(settings)?, self.resources.stop());
        let mut failures = 0;
        loop {
            match self.within_limits(&*step, settings.timeout, run, is_stopping) {
                Err(error)
                    if failures < settings.retries
                        && !error.is_stop()
                        && !matches!(error, Error::LeaseLapsed)
                        && run.lease.permit().require().is_ok() =>
                {
                    failures += 1;
                    log::warn!(
                        "{} {}: {error}; retry {failures} of {}",
                        self.flow.name,
                        settings.name,
                        settings.retries
                    );
                    run.context().insert("retries".to_owned(), failures.into());
                    let again_at = Instant::now() + RETRY.after(failures);
                    while Instant::now() < again_at && !is_stopping() {
                        stop.sleep(Duration::from_millis(20));
                    }
                }
                result => return result,
            }
        }
    }

    /// Asks the step to end at its time-out, at a stop, and when the lease lapses.
    fn within_limits(
        &self,
        step: &dyn Step,
        timeout: Option<Duration>,
        run: &mut StepRun<'_>,
        is_stopping: Flag<'_>,
    ) -> Result<()> {
        if is_stopping() {
            return Err(Error::Stopped);
        }
        run.stop = Stop::default();
        let (stop, permit, started) = (run.stop.clone(), run.lease.permit(), Instant::now());
        let timed_out = || {
            let timeout = timeout.filter(|timeout| started.elapsed() >= *timeout)?;
            Some(Error::Failed(format!(
                "it took longer than its timeout of {timeout:?}"
            )))
        };
        let (result, reason) = thread::scope(|scope| {
            // The reason is kept, since the lease may be valid again by the time the step has ended.
            let watcher = scope.spawn(|| {
                let mut reason = None;
                while stop.sleep(Duration::from_millis(20)) {
                    let stopped = is_stopping().then_some(Error::Stopped);
                    reason = timed_out().or(stopped).or(permit.require().err());
                    if reason.is_some() {
                        stop.request();
                    }
                }
                reason
            });
            let result = catch_unwind(AssertUnwindSafe(|| step.run(run)));
            stop.request();
            (result, watcher.join().expect("the watcher only sleeps"))
        });
        match result.unwrap_or_else(|_| Err(Error::Failed("it panicked".to_owned()))) {
            Err(Error::Stopped) => Err(reason.unwrap_or(Error::Stopped)),
            result => result.map_err(|error| timed_out().unwrap_or(error)),
        }
    }

    fn build(&self, settings: &StepSettings) -> Result<Arc<dyn Step + '_>> {
        let own = self
            .resources
            .flow_code
            .get(&self.flow.name)
            .and_then(|code| code.steps.get(&settings.name));
        Ok(match (own, &settings.http, &settings.job) {
            (Some(own), ..) => own.clone(),
            (_, Some(call), _) => {
                Arc::new(HttpStep::new(call, settings.timeout, &self.flow.location))
            }
            (.., Some(job)) => Arc::new(SubJob {
                resources: self.resources,
                job: job.clone(),
            }),
            _ if settings.sql.is_empty() => Arc::new(CommandStep {
                arguments: settings.command.clone(),
                folder: self.flow.folder.clone(),
            }),
            _ => {
                let url = settings
                    .url
                    .as_ref()
                    .unwrap_or(&self.resources.config.repository.url)
                    .clone();
                Arc::new(SqlStep {
                    url,
                    statements: settings.sql.clone(),
                })
            }
        })
    }
}
