//! Whether the order of the key, in which rows are sent, can be the order in which they were written.

use super::children::TABLE_COLUMN;
use super::domain::Domain;
use super::schema::{Column, TableSchema};
use crate::config::{JobSettings, Ordered, words};
use crate::error::Result;

/// Fails for an `ordered` job whose `created_at` says that time matters, and whose key may be random.
pub(super) fn require_key_that_follows_time(job: &JobSettings, shape: &TableSchema) -> Result<()> {
    let created_at = job
        .source
        .as_ref()
        .and_then(|source| source.created_at.as_deref());
    let (Some(ordered), Some(created_at)) = (&job.ordered, created_at) else {
        return Ok(());
    };
    // Rows are ordered only among those with the same value in the `ordered` column.
    let decides = |column: &&Column| match ordered {
        Ordered::Column(field) if field.name() == column.name => false,
        _ => column.name != TABLE_COLUMN,
    };
    let deciding: Vec<&Column> = shape.key_columns().filter(decides).collect();
    let named = shape
        .find(created_at)
        .into_iter()
        .chain(words(created_at).filter_map(|word| shape.find(word)));
    let times: Vec<&str> = named.map(|column| column.name.as_str()).collect();
    let counts_up = |column: &&Column| {
        matches!(
            column.domain,
            Domain::Integer(_) | Domain::Number { .. } | Domain::Time
        )
    };
    if deciding.iter().all(counts_up) || times.contains(&deciding[0].name.as_str()) {
        return Ok(());
    }
    let time = times.first().copied().unwrap_or("COLUMN");
    let key: Vec<&str> = shape
        .key_columns()
        .map(|column| column.name.as_str())
        .collect();
    let others: Vec<&str> = key.iter().copied().filter(|name| *name != time).collect();
    Err(job.location.child("ordered").error(format!(
        "rows go out in the order of the key ({}), which need not be the order of `created_at`. \
         Set the source's key = [\"{time}\", \"{}\"] while no message is queued, and index those columns",
        key.join(", "),
        others.join("\", \"")
    )))
}
