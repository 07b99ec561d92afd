//! Removing old history, a small batch at a time.

use std::time::Duration;

use chrono::Utc;

use super::result::first_id_at;
use super::{Lease, Origin};
use crate::config::Retention;
use crate::db::{Connection, Dialect, Sql, Value, sql};
use crate::error::Result;

const INSTANCES_A_BATCH: usize = 200;
const RESULTS_A_BATCH: usize = 2000;

impl Lease {
    /// Removes one batch of this job's expired history. Returns how much that was.
    pub(crate) fn prune(&self, retention: &Retention) -> Result<usize> {
        let mut removed = 0;
        for origin in Origin::ALL {
            let age = if origin == Origin::User { retention.instances } else { retention.cycles };
            removed += age.map_or(Ok(0), |age| self.prune_instances(origin, age))?;
        }
        Ok(removed + retention.results.map_or(Ok(0), |age| self.prune_results(age))?)
    }

    fn prune_instances(&self, origin: Origin, age: Duration) -> Result<usize> {
        let db = &self.repository().db;
        let query = format!(
            "SELECT job_instance_id FROM pitcher_instance \
             WHERE job_name = ? AND origin = ? AND finished_ms < (SELECT {}) - ? \
             LIMIT {INSTANCES_A_BATCH}",
            db.dialect().now_millis()
        );
        let query = sql!(query, self.job(), origin.name(), age.as_millis() as i64);
        let instances = db.run(|connection| connection.all(&query, |row| row.int(0)))?;
        if !instances.is_empty() {
            self.write(|connection| delete_instances(connection, &instances))?;
        }
        Ok(instances.len())
    }

    fn prune_results(&self, age: Duration) -> Result<usize> {
        let cutoff = (Utc::now().timestamp_micros() - age.as_micros() as i64).max(0);
        let last_id = first_id_at(cutoff as u64 / 1000);
        let old = format!(
            "pitcher_result WHERE message_id < ? AND completed_at < ? AND job_name = ? \
             ORDER BY message_id LIMIT {RESULTS_A_BATCH}"
        );
        let delete = match self.repository().db.dialect() {
            Dialect::Mysql => format!("DELETE FROM {old}"),
            _ => format!("DELETE FROM pitcher_result WHERE message_id IN (SELECT message_id FROM {old})"),
        };
        let delete = sql!(delete, last_id, Value::Instant(cutoff), self.job()).replanned();
        let mut removed = 0;
        self.write(|connection| connection.execute(&delete).map(|count| removed = count))?;
        Ok(removed)
    }
}

fn delete_instances(connection: &mut Connection, instances: &[i64]) -> Result<()> {
    let executions =
        children(connection, "JOB_EXECUTION_ID FROM BATCH_JOB_EXECUTION WHERE JOB_INSTANCE_ID", instances)?;
    let steps = children(
        connection,
        "STEP_EXECUTION_ID FROM BATCH_STEP_EXECUTION WHERE JOB_EXECUTION_ID",
        &executions,
    )?;
    for (rows, ids) in [
        ("BATCH_STEP_EXECUTION_CONTEXT WHERE STEP_EXECUTION_ID", steps.as_slice()),
        ("BATCH_STEP_EXECUTION WHERE STEP_EXECUTION_ID", &steps),
        ("BATCH_JOB_EXECUTION_CONTEXT WHERE JOB_EXECUTION_ID", &executions),
        ("BATCH_JOB_EXECUTION_PARAMS WHERE JOB_EXECUTION_ID", &executions),
        ("BATCH_JOB_EXECUTION WHERE JOB_EXECUTION_ID", &executions),
        ("BATCH_JOB_INSTANCE WHERE JOB_INSTANCE_ID", instances),
        ("pitcher_instance WHERE job_instance_id", instances),
    ] {
        for delete in Sql::for_ids(&format!("DELETE FROM {rows}"), ids) {
            connection.execute(&delete)?;
        }
    }
    Ok(())
}

fn children(connection: &mut Connection, selection: &str, parents: &[i64]) -> Result<Vec<i64>> {
    let mut ids = Vec::new();
    for query in Sql::for_ids(&format!("SELECT {selection}"), parents) {
        ids.extend(connection.all(&query, |row| row.int(0))?);
    }
    Ok(ids)
}
