//! Runs the steps of one execution and records them. It knows nothing of messages.

use std::time::Duration;

use super::launch::Launch;
use crate::backoff::Backoff;
use crate::error::{Error, Result};
use crate::repository::{
    BatchStatus, Counter, Counters, Instance, JobExecution, Lease, Retry, Run, StepExecution,
};
use crate::step::Step;

/// The first failures are restarted at the next chance, and later ones after this.
const RESTART: Backoff = Backoff { first: Duration::from_secs(5), most: Duration::from_secs(150) };
const PROMPT_RESTARTS: u32 = 3;

pub(super) struct Ended {
    pub execution: JobExecution,
    /// Why it did not complete.
    pub error: Option<Error>,
}

/// An error means that the execution could not be recorded, and is left for the next master.
pub(super) fn execute<C>(
    lease: &Lease,
    launch: &Launch,
    steps: &[&dyn Step<C>],
    shared: &mut C,
) -> Result<Ended> {
    let Launch { instance, parameters, history, .. } = launch;
    let mut context = history.first().map(|last| last.run.context.clone()).unwrap_or_default();
    context.insert("node".to_owned(), format!("{} (pid {})", lease.node().host, lease.node().pid).into());
    let earlier = |step: &dyn Step<C>| {
        let mut earlier = history.iter().flat_map(|execution| &execution.steps);
        earlier.find(|earlier| earlier.name == step.name()).map(|earlier| &earlier.run)
    };
    let is_finished = |run: &Run| matches!(run.status, BatchStatus::Completed | BatchStatus::Abandoned);
    let due: Vec<_> =
        steps.iter().filter(|step| step.always() || !earlier(**step).is_some_and(is_finished)).collect();
    let counters: Vec<_> =
        [Counter::Execution].into_iter().chain(due.iter().map(|_| Counter::Step)).collect();
    let ids = lease.repository().next_ids(&counters)?;
    let mut execution = JobExecution {
        id: ids[0],
        instance_id: instance.id,
        job: lease.job().to_owned(),
        parameters: parameters.clone(),
        run: Run::start(context),
        steps: Vec::new(),
    };
    let (mut error, mut writes) = (None::<Error>, None);
    for (step, &id) in due.into_iter().zip(&ids[1..]) {
        if error.is_some() && !step.always() {
            continue;
        }
        let context = earlier(*step).filter(|run| !is_finished(run)).map(|run| run.context.clone());
        let run = Run::start(context.unwrap_or_default());
        let mut current =
            StepExecution { id, name: step.name().to_owned(), run, counters: Counters::default() };
        if let Some(work) = writes.is_none().then(|| step.run_in_memory(shared, &mut current)).flatten() {
            end(&mut current.run, None);
            execution.steps.push(current);
            writes = Some(work);
            continue;
        }
        execution.steps.push(current);
        // One transaction ends the last step and starts this one.
        lease.record(instance, &mut execution, Retry::default(), writes.take().unwrap_or_default())?;
        let current = execution.steps.last_mut().expect("just pushed");
        let failure = step.run(shared, current).err();
        end(&mut current.run, failure.as_ref());
        if failure.is_some() && error.as_ref().is_none_or(Error::is_stop) {
            error = failure.map(|failure| failure.about(step.name()));
        }
    }
    end(&mut execution.run, error.as_ref());
    lease.record(instance, &mut execution, retry(instance, error.as_ref()), writes.unwrap_or_default())?;
    Ok(Ended { execution, error })
}

fn end(run: &mut Run, error: Option<&Error>) {
    match error {
        None => run.end(BatchStatus::Completed, ""),
        Some(stop) if stop.is_stop() => run.end(BatchStatus::Stopped, &stop.to_string()),
        Some(error) => run.end(BatchStatus::Failed, &error.to_string()),
    }
}

/// An outage is not the instance's fault, and must not delay it once the outage is over.
fn retry(instance: &Instance, error: Option<&Error>) -> Retry {
    let own_fault = matches!(error, Some(Error::Failed(_) | Error::Duplicate(_) | Error::Usage(_)));
    let failures = instance.failures + u32::from(own_fault);
    let after = match (error, failures.checked_sub(PROMPT_RESTARTS)) {
        (Some(Error::OutsideWindow(closed_for)), _) => *closed_for,
        (_, Some(late @ 1..)) if own_fault => RESTART.after(late),
        _ => Duration::ZERO,
    };
    Retry { failures, after }
}
