//! `pitcher_schedule` has the time up to which each schedule has been served, so that a missed fire
//! is noticed after a restart.

use chrono::{DateTime, Utc};

use super::lease::Lease;
use crate::db::sql;
use crate::error::Result;

pub(crate) fn served(lease: &Lease) -> Result<Option<DateTime<Utc>>> {
    let query = sql!(
        "SELECT served_ms FROM pitcher_schedule WHERE job_name = ?",
        lease.job()
    );
    let millis = lease
        .repository()
        .db
        .run(|connection| connection.value(&query))?;
    Ok(millis.and_then(DateTime::from_timestamp_millis))
}

pub(crate) fn set_served(lease: &Lease, time: DateTime<Utc>) -> Result<()> {
    lease.write(|connection| {
        connection.execute(&sql!(
            "DELETE FROM pitcher_schedule WHERE job_name = ?",
            lease.job()
        ))?;
        let insert = "INSERT INTO pitcher_schedule (job_name, served_ms) VALUES (?, ?)";
        connection
            .execute(&sql!(insert, lease.job(), time.timestamp_millis()))
            .map(drop)
    })
}
