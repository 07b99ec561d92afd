//! Executions as an operator should see them.

use std::collections::BTreeSet;

use super::Admin;
use crate::error::{Error, Result};
use crate::repository::{
    BatchStatus, CRASHED, ExecutionFilter, Interrupted, JobExecution, overview,
};

impl Admin {
    /// One that has crashed is shown as failed, which is what the job's next run will store.
    pub fn executions(&self, filter: &ExecutionFilter) -> Result<Vec<JobExecution>> {
        let repository = self.repository()?;
        let mut executions = repository.executions(filter)?;
        if filter.status == Some(BatchStatus::Failed) {
            executions.extend(repository.executions(&ExecutionFilter {
                status: Some(BatchStatus::Started),
                ..filter.clone()
            })?);
            executions.sort_by_key(|execution| std::cmp::Reverse(execution.id));
        }
        let running = executions
            .iter()
            .filter(|execution| execution.run.status.is_running());
        let mut interrupted = Vec::new();
        for job in BTreeSet::from_iter(running.map(|execution| &execution.job)) {
            interrupted.extend(overview::interrupted(&repository, job)?);
        }
        for execution in executions
            .iter_mut()
            .filter(|execution| interrupted.contains(&Interrupted::Crashed(execution.id)))
        {
            let runs = execution
                .steps
                .iter_mut()
                .map(|step| &mut step.run)
                .chain([&mut execution.run]);
            for run in runs.filter(|run| run.status.is_running()) {
                (run.status, run.exit_message) = (BatchStatus::Failed, CRASHED.to_owned());
            }
        }
        executions.retain(|execution| {
            filter
                .status
                .is_none_or(|status| status == execution.run.status)
        });
        executions.truncate(filter.limit.unwrap_or(usize::MAX));
        Ok(executions)
    }

    pub fn execution(&self, id: i64) -> Result<JobExecution> {
        let missing = || {
            Error::Usage(format!(
                "there is no execution {id}. `pitcher executions` lists them"
            ))
        };
        self.executions(&ExecutionFilter {
            id: Some(id),
            ..ExecutionFilter::default()
        })?
        .pop()
        .ok_or_else(missing)
    }
}
