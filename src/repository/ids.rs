//! Ids, drawn from Spring Batch's counters so that the two programs can share tables.

use super::schema::{EXECUTION_COUNTER, STEP_COUNTER};
use super::{Repository, preflight};
use crate::error::Result;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Counter {
    Instance,
    Execution,
    Step,
}

/// Returns an id from each of `counters`. Ids are drawn before their rows are written, so that
/// repeating a write is harmless.
pub(crate) fn next(repository: &Repository, counters: &[Counter]) -> Result<Vec<i64>> {
    // Every execution starts here, so none starts while a grant that was taken away is missing.
    preflight::check_writable(repository)?;
    let schema = &repository.schema;
    let name = |counter: &Counter| match counter {
        Counter::Instance => schema.spring.instance_counter(),
        Counter::Execution => EXECUTION_COUNTER,
        Counter::Step => STEP_COUNTER,
    };
    let names: Vec<&str> = counters.iter().map(name).collect();
    let dialect = repository.dialect();
    repository.db.run(|connection| {
        dialect.next_ids(connection, &names, schema.has_sequences, repository.lease)
    })
}
