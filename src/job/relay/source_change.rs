//! Refuses a change to the settings that decide what a row reads as, while rows are queued.
//!
//! A queued row is removed only if it still reads the same. Under other settings a row that was
//! sent would look edited, and go out again as a new message.

use serde_json::{Value, json};

use crate::config::JobSettings;
use crate::error::Result;
use crate::repository::{Lease, Repository, chunk, source_settings};

/// Stores the job's settings for its master. Fails if rows are queued that other settings read.
pub(crate) fn adopt(job: &JobSettings, lease: &Lease) -> Result<()> {
    match check(job, lease.repository())? {
        Some(new) => source_settings::store(lease, &new),
        None => Ok(()),
    }
}

/// Returns the job's settings if they differ from the stored ones. Fails if they cannot take their
/// place yet, because rows are queued.
pub(crate) fn check(job: &JobSettings, repository: &Repository) -> Result<Option<Value>> {
    let Some(settings) = reading_settings(job) else {
        return Ok(None);
    };
    let Some(stored) = source_settings::load(repository, &job.name)? else {
        return Ok(Some(settings));
    };
    let mut entries = stored.as_object().into_iter().flatten();
    let Some((key, old)) = entries.find(|(key, old)| settings[key.as_str()] != **old) else {
        return Ok(None);
    };
    let queued: usize = chunk::all_queued(repository, &job.name)?
        .iter()
        .map(|chunk| chunk.unsettled)
        .sum();
    if queued == 0 {
        return Ok(Some(settings));
    }
    let old = if old.is_null() {
        "unset".to_owned()
    } else {
        old.to_string()
    };
    Err(job.location.child("source").child(key).error(format!(
        "{queued} queued row(s) were read while this was {old}, and those that were sent would now be sent again. \
         Set it back, run `pitcher restart-failed {}`, and then change it. If that cannot be done, \
         remove the rows that were sent by hand, and `pitcher abandon` the job's failed executions",
        job.name
    )))
}

/// Returns the settings that decide what a row reads as, or `None` if the job has no table.
fn reading_settings(job: &JobSettings) -> Option<Value> {
    let source = job.source.as_ref()?;
    let unless_empty = |names: &[String]| (!names.is_empty()).then(|| names.to_vec());
    Some(json!({
        "table": source.table,
        "key": unless_empty(&source.key),
        "columns": unless_empty(&source.columns),
        "encoding": source.encoding.map(|encoding| encoding.0.name()),
        // MySQL gives a TIMESTAMP in the session's zone.
        "timezone": source.timezone.map(|zone| zone.get().name()),
    }))
}
