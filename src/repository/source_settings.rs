//! `pitcher_source`: the settings under which a job's queued rows were read.

use super::Repository;
use super::lease::Lease;
use crate::db::sql;
use crate::error::Result;

impl Repository {
    pub(crate) fn source_settings(&self, job: &str) -> Result<Option<serde_json::Value>> {
        let query = sql!(
            "SELECT settings FROM pitcher_source WHERE job_name = ?",
            job
        );
        let stored = self.db.run(|connection| {
            connection.first(&query, |row| Ok(serde_json::from_slice(row.bytes(0)).ok()))
        })?;
        Ok(stored.flatten())
    }
}

impl Lease {
    pub(crate) fn store_source_settings(&self, settings: &serde_json::Value) -> Result<()> {
        self.write(|connection| {
            connection.execute(&sql!(
                "DELETE FROM pitcher_source WHERE job_name = ?",
                self.job()
            ))?;
            let insert = "INSERT INTO pitcher_source (job_name, settings) VALUES (?, ?)";
            connection
                .execute(&sql!(insert, self.job(), settings.to_string()))
                .map(drop)
        })
    }
}
