//! How a job is doing, from the repository alone. Every age is by the database's clock.

use serde::Serialize;

use super::instance::OPEN;
use super::{Instruction, Repository, audit, node};
use crate::db::{Record, sql};
use crate::error::Result;

#[derive(Debug, Default)]
pub(crate) struct Overview {
    pub instructions: Vec<Instruction>,
    pub nodes: Vec<NodeView>,
    /// Messages that are read and not yet settled.
    pub queued: i64,
    pub oldest_queued_ms: Option<i64>,
    /// The last failed execution of an instance that is still open, and why it failed.
    pub failure: Option<(i64, String)>,
}

/// A live process, in one of its roles.
#[derive(Debug, Clone, Serialize)]
pub(crate) struct NodeView {
    pub name: String,
    pub role: String,
    #[serde(skip)]
    pub polled_ms_ago: i64,
    /// As it was given to [`super::Node::report_gateways`].
    #[serde(skip)]
    pub gateways: String,
}

impl Repository {
    /// `lease` names what the job's daemon holds.
    pub(crate) fn overview(&self, job: &str, lease: &str) -> Result<Overview> {
        let now = self.db.dialect().now_millis();
        let nodes = format!(
            "SELECT role, host, pid, {now} - polled_ms, gateways FROM pitcher_node WHERE expires_ms > {now} \
             AND (job_name IN (?, ?) OR job_name IN (SELECT name FROM pitcher_ticket t WHERE t.job_name = ?)) \
             ORDER BY role, host, pid"
        );
        let chunks = format!("SELECT unsettled, {now} - read_ms FROM pitcher_chunk WHERE job_name = ?");
        // LOWER and the sum keep the planner on the few open instances, and off all executions.
        let failure = format!(
            "SELECT e.JOB_EXECUTION_ID, e.EXIT_MESSAGE FROM pitcher_instance p \
             JOIN BATCH_JOB_EXECUTION e ON e.JOB_INSTANCE_ID = p.job_instance_id \
             WHERE {OPEN} AND LOWER(e.STATUS) = 'failed' ORDER BY e.JOB_EXECUTION_ID + 0 DESC LIMIT 1"
        );
        self.db.run(|connection| {
            let chunks = connection.all(&sql!(chunks, job), |row| Ok((row.int(0)?, row.int(1)?.max(0))))?;
            Ok(Overview {
                instructions: audit::open_instructions(connection, job)?,
                nodes: connection.all(&sql!(nodes, job, lease, job), read_node)?,
                queued: chunks.iter().map(|(unsettled, _)| unsettled).sum(),
                oldest_queued_ms: chunks.iter().map(|(_, age)| *age).max(),
                failure: connection
                    .first(&sql!(failure, job).replanned(), |row| Ok((row.int(0)?, row.text(1))))?,
            })
        })
    }
}

fn read_node(row: &Record) -> Result<NodeView> {
    let name = node::label(&row.text(1), row.int(2)?);
    Ok(NodeView { name, role: row.text(0), polled_ms_ago: row.int(3)?, gateways: row.text(4) })
}
