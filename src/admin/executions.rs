//! Executions as an operator should see them.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::Admin;
use crate::error::{Error, Result};
use crate::repository::{
    BatchStatus, CRASHED, ExecutionFilter, Interrupted, JobExecution, overview,
};

/// Returns the executions that match `filter`, the newest first. One that has crashed is shown as
/// failed, which is what the job's next run will store.
pub(crate) fn list(admin: &Admin, filter: &ExecutionFilter) -> Result<Vec<JobExecution>> {
    let repository = admin.repository()?;
    let mut executions = repository.executions(filter)?;
    if filter.status == Some(BatchStatus::Failed) {
        // An execution that has crashed is still stored as started.
        let started = ExecutionFilter {
            status: Some(BatchStatus::Started),
            ..filter.clone()
        };
        executions.extend(repository.executions(&started)?);
        executions.sort_by_key(|execution| Reverse(execution.id));
    }

    let running = executions
        .iter()
        .filter(|execution| execution.run.status.is_running());
    let running_jobs: BTreeSet<_> = running.map(|execution| &execution.job).collect();
    let mut interrupted = Vec::new();
    for job in running_jobs {
        interrupted.extend(overview::interrupted(&repository, job)?);
    }
    for execution in &mut executions {
        if interrupted.contains(&Interrupted::Crashed(execution.id)) {
            show_as_failed(execution);
        }
    }

    if let Some(status) = filter.status {
        executions.retain(|execution| execution.run.status == status);
    }
    if let Some(limit) = filter.limit {
        executions.truncate(limit);
    }
    Ok(executions)
}

pub(crate) fn by_id(admin: &Admin, id: i64) -> Result<JobExecution> {
    let filter = ExecutionFilter {
        id: Some(id),
        ..ExecutionFilter::default()
    };
    match list(admin, &filter)?.pop() {
        Some(execution) => Ok(execution),
        None => Err(Error::Usage(format!(
            "there is no execution {id}. `pitcher executions` lists them"
        ))),
    }
}

fn show_as_failed(execution: &mut JobExecution) {
    let of_steps = execution.steps.iter_mut().map(|step| &mut step.run);
    for run in of_steps.chain([&mut execution.run]) {
        if run.status.is_running() {
            run.status = BatchStatus::Failed;
            run.exit_message = CRASHED.to_owned();
        }
    }
}
