//! Decides whether an instance may run, by Spring Batch's rules.

use chrono::{DateTime, Utc};

use crate::error::{Error, Result};
use crate::repository::{
    BatchStatus, Counter, ExecutionFilter, Instance, JobExecution, Lease, Origin, Parameter,
    Parameters, Repository, ids, instance,
};

/// An instance that may run now.
pub(crate) struct Launch {
    pub instance: Instance,
    pub parameters: Parameters,
    /// Its earlier executions, the newest first.
    pub history: Vec<JobExecution>,
    /// The fire of the schedule that it serves.
    pub fire: Option<DateTime<Utc>>,
}

impl Launch {
    /// Returns a new cycle. Its number is the id of its instance, so no other cycle can have it.
    pub fn cycle(lease: &Lease, origin: Origin) -> Result<Self> {
        let instance = new_instance(lease, origin)?;
        let parameters =
            Parameters::new([Parameter::new("cycle", &instance.id.to_string(), "long")?])?;
        Ok(Self {
            instance,
            parameters,
            history: Vec::new(),
            fire: None,
        })
    }

    /// Returns the instance that `parameters` name, and makes it if there is none.
    pub fn named(lease: &Lease, parameters: Parameters, origin: Origin) -> Result<Self> {
        match instance::find(lease.repository(), lease.job(), &parameters)? {
            Some(instance) => Ok(Self {
                parameters,
                ..Self::restart(lease.repository(), instance)?
            }),
            None => Ok(Self {
                instance: new_instance(lease, origin)?,
                parameters,
                history: Vec::new(),
                fire: None,
            }),
        }
    }

    /// Prepares another execution of `instance`, with the parameters of its last one.
    pub fn restart(repository: &Repository, instance: Instance) -> Result<Self> {
        let filter = ExecutionFilter {
            instance_id: Some(instance.id),
            ..ExecutionFilter::default()
        };
        let history = repository.executions(&filter)?;
        // "Complete" is reported before "running", which may be a crash that nobody has found yet.
        let refusals = history.iter().filter_map(refusal);
        if let Some(refusal) =
            refusals.min_by_key(|error| !matches!(error, Error::AlreadyComplete(_)))
        {
            return Err(refusal);
        }
        let parameters = match history.first() {
            Some(last) => last.parameters.clone(),
            None => Parameters::default(),
        };
        Ok(Self {
            instance,
            parameters,
            history,
            fire: None,
        })
    }
}

/// Fails if the instance that `parameters` name is complete. It does not wait for the job's lease.
pub(crate) fn refuse_if_complete(
    repository: &Repository,
    job: &str,
    parameters: &Parameters,
) -> Result<()> {
    if let Some(instance) = instance::find(repository, job, parameters)?
        && let Err(complete @ Error::AlreadyComplete(_)) = Launch::restart(repository, instance)
    {
        return Err(complete);
    }
    Ok(())
}

fn new_instance(lease: &Lease, origin: Origin) -> Result<Instance> {
    Ok(Instance {
        id: ids::next(lease.repository(), &[Counter::Instance])?[0],
        origin,
        is_new: true,
        failures: 0,
        handed_over: false,
    })
}

/// Returns why `execution` keeps its instance from running again, if it does.
fn refusal(execution: &JobExecution) -> Option<Error> {
    let statuses = || {
        execution
            .steps
            .iter()
            .map(|step| step.run.status)
            .chain([execution.run.status])
    };
    let subject = format!(
        "{} {} (execution {})",
        execution.job, execution.parameters, execution.id
    );
    let status = execution.run.status;
    if matches!(status, BatchStatus::Completed | BatchStatus::Abandoned) {
        let fix = "To run the job again, give it other parameters";
        Some(Error::AlreadyComplete(format!(
            "{subject} is already {}. {fix}",
            status.name()
        )))
    } else if statuses().any(BatchStatus::is_running) {
        Some(Error::RunningElsewhere(format!(
            "{subject} is running in another program"
        )))
    } else if statuses().any(|status| status == BatchStatus::Unknown) {
        Some(Error::Failed(format!(
            "{subject} has the status UNKNOWN. Check what it did, then set it to FAILED"
        )))
    } else {
        None
    }
}
