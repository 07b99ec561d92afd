//! How a job is doing, from the repository alone. Every age is by the database's clock.

use serde::Serialize;

use super::instance::OPEN;
use super::{Repository, pause};
use crate::db::sql;
use crate::error::Result;

#[derive(Debug, Default, Serialize)]
pub(crate) struct Overview {
    pub paused: bool,
    pub master: Option<String>,
    pub standbys: Vec<String>,
    pub last_poll_ms_ago: Option<i64>,
    /// Messages that are read and not yet settled.
    pub queued: i64,
    pub oldest_wait_ms: Option<i64>,
    /// Of the cycles that finished in the last minute.
    pub sent_last_minute: i64,
    pub failed_last_minute: i64,
    /// Why an instance that is still open last failed.
    pub last_error: Option<String>,
}

impl Repository {
    /// `lease` names what the job's daemon holds.
    pub(crate) fn overview(&self, job: &str, lease: &str) -> Result<Overview> {
        let now = self.db.dialect().now_millis();
        let nodes = format!(
            "SELECT role, host, pid, {now} - polled_ms FROM pitcher_node WHERE job_name = ? AND expires_ms > {now}"
        );
        let chunks = format!("SELECT unsettled, {now} - read_ms FROM pitcher_chunk WHERE job_name = ?");
        let executions =
            "pitcher_instance p JOIN BATCH_JOB_EXECUTION e ON e.JOB_INSTANCE_ID = p.job_instance_id";
        let counts = format!(
            "SELECT s.WRITE_COUNT, s.WRITE_SKIP_COUNT FROM {executions} \
             JOIN BATCH_STEP_EXECUTION s ON s.JOB_EXECUTION_ID = e.JOB_EXECUTION_ID AND s.STEP_NAME = 'dispatch' \
             WHERE job_name = ? AND origin IN ('poll', 'schedule', 'user') AND finished_ms > (SELECT {now}) - 60000"
        );
        let error = format!(
            "SELECT e.EXIT_MESSAGE FROM {executions} WHERE {OPEN} AND e.STATUS = 'FAILED' \
             ORDER BY e.JOB_EXECUTION_ID + 0 DESC LIMIT 1"
        );
        self.db.run(|connection| {
            let mut overview = Overview { paused: pause::is_paused(connection, job)?, ..Overview::default() };
            connection.all(&sql!(nodes.clone(), lease), |row| {
                let name = format!("{} (pid {})", row.text(1), row.int(2)?);
                match row.text(0).as_str() {
                    "master" => {
                        (overview.master, overview.last_poll_ms_ago) = (Some(name), Some(row.int(3)?))
                    }
                    _ => overview.standbys.push(name),
                }
                Ok(())
            })?;
            for (unsettled, age) in
                connection.all(&sql!(chunks.clone(), job), |row| Ok((row.int(0)?, row.int(1)?)))?
            {
                overview.queued += unsettled;
                overview.oldest_wait_ms = overview.oldest_wait_ms.max(Some(age.max(0)));
            }
            for (sent, failed) in
                connection.all(&sql!(counts.clone(), job), |row| Ok((row.int(0)?, row.int(1)?)))?
            {
                overview.sent_last_minute += sent;
                overview.failed_last_minute += failed;
            }
            overview.last_error = connection.first(&sql!(error.clone(), job), |row| Ok(row.text(0)))?;
            Ok(overview)
        })
    }
}
