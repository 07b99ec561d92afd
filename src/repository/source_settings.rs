//! `pitcher_source`: the settings under which a job's queued rows were read.

use super::Repository;
use super::lease::Lease;
use crate::db::sql;
use crate::error::Result;

pub(crate) fn load(repository: &Repository, job: &str) -> Result<Option<serde_json::Value>> {
    let query = sql!(
        "SELECT settings FROM pitcher_source WHERE job_name = ?",
        job
    );
    let stored: Option<Vec<u8>> = repository.db.run(|connection| connection.value(&query))?;
    Ok(stored.and_then(|json| serde_json::from_slice(&json).ok()))
}

pub(crate) fn store(lease: &Lease, settings: &serde_json::Value) -> Result<()> {
    lease.write(|connection| {
        connection.execute(&sql!(
            "DELETE FROM pitcher_source WHERE job_name = ?",
            lease.job()
        ))?;
        let insert = "INSERT INTO pitcher_source (job_name, settings) VALUES (?, ?)";
        connection
            .execute(&sql!(insert, lease.job(), settings.to_string()))
            .map(drop)
    })
}
