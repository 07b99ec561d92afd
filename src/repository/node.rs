//! `pitcher_node` lists the processes that serve a repository, with their heartbeats.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use uuid::Uuid;

use super::throughput::Throughput;
use crate::db::{Connection, sql};
use crate::error::Result;
use crate::message::Status;

/// This process, as one competitor for a lease. Each `Node` has a new id, and the host name is only
/// a label.
#[derive(Clone)]
pub(crate) struct Node {
    pub id: String,
    host: String,
    pid: u32,
    heartbeat: Arc<Mutex<Heartbeat>>,
}

/// What the next heartbeat tells the repository.
#[derive(Default)]
struct Heartbeat {
    polled: Option<Instant>,
    ended: Throughput,
    stranded: Option<String>,
    gateways: Option<Box<dyn Fn() -> String + Send>>,
}

/// Returns the name by which people see a node.
pub(super) fn label(host: &str, pid: i64) -> String {
    format!("{host} (pid {pid})")
}

impl Node {
    pub fn this_process() -> Self {
        let host = gethostname::gethostname().to_string_lossy().into_owned();
        Self {
            id: Uuid::new_v4().to_string(),
            host,
            pid: std::process::id(),
            heartbeat: Arc::default(),
        }
    }

    pub fn label(&self) -> String {
        label(&self.host, self.pid.into())
    }

    pub fn note_poll(&self) {
        self.heartbeat.lock().polled = Some(Instant::now());
    }

    /// Notes why some waiting rows cannot be queued. `None` means that all of them can.
    pub fn note_stranded(&self, reason: Option<&str>) {
        self.heartbeat.lock().stranded = reason.map(crate::privacy::clean);
    }

    pub fn note_end(&self, status: Status) {
        let ended = &mut self.heartbeat.lock().ended;
        ended.sent += i64::from(status == Status::Sent);
        ended.failed += i64::from(status.is_failure());
    }

    pub(super) fn take_ended(&self) -> Throughput {
        std::mem::take(&mut self.heartbeat.lock().ended)
    }

    /// Has each heartbeat carry what `describe` says of the gateways.
    pub fn report_gateways(&self, describe: impl Fn() -> String + Send + 'static) {
        self.heartbeat.lock().gateways = Some(Box::new(describe));
    }

    /// Says that this node is alive in `role`, and will say so again within `valid_for`.
    pub(super) fn beat(
        &self,
        connection: &mut Connection,
        job: &str,
        role: &str,
        valid_for: Duration,
    ) -> Result<()> {
        let now = connection.dialect().now_millis();
        let millis = valid_for.as_millis() as i64;
        let heartbeat = self.heartbeat.lock();
        let polled = heartbeat
            .polled
            .map_or(0, |at| at.elapsed().as_millis() as i64);
        let gateways = match &heartbeat.gateways {
            Some(describe) => describe(),
            None => String::new(),
        };
        let stranded = heartbeat.stranded.clone().unwrap_or_default();
        drop(heartbeat);
        let update = format!(
            "UPDATE pitcher_node SET role = ?, seen_ms = {now}, expires_ms = {now} + ?, polled_ms = {now} - ?, \
             gateways = ?, stranded = ? WHERE job_name = ? AND node_id = ?"
        );
        let update = sql!(
            update, role, millis, polled, gateways, stranded, job, &self.id
        );
        if connection.execute(&update)? == 0 {
            let insert = format!(
                "INSERT INTO pitcher_node (job_name, node_id, role, host, pid, seen_ms, expires_ms, polled_ms, gateways) \
                 VALUES (?, ?, ?, ?, ?, {now}, {now} + ?, {now}, '')"
            );
            connection.execute(&sql!(
                insert, job, &self.id, role, &self.host, self.pid, millis
            ))?;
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
