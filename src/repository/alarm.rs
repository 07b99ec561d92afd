//! Which relays are known to be stuck, so that all nodes together raise one alarm.

use super::Repository;
use crate::db::sql;
use crate::error::{Error, Result};

impl Repository {
    /// False if the alarm was up already.
    pub(crate) fn raise_alarm(&self, job: &str) -> Result<bool> {
        match self.db.once(|connection| {
            connection.execute(&sql!("INSERT INTO pitcher_alarm VALUES (?)", job))
        }) {
            Err(Error::Duplicate(_)) => Ok(false),
            inserted => inserted.map(|_| true),
        }
    }

    pub(crate) fn clear_alarm(&self, job: &str) -> Result<()> {
        let delete = sql!("DELETE FROM pitcher_alarm WHERE job_name = ?", job);
        self.db
            .once(|connection| connection.execute(&delete))
            .map(drop)
    }
}
