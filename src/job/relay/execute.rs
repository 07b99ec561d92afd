//! Runs the steps of one cycle, and records them in Spring Batch's tables.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::error::{Error, Result};
use crate::job::execution;
use crate::job::launch::Launch;
use crate::relay::{Cycle, CycleCounts, LockedRows};
use crate::repository::{Counter, JobExecution, Retry, ids, record, schedule};
use crate::step::{
    CancelStep, CompleteStep, CycleStep, DeleteStep, DispatchStep, ReadStep, RemoteDispatchStep,
};

/// What a cycle does with its messages.
pub(super) enum Purpose {
    Send,
    Cancel(CancelStep),
}

pub(super) struct CycleReport {
    pub instance_id: i64,
    pub counts: CycleCounts,
    pub locked_rows: LockedRows,
    /// An error here means that the execution could not be recorded. The next master then finds it
    /// as a crash.
    pub executed: Result<Executed>,
}

pub(super) struct Executed {
    pub execution: JobExecution,
    /// Why the execution did not complete.
    pub error: Option<Error>,
}

pub(super) fn run_cycle(mut cycle: Cycle<'_>, launch: &Launch, purpose: &Purpose) -> CycleReport {
    let remote = cycle.context.broker.as_deref().map(RemoteDispatchStep);
    let second: &dyn CycleStep = match (purpose, &remote) {
        (Purpose::Cancel(cancel), _) => cancel,
        (Purpose::Send, Some(remote)) => remote,
        (Purpose::Send, None) => &DispatchStep,
    };
    let mut steps: Vec<&dyn CycleStep> = vec![&ReadStep, second, &DeleteStep, &CompleteStep];
    if cycle.is_restart && matches!(purpose, Purpose::Cancel(_)) {
        // An instance that is being cancelled must not queue the rows that it has yet to read.
        steps.remove(0);
    }
    steps.retain(|step| {
        step.always_runs() || !execution::has_finished(&launch.history, step.name())
    });
    let executed = catch_unwind(AssertUnwindSafe(|| run_steps(&mut cycle, launch, &steps)))
        .unwrap_or_else(|_| Err(Error::Failed("a step panicked".to_owned())));
    CycleReport {
        instance_id: cycle.instance_id,
        counts: cycle.counts,
        locked_rows: cycle.locked_rows,
        executed,
    }
}

fn run_steps(cycle: &mut Cycle<'_>, launch: &Launch, steps: &[&dyn CycleStep]) -> Result<Executed> {
    let lease = cycle.context.lease;
    let instance = &launch.instance;
    let mut counters = vec![Counter::Execution];
    counters.extend(steps.iter().map(|_| Counter::Step));
    let ids = ids::next(lease.repository(), &counters)?;
    let mut execution = execution::new_execution(lease, launch, ids[0]);
    let mut error: Option<Error> = None;
    let mut uncommitted = None;
    for (step, &id) in steps.iter().zip(&ids[1..]) {
        if error.is_some() && !step.always_runs() {
            continue;
        }
        let mut current = execution::new_step(&launch.history, step.name(), id);
        if uncommitted.is_none()
            && let Some(writes) = step.run_in_memory(cycle, &mut current)
        {
            execution::end(&mut current.run, None);
            execution.steps.push(current);
            uncommitted = Some(writes);
            continue;
        }
        execution.steps.push(current);
        // One transaction ends the last step and starts this one.
        let writes = uncommitted.take().unwrap_or_default();
        record::execution(lease, instance, &mut execution, Retry::default(), writes)?;
        let current = execution.steps.last_mut().expect("it was just pushed");
        let failure = step.run(cycle, current).err();
        execution::end(&mut current.run, failure.as_ref());
        // The first failure is the execution's, and any failure outranks a stop.
        if let Some(failure) = failure
            && error
                .as_ref()
                .is_none_or(|earlier| earlier.is_stop() && !failure.is_stop())
        {
            error = Some(failure.about(step.name()));
        }
    }
    execution::end(&mut execution.run, error.as_ref());
    let retry = execution::retry(instance.failures, error.as_ref());
    let writes = uncommitted.unwrap_or_default();
    record::execution(lease, instance, &mut execution, retry, writes)?;
    if let Some(fire) = launch.fire {
        schedule::set_served(lease, fire)?;
    }
    Ok(Executed { execution, error })
}
