//! Which relays are known to be stuck, so that all nodes together raise one alarm.

use super::Repository;
use crate::db::sql;
use crate::error::{Error, Result};

/// False if the alarm was up already.
pub(crate) fn raise(repository: &Repository, job: &str) -> Result<bool> {
    match repository
        .db
        .once(|connection| connection.execute(&sql!("INSERT INTO pitcher_alarm VALUES (?)", job)))
    {
        Err(Error::Duplicate(_)) => Ok(false),
        inserted => inserted.map(|_| true),
    }
}

pub(crate) fn clear(repository: &Repository, job: &str) -> Result<()> {
    let delete = sql!("DELETE FROM pitcher_alarm WHERE job_name = ?", job);
    repository
        .db
        .once(|connection| connection.execute(&delete))
        .map(drop)
}
