//! Jobs that read the same table.

use std::collections::HashMap;

use indexmap::IndexMap;

use super::JobSettings;
use crate::error::Result;

pub(super) fn resolve(jobs: &mut IndexMap<String, JobSettings>) -> Result<()> {
    let mut readers = HashMap::new();
    for job in jobs.values() {
        let Some(source) = &job.source else { continue };
        let rows = (source.url.to_string(), &source.table, &source.filter, &source.select);
        if let Some(first) = readers.insert(rows, &job.name) {
            return Err(job.place.child("source").error(format!(
                "job `{first}` reads the same rows, so each would be sent twice. \
                 Give each job its own `where`"
            )));
        }
    }
    Ok(())
}
