//! Spring Batch's rules for whether an instance may run.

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
    /// A new cycle. Its number is its instance's id, so no other can have it.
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

    /// The instance that `parameters` name, new or not.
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

    /// Another execution of `instance`, with the parameters of its last.
    pub fn restart(repository: &Repository, instance: Instance) -> Result<Self> {
        let filter = ExecutionFilter {
            instance_id: Some(instance.id),
            ..ExecutionFilter::default()
        };
        let history = repository.executions(&filter)?;
        // A finished execution outranks a running one, which may be a crash not yet found.
        let mut refusals: Vec<Error> = history.iter().filter_map(refusal).collect();
        refusals.sort_by_key(|refusal| !matches!(refusal, Error::AlreadyComplete(_)));
        match refusals.into_iter().next() {
            Some(refusal) => Err(refusal),
            None => {
                let parameters = history
                    .first()
                    .map(|last| last.parameters.clone())
                    .unwrap_or_default();
                Ok(Self {
                    instance,
                    parameters,
                    history,
                    fire: None,
                })
            }
        }
    }
}

/// Answers without waiting for the job's lease.
pub(crate) fn refuse_if_complete(
    repository: &Repository,
    job: &str,
    parameters: &Parameters,
) -> Result<()> {
    match instance::find(repository, job, parameters)?
        .map(|instance| Launch::restart(repository, instance))
    {
        Some(Err(complete @ Error::AlreadyComplete(_))) => Err(complete),
        _ => Ok(()),
    }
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
