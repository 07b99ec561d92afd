//! The `job` step. Its instance is named after the parent's, so a restart finds it again.

use std::time::Duration;

use super::names;
use crate::error::{Error, Result};
use crate::job::Resources;
use crate::message::Key;
use crate::relay::Relay;
use crate::repository::{
    BatchStatus, ExecutionFilter, JobExecution, Parameter, Parameters, instance,
};
use crate::source::Scan;
use crate::step::{Step, StepRun};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// This key of the step's context stores two ids: that of the parent's execution, and that of the
/// sub-job's last execution before the current try.
const TRY: &str = "try";

pub(super) struct SubJob<'a> {
    pub resources: &'a Resources,
    pub job: String,
}

impl Step for SubJob<'_> {
    fn run(&self, run: &mut StepRun<'_>) -> Result<()> {
        let parent = format!("{}/{}/{}", run.lease.job(), run.instance_id, run.step.name);
        // The inherited parameters do not identify the instance, so that a change of day between
        // two tries does not make a second one.
        let mut all = Vec::new();
        for parameter in run.parameters.as_slice() {
            if parameter.name != names::PARENT {
                all.push(Parameter {
                    identifying: false,
                    ..parameter.clone()
                });
            }
        }
        all.push(Parameter::new(names::PARENT, &parent, "string")?);
        let parameters = Parameters::new(all)?;
        let result = self
            .await_workers(run, &parameters)
            .and_then(|()| self.launch(run, &parameters));
        if matches!(result, Err(Error::Failed(_))) {
            run.context().remove(TRY);
        }
        result
    }
}

impl SubJob<'_> {
    /// Waits for an execution of the sub-job that the workers run. Such an execution outlives the
    /// process that waited for it, and the process that takes this step over must not restart it.
    fn await_workers(&self, run: &mut StepRun<'_>, parameters: &Parameters) -> Result<()> {
        let config = &self.resources.config;
        if !self.resources.has_broker() || !config.flows.contains_key(&self.job) {
            return Ok(());
        }
        let repository = run.lease.repository();
        let execution_id = run.execution_id;
        let last = || -> Result<Option<JobExecution>> {
            let Some(instance) = instance::find(repository, &self.job, parameters)? else {
                return Ok(None);
            };
            let filter = ExecutionFilter {
                instance_id: Some(instance.id),
                limit: Some(1),
                ..ExecutionFilter::default()
            };
            Ok(repository.executions(&filter)?.pop())
        };
        let known = run
            .context()
            .get(TRY)
            .filter(|known| known[0] == execution_id)
            .and_then(|known| known[1].as_i64());
        let before = match known {
            Some(before) => before,
            None => match last()? {
                // An execution that still runs counts as a part of this try.
                Some(last) if last.run.status.is_running() => last.id - 1,
                Some(last) => last.id,
                None => 0,
            },
        };
        run.context()
            .insert(TRY.to_owned(), [execution_id, before].into());
        run.checkpoint()?;
        loop {
            match last()?.filter(|last| last.id > before).map(|last| last.run) {
                Some(last) if last.status == BatchStatus::Failed => {
                    return Err(Error::Failed(format!(
                        "job {}: {}",
                        self.job, last.exit_message
                    )));
                }
                Some(last) if last.status.is_running() && run.stop.sleep(POLL_INTERVAL) => {}
                _ => return run.check(),
            }
        }
    }

    fn launch(&self, run: &mut StepRun<'_>, parameters: &Parameters) -> Result<()> {
        let resources = self.resources.for_sub_job(run.stop.clone());
        let mut backlog = None;
        loop {
            let summary = match (resources.run_sub_job)(&resources, &self.job, parameters) {
                Err(Error::AlreadyComplete(_)) => return Ok(()),
                Err(Error::RunningElsewhere(_))
                    if has_relayed(&resources, &self.job, &mut backlog)? =>
                {
                    return Ok(());
                }
                Err(Error::RunningElsewhere(_)) if run.stop.sleep(POLL_INTERVAL) => {
                    self.await_workers(run, parameters)?;
                    continue;
                }
                Err(Error::RunningElsewhere(_)) => return Err(Error::Stopped),
                summary => summary?,
            };
            run.context()
                .insert("summary".to_owned(), summary.to_string().into());
            return match summary.error {
                Some(error) => Err(Error::Failed(format!("job {}: {error}", self.job))),
                None if summary.cycles.contains_key(&BatchStatus::Completed) => Ok(()),
                None if run.stop.is_requested() => Err(Error::Stopped),
                None => Err(Error::Failed(format!(
                    "job {} stopped before its end",
                    self.job
                ))),
            };
        }
    }
}

/// The rows that a relay had waiting when a step began to wait for it.
struct RelayBacklog {
    relay: Relay,
    last_key: Option<Key>,
}

/// Returns whether `job` is a relay whose rows, up to the last that the first call saw, are all
/// gone. That is how a step waits for a relay whose master is a daemon.
fn has_relayed(
    resources: &Resources,
    job: &str,
    backlog: &mut Option<RelayBacklog>,
) -> Result<bool> {
    if !resources.config.relays.contains_key(job) {
        return Ok(false);
    }
    let backlog = match backlog {
        Some(known) => known,
        None => {
            let relay = resources.relay(job)?;
            let last_key = relay.source.last_key()?;
            backlog.insert(RelayBacklog { relay, last_key })
        }
    };
    let scan = Scan {
        after: None,
        through: backlog.last_key.as_ref(),
        rows: 1,
        bytes: 1,
        urgent: None,
        outside_window: false,
        from_end: false,
        is_held: &|_| false,
    };
    Ok(backlog.last_key.is_none() || backlog.relay.source.read(&scan)?.rows.is_empty())
}
