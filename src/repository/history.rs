//! Reads one execution back.

use super::Repository;
use super::execution::JobExecution;
use super::listing::ExecutionFilter;
use crate::error::Result;

/// Returns the execution `id` with its steps and parameters.
pub(crate) fn execution(repository: &Repository, id: i64) -> Result<Option<JobExecution>> {
    let filter = ExecutionFilter {
        id: Some(id),
        ..ExecutionFilter::default()
    };
    Ok(repository.executions(&filter)?.pop())
}
