//! `pitcher_node` lists the processes that serve a repository, with their heartbeats.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use uuid::Uuid;

use super::dialect;
use super::throughput::Throughput;
use crate::db::{Connection, Sql, Value, sql};
use crate::error::Result;
use crate::message::Status;

/// One UPDATE stores at most this many heartbeats. It has a CASE branch for each, so its cost grows
/// with the square of their number.
const BEATS_A_STATEMENT: usize = 100;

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

/// One heartbeat to store: the node, the lease that it competes for, and its role there.
pub(super) struct Beat<'a> {
    pub node: &'a Node,
    pub lease_name: &'a str,
    pub role: &'static str,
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

    fn millis_since_poll(&self) -> i64 {
        let polled = self.heartbeat.lock().polled;
        polled.map_or(0, |at| at.elapsed().as_millis() as i64)
    }

    fn describe_gateways(&self) -> String {
        let heartbeat = self.heartbeat.lock();
        let described = heartbeat.gateways.as_ref().map(|describe| describe());
        described.unwrap_or_default()
    }

    fn stranded(&self) -> String {
        self.heartbeat.lock().stranded.clone().unwrap_or_default()
    }

    pub(super) fn leave(&self, connection: &mut Connection, job: &str) -> Result<()> {
        let delete = "DELETE FROM pitcher_node WHERE job_name = ? AND node_id = ?";
        connection.execute(&sql!(delete, job, &self.id)).map(drop)
    }
}

/// Stores a heartbeat that is good for `valid_for`, and waits for the node's row if that is locked.
pub(super) fn beat(
    connection: &mut Connection,
    beat: &Beat<'_>,
    valid_for: Duration,
) -> Result<()> {
    if update(connection, &[beat], valid_for)? == 0 {
        insert(connection, beat, valid_for)?;
    }
    Ok(())
}

/// Stores each of `beats` whose row is not locked, and returns the ids of their nodes. The caller
/// has a transaction open.
pub(super) fn beat_all(
    connection: &mut Connection,
    beats: &[Beat<'_>],
    valid_for: Duration,
) -> Result<HashSet<String>> {
    let lock = dialect::of(connection.dialect()).update_lock_unless_locked();
    let beats = Vec::from_iter(beats);
    let mut stored = select_ids(connection, &beats, lock)?;
    let (locked, others): (Vec<_>, Vec<_>) = beats
        .iter()
        .partition(|beat| stored.contains(&beat.node.id));
    for some in locked.chunks(BEATS_A_STATEMENT) {
        update(connection, some, valid_for)?;
    }
    let existing = select_ids(connection, &others, "")?;
    for beat in others
        .iter()
        .filter(|beat| !existing.contains(&beat.node.id))
    {
        insert(connection, beat, valid_for)?;
        stored.insert(beat.node.id.clone());
    }
    Ok(stored)
}

fn select_ids(
    connection: &mut Connection,
    beats: &[&Beat<'_>],
    lock: &str,
) -> Result<HashSet<String>> {
    if beats.is_empty() {
        return Ok(HashSet::new());
    }
    let mut query = Sql::raw("SELECT node_id FROM pitcher_node");
    query.append(&rows_of(beats)).push(&format!(" {lock}"));
    Ok(HashSet::from_iter(connection.values(&query.uncached())?))
}

/// Returns the WHERE clause for the rows of `beats`. A node competes for only one lease, so its id
/// is enough, but one row is found sooner by its whole key.
fn rows_of<'a>(beats: &[&Beat<'a>]) -> Sql<'a> {
    if let [beat] = beats {
        return sql!(
            " WHERE job_name = ? AND node_id = ?",
            beat.lease_name,
            &beat.node.id
        );
    }
    let mut clause = Sql::raw(" WHERE node_id IN ");
    clause.list(beats.iter().map(|beat| &beat.node.id));
    clause
}

fn update(connection: &mut Connection, beats: &[&Beat<'_>], valid_for: Duration) -> Result<usize> {
    let now = connection.dialect().now_millis();
    let mut update = sql!(
        format!(
            "UPDATE pitcher_node SET seen_ms = {now}, expires_ms = {now} + ?, polled_ms = {now} - "
        ),
        valid_for.as_millis() as i64
    );
    update
        .append(&for_each_node(beats, |beat| {
            beat.node.millis_since_poll().into()
        }))
        .push(", role = ")
        .append(&for_each_node(beats, |beat| beat.role.into()))
        .push(", gateways = ")
        .append(&for_each_node(beats, |beat| {
            beat.node.describe_gateways().into()
        }))
        .push(", stranded = ")
        .append(&for_each_node(beats, |beat| beat.node.stranded().into()))
        .append(&rows_of(beats));
    connection.execute(&update.uncached())
}

/// Returns an expression that gives each node its own value. Most nodes have the same value, so
/// only those that differ from the first get a CASE branch.
fn for_each_node<'a>(beats: &[&Beat<'a>], value_of: impl Fn(&Beat<'a>) -> Value<'a>) -> Sql<'a> {
    let usual = value_of(beats[0]);
    let mut cases = Sql::default();
    let mut has_cases = false;
    for beat in &beats[1..] {
        let value = value_of(beat);
        if value != usual {
            cases.append(&sql!(" WHEN ? THEN ?", &beat.node.id, value));
            has_cases = true;
        }
    }
    if !has_cases {
        return sql!("?", usual);
    }
    let mut expression = Sql::raw("CASE node_id");
    expression
        .append(&cases)
        .append(&sql!(" ELSE ? END", usual));
    expression
}

fn insert(connection: &mut Connection, beat: &Beat<'_>, valid_for: Duration) -> Result<()> {
    let now = connection.dialect().now_millis();
    let insert = format!(
        "INSERT INTO pitcher_node (job_name, node_id, role, host, pid, seen_ms, expires_ms, polled_ms, gateways) \
         VALUES (?, ?, ?, ?, ?, {now}, {now} + ?, {now}, '')"
    );
    let Beat {
        node,
        lease_name,
        role,
    } = *beat;
    let millis = valid_for.as_millis() as i64;
    let insert = sql!(
        insert, lease_name, &node.id, role, &node.host, node.pid, millis
    );
    connection.execute(&insert).map(drop)
}

pub(super) fn remove_dead(connection: &mut Connection, job: &str) -> Result<()> {
    let now = connection.dialect().now_millis();
    let delete = format!("DELETE FROM pitcher_node WHERE job_name = ? AND expires_ms <= {now}");
    connection.execute(&sql!(delete, job)).map(drop)
}
