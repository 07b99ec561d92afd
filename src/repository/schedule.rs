//! How far each schedule has been served, so that a missed fire is noticed after a restart.

use chrono::{DateTime, Utc};

use super::lease::Lease;
use crate::db::sql;
use crate::error::Result;

impl Lease {
    pub(crate) fn schedule_served(&self) -> Result<Option<DateTime<Utc>>> {
        let query = sql!(
            "SELECT served_ms FROM pitcher_schedule WHERE job_name = ?",
            self.job()
        );
        let millis = self
            .repository()
            .db
            .run(|connection| connection.first(&query, |row| row.int(0)))?;
        Ok(millis.and_then(DateTime::from_timestamp_millis))
    }

    pub(crate) fn set_schedule_served(&self, time: DateTime<Utc>) -> Result<()> {
        self.write(|connection| {
            connection.execute(&sql!(
                "DELETE FROM pitcher_schedule WHERE job_name = ?",
                self.job()
            ))?;
            let insert = "INSERT INTO pitcher_schedule VALUES (?, ?)";
            connection
                .execute(&sql!(insert, self.job(), time.timestamp_millis()))
                .map(drop)
        })
    }
}
