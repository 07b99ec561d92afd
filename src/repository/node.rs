//! The processes that serve a repository, and their heartbeats.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use uuid::Uuid;

use crate::db::{Connection, sql};
use crate::error::Result;

/// This process, as one bidder for a lease. Each has a new id; the host name is only a label.
#[derive(Debug, Clone)]
pub(crate) struct Node {
    pub id: String,
    pub host: String,
    pub pid: u32,
    polled: Arc<Mutex<Option<Instant>>>,
}

impl Node {
    pub fn this_process() -> Self {
        let host = gethostname::gethostname().to_string_lossy().into_owned();
        Self { id: Uuid::new_v4().to_string(), host, pid: std::process::id(), polled: Arc::default() }
    }

    /// The next heartbeat tells the repository.
    pub fn note_poll(&self) {
        *self.polled.lock() = Some(Instant::now());
    }

    /// Says that this node is alive in `role`, and will say so again within `valid_for`.
    pub(super) fn beat(
        &self,
        connection: &mut Connection,
        job: &str,
        role: &str,
        valid_for: Duration,
    ) -> Result<()> {
        let (now, millis) = (connection.dialect().now_millis(), valid_for.as_millis() as i64);
        let polled = self.polled.lock().map_or(0, |at| at.elapsed().as_millis() as i64);
        let update = format!(
            "UPDATE pitcher_node SET role = ?, seen_ms = {now}, expires_ms = {now} + ?, polled_ms = {now} - ? \
             WHERE job_name = ? AND node_id = ?"
        );
        if connection.execute(&sql!(update, role, millis, polled, job, &self.id))? == 0 {
            let insert = format!(
                "INSERT INTO pitcher_node (job_name, node_id, role, host, pid, seen_ms, expires_ms, polled_ms) \
                 VALUES (?, ?, ?, ?, ?, {now}, {now} + ?, {now})"
            );
            connection.execute(&sql!(insert, job, &self.id, role, &self.host, self.pid, millis))?;
        }
        Ok(())
    }

    pub(super) fn leave(&self, connection: &mut Connection, job: &str) -> Result<()> {
        let delete = "DELETE FROM pitcher_node WHERE job_name = ? AND node_id = ?";
        connection.execute(&sql!(delete, job, &self.id)).map(drop)
    }
}

pub(super) fn remove_dead(connection: &mut Connection, job: &str) -> Result<()> {
    let now = connection.dialect().now_millis();
    let delete = format!("DELETE FROM pitcher_node WHERE job_name = ? AND expires_ms <= {now}");
    connection.execute(&sql!(delete, job)).map(drop)
}
