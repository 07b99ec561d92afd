//! `pitcher_alarm` lists the relays that are known to be stuck, so that all nodes together raise
//! one alarm.

use super::Repository;
use crate::db::sql;
use crate::error::{Error, Result};

/// Raises the alarm for `job`. Returns false if it was raised already.
pub(crate) fn raise(repository: &Repository, job: &str) -> Result<bool> {
    let insert = sql!("INSERT INTO pitcher_alarm (job_name) VALUES (?)", job);
    match repository
        .db
        .run_once(|connection| connection.execute(&insert))
    {
        Ok(_) => Ok(true),
        Err(Error::Duplicate(_)) => Ok(false),
        Err(error) => Err(error),
    }
}

pub(crate) fn clear(repository: &Repository, job: &str) -> Result<()> {
    let delete = sql!("DELETE FROM pitcher_alarm WHERE job_name = ?", job);
    repository
        .db
        .run_once(|connection| connection.execute(&delete))
        .map(drop)
}
