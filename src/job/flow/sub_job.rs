//! The `job` step. Its instance is named after the parent's, so a restart finds it again.

use std::time::Duration;

use crate::app::Pitcher;
use crate::error::{Error, Result};
use crate::repository::{
    BatchStatus, ExecutionFilter, JobExecution, Parameter, Parameters, instance,
};
use crate::step::{Step, StepRun};

const LOOK: Duration = Duration::from_millis(200);
/// In the context: the parent's execution, and the sub-job's last execution before this try.
const TRY: &str = "try";

pub(super) struct SubJob<'a> {
    pub pitcher: &'a Pitcher,
    pub job: String,
}

impl Step for SubJob<'_> {
    fn run(&self, run: &mut StepRun<'_>) -> Result<()> {
        let parent = format!("{}/{}/{}", run.lease.job(), run.instance_id, run.step.name);
        // These only pass values down, so a change of day between two tries makes no second instance.
        let inherited = run
            .parameters
            .as_slice()
            .iter()
            .filter(|parameter| parameter.name != "parent");
        let inherited = inherited.map(|parameter| Parameter {
            identifying: false,
            ..parameter.clone()
        });
        let parameters =
            Parameters::new(inherited.chain([Parameter::new("parent", &parent, "string")?]))?;
        let result = self
            .follow(run, &parameters)
            .and_then(|()| self.launch(run, &parameters));
        if matches!(result, Err(Error::Failed(_))) {
            run.context().remove(TRY);
        }
        result
    }
}

impl SubJob<'_> {
    /// A sub-job on the workers outlives whoever waited for it. Taking that wait over must not restart it.
    fn follow(&self, run: &mut StepRun<'_>, parameters: &Parameters) -> Result<()> {
        let config = &self.pitcher.config;
        if !self.pitcher.has_broker() || !config.flows.contains_key(&self.job) {
            return Ok(());
        }
        let (repository, execution_id) = (run.lease.repository(), run.execution_id);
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
            None => last()?.map_or(0, |last| last.id - i64::from(last.run.status.is_running())),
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
                Some(last) if last.status.is_running() && run.stop.sleep(LOOK) => {}
                _ => return run.check(),
            }
        }
    }

    fn launch(&self, run: &mut StepRun<'_>, parameters: &Parameters) -> Result<()> {
        let (pitcher, mut backlog) = (self.pitcher.until(run.stop.clone()), None);
        loop {
            let summary = match pitcher.run_job_to_its_end(&self.job, parameters) {
                Err(Error::AlreadyComplete(_)) => return Ok(()),
                Err(Error::RunningElsewhere(_))
                    if pitcher.has_relayed(&self.job, &mut backlog)? =>
                {
                    return Ok(());
                }
                Err(Error::RunningElsewhere(_)) if run.stop.sleep(LOOK) => {
                    self.follow(run, parameters)?;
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
