//! Runs the steps of one execution and records them. It knows nothing of messages.

use std::time::Duration;

use super::launch::Launch;
use crate::backoff::Backoff;
use crate::error::{Error, Result};
use crate::repository::{
    BatchStatus, Counter, Counters, JobExecution, Lease, Retry, Run, StepExecution, ids, record,
};
use crate::step::CycleStep;

/// The first failures are restarted at the next chance, and later ones after this.
const RESTART: Backoff = Backoff {
    first: Duration::from_secs(5),
    most: Duration::from_secs(150),
};
const PROMPT_RESTARTS: u32 = 3;

pub(crate) struct Executed {
    pub execution: JobExecution,
    /// Why it did not complete.
    pub error: Option<Error>,
}

/// An error means that the execution could not be recorded, and is left for the next master.
pub(crate) fn execute<C>(
    lease: &Lease,
    launch: &Launch,
    steps: &[&dyn CycleStep<C>],
    shared: &mut C,
) -> Result<Executed> {
    let instance = &launch.instance;
    let due: Vec<_> = steps
        .iter()
        .filter(|step| step.always() || !has_finished(&launch.history, step.name()))
        .collect();
    let counters: Vec<_> = [Counter::Execution]
        .into_iter()
        .chain(due.iter().map(|_| Counter::Step))
        .collect();
    let ids = ids::next(lease.repository(), &counters)?;
    let mut execution = new_execution(lease, launch, ids[0]);
    let (mut error, mut writes) = (None::<Error>, None);
    for (step, &id) in due.into_iter().zip(&ids[1..]) {
        if error.is_some() && !step.always() {
            continue;
        }
        let mut current = new_step(&launch.history, step.name(), id);
        if let Some(work) = writes
            .is_none()
            .then(|| step.run_in_memory(shared, &mut current))
            .flatten()
        {
            end(&mut current.run, None);
            execution.steps.push(current);
            writes = Some(work);
            continue;
        }
        execution.steps.push(current);
        // One transaction ends the last step and starts this one.
        record::execution(
            lease,
            instance,
            &mut execution,
            Retry::default(),
            writes.take().unwrap_or_default(),
        )?;
        let current = execution.steps.last_mut().expect("just pushed");
        let failure = step.run(shared, current).err();
        end(&mut current.run, failure.as_ref());
        if failure.is_some() && error.as_ref().is_none_or(Error::is_stop) {
            error = failure.map(|failure| failure.about(step.name()));
        }
    }
    end(&mut execution.run, error.as_ref());
    record::execution(
        lease,
        instance,
        &mut execution,
        retry(instance.failures, error.as_ref()),
        writes.unwrap_or_default(),
    )?;
    Ok(Executed { execution, error })
}

pub(crate) fn new_execution(lease: &Lease, launch: &Launch, id: i64) -> JobExecution {
    let mut run = Run::start(launch.history.first().map(|last| &last.run));
    run.context
        .insert("node".to_owned(), lease.node().label().into());
    let (job, parameters) = (lease.job().to_owned(), launch.parameters.clone());
    JobExecution {
        id,
        instance_id: launch.instance.id,
        job,
        parameters,
        run,
        steps: Vec::new(),
    }
}

/// The tries at the step `name` in `executions`, which like them come newest first.
pub(crate) fn tries<'a>(
    executions: &'a [JobExecution],
    name: &'a str,
) -> impl Iterator<Item = &'a Run> {
    let steps = executions
        .iter()
        .flat_map(|execution| execution.steps.iter().rev());
    steps
        .filter(move |step| step.name == name)
        .map(|step| &step.run)
}

pub(crate) fn has_finished(executions: &[JobExecution], name: &str) -> bool {
    tries(executions, name)
        .next()
        .is_some_and(|run| matches!(run.status, BatchStatus::Completed | BatchStatus::Abandoned))
}

/// It goes on with the context of its last try, unless that finished.
pub(crate) fn new_step(executions: &[JobExecution], name: &str, id: i64) -> StepExecution {
    let earlier = tries(executions, name)
        .next()
        .filter(|_| !has_finished(executions, name));
    StepExecution {
        id,
        name: name.to_owned(),
        run: Run::start(earlier),
        counters: Counters::default(),
    }
}

pub(crate) fn end(run: &mut Run, error: Option<&Error>) {
    match error {
        None => run.end(BatchStatus::Completed, ""),
        Some(stop) if stop.is_stop() => run.end(BatchStatus::Stopped, &stop.to_string()),
        Some(error) => run.end(BatchStatus::Failed, &error.to_string()),
    }
}

/// An outage is not the instance's fault, and must not delay it once the outage is over.
pub(crate) fn retry(earlier_failures: u32, error: Option<&Error>) -> Retry {
    let own_fault = matches!(
        error,
        Some(Error::Failed(_) | Error::Duplicate(_) | Error::Usage(_))
    );
    let failures = earlier_failures + u32::from(own_fault);
    let after = match (error, failures.checked_sub(PROMPT_RESTARTS)) {
        (Some(Error::OutsideWindow(closed_for)), _) => *closed_for,
        (_, Some(late @ 1..)) if own_fault => RESTART.after(late),
        _ => Duration::ZERO,
    };
    Retry { failures, after }
}
