//! Running one step: its kind, its time limit and its retries.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::FlowRun;
use crate::backoff::Backoff;
use crate::config::StepSettings;
use crate::error::{Error, Result};
use crate::job::{Pitcher, engine};
use crate::repository::{BatchStatus, JobExecution, Lease, Parameter, Parameters, Run};
use crate::step::task::{Command, Http, Statements, Step, StepRun};
use crate::stop::Stop;

const RETRY: Backoff = Backoff { first: Duration::from_millis(500), most: Duration::from_secs(30) };

impl FlowRun<'_> {
    /// An error means that the step's end could not be recorded.
    pub(super) fn run_step(
        &self,
        lease: &Lease,
        execution: &JobExecution,
        step_id: i64,
        waits: &dyn Fn(),
    ) -> Result<()> {
        let Some(mut step) = execution.steps.iter().find(|step| step.id == step_id).cloned() else {
            return Ok(());
        };
        match step.run.status {
            BatchStatus::Starting => {}
            BatchStatus::Started => {
                step.run.end(BatchStatus::Stopped, "its worker died or lost its lease");
                return lease.record_step(execution.id, &mut step);
            }
            _ => return Ok(()),
        }
        let settings = self.flow.steps.iter().find(|settings| settings.name == step.name);
        settings.and_then(|settings| settings.job.as_ref()).inspect(|_| waits());
        (step.run.status, step.run.start_time) =
            (BatchStatus::Started, Run::start(Default::default()).start_time);
        lease.record_step(execution.id, &mut step)?;
        let (execution_id, instance_id, parameters) =
            (execution.id, execution.instance_id, &execution.parameters);
        let mut run =
            StepRun { lease, execution_id, instance_id, parameters, step: &mut step, stop: Stop::default() };
        let unknown = || Error::Failed("this process's config has no such step".to_owned());
        let result = settings.ok_or_else(unknown).and_then(|settings| self.with_retries(settings, &mut run));
        // A step that was ended for want of a lease is stopped, and not at fault.
        let error = result
            .err()
            .map(|error| if matches!(error, Error::LeaseLapsed) { Error::Stopped } else { error });
        engine::end(&mut step.run, error.as_ref());
        lease.record_step(execution.id, &mut step)?;
        settings.inspect(|settings| self.step_ended(settings, execution, &step));
        Ok(())
    }

    fn with_retries(&self, settings: &StepSettings, run: &mut StepRun<'_>) -> Result<()> {
        let (step, stop) = (self.build(settings)?, &self.pitcher.stop);
        let mut failures = 0;
        loop {
            match self.within_limits(&*step, settings.timeout, run) {
                Err(error)
                    if failures < settings.retries
                        && !error.is_stop()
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
                    if !stop.sleep(RETRY.after(failures)) {
                        return Err(Error::Stopped);
                    }
                }
                result => return result,
            }
        }
    }

    /// Asks the step to end at its time-out, at a stop, and when the lease lapses.
    fn within_limits(&self, step: &dyn Step, timeout: Option<Duration>, run: &mut StepRun<'_>) -> Result<()> {
        if self.pitcher.stop.is_requested() {
            return Err(Error::Stopped);
        }
        run.stop = Stop::default();
        let (stop, permit, started) = (run.stop.clone(), run.lease.permit(), Instant::now());
        let timed_out = || timeout.filter(|timeout| started.elapsed() >= *timeout);
        let result = thread::scope(|scope| {
            scope.spawn(|| {
                while stop.sleep(Duration::from_millis(20)) {
                    if timed_out().is_some() || self.pitcher.stop.is_requested() || permit.require().is_err()
                    {
                        stop.request();
                    }
                }
            });
            let _done = stop.on_drop();
            catch_unwind(AssertUnwindSafe(|| step.run(run)))
                .unwrap_or_else(|_| Err(Error::Failed("it panicked".to_owned())))
        });
        result.map_err(|error| {
            timed_out().map_or(error, |timeout| {
                Error::Failed(format!("it took longer than its timeout of {timeout:?}"))
            })
        })
    }

    fn build(&self, settings: &StepSettings) -> Result<Arc<dyn Step + '_>> {
        let own = self.pitcher.code.get(&self.flow.name).and_then(|code| code.steps.get(&settings.name));
        Ok(match (own, &settings.http, &settings.job) {
            (Some(own), ..) => own.clone(),
            (_, Some(call), _) => Arc::new(Http::new(call, settings.timeout, &self.flow.place)),
            (.., Some(job)) => Arc::new(SubJob { pitcher: self.pitcher, job: job.clone() }),
            _ if settings.sql.is_empty() => {
                Arc::new(Command { arguments: settings.command.clone(), folder: self.flow.folder.clone() })
            }
            _ => {
                let url = settings.url.as_ref().unwrap_or(&self.pitcher.config.repository.url).clone();
                Arc::new(Statements { url, statements: settings.sql.clone() })
            }
        })
    }
}

/// The `job` step. Its instance is named after the parent's, so a restart finds it again.
struct SubJob<'a> {
    pitcher: &'a Pitcher,
    job: String,
}

impl Step for SubJob<'_> {
    fn run(&self, run: &mut StepRun<'_>) -> Result<()> {
        let pitcher = self.pitcher.until(run.stop.clone());
        let parent = Parameter::new(
            "parent",
            &format!("{}/{}/{}", run.lease.job(), run.instance_id, run.step.name),
            "string",
        )?;
        // These only pass values down, so a change of day between two tries makes no second instance.
        let inherited = run.parameters.as_slice().iter().filter(|parameter| parameter.name != "parent");
        let inherited = inherited.map(|parameter| Parameter { identifying: false, ..parameter.clone() });
        let parameters = Parameters::new(inherited.chain([parent]))?;
        let mut backlog = None;
        loop {
            let summary = match pitcher.run_job_to_its_end(&self.job, &parameters) {
                Err(Error::AlreadyComplete(_)) => return Ok(()),
                Err(Error::RunningElsewhere(_)) if pitcher.has_relayed(&self.job, &mut backlog)? => {
                    return Ok(());
                }
                Err(Error::RunningElsewhere(_)) if run.stop.sleep(Duration::from_millis(200)) => continue,
                Err(Error::RunningElsewhere(_)) => return Err(Error::Stopped),
                summary => summary?,
            };
            run.context().insert("summary".to_owned(), summary.to_string().into());
            return match summary.error {
                Some(error) => Err(Error::Failed(format!("job {}: {error}", self.job))),
                None if summary.cycles.contains_key(&BatchStatus::Completed) => Ok(()),
                None if run.stop.is_requested() => Err(Error::Stopped),
                None => Err(Error::Failed(format!("job {} stopped before its end", self.job))),
            };
        }
    }
}
