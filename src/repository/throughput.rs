//! `pitcher_throughput` counts the messages that ended between two heartbeats of a master. There is
//! no row if none did.

use serde::Serialize;

use super::Repository;
use crate::db::{Connection, Sql, row_struct, sql};
use crate::error::Result;

const KEPT_MILLIS: i64 = 86_400_000;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub(crate) struct Throughput {
    pub sent: i64,
    pub failed: i64,
}

/// Stores how many messages each of these jobs has sent and failed, in one statement.
pub(super) fn add(connection: &mut Connection, ended: &[(&str, Throughput)]) -> Result<()> {
    let row = format!("(?, {}, ?, ?)", connection.dialect().now_millis());
    let mut insert =
        Sql::raw("INSERT INTO pitcher_throughput (job_name, at_ms, sent, failed) VALUES ");
    for (position, (job, ended)) in ended.iter().enumerate() {
        insert.push(if position == 0 { "" } else { ", " });
        insert.append(&sql!(row, *job, ended.sent, ended.failed));
    }
    connection.execute(&insert.uncached()).map(drop)
}

row_struct! {
    /// The sums for one span of time.
    struct SpanRow {
        spans_ago: usize,
        sent: i64,
        failed: i64,
    }
}

/// Returns what ended in each of the last `count` spans of time, the oldest first.
pub(crate) fn load(
    repository: &Repository,
    job: &str,
    span_ms: i64,
    count: usize,
) -> Result<Vec<Throughput>> {
    let divided_by = repository.dialect().integer_division();
    let query = format!(
        "SELECT (? - at_ms) {divided_by} ? AS spans_ago, {sent} AS sent, {failed} AS failed \
         FROM pitcher_throughput WHERE job_name = ? AND at_ms > ? AND at_ms <= ? GROUP BY 1",
        sent = repository.db.dialect().as_text("SUM(sent)"),
        failed = repository.db.dialect().as_text("SUM(failed)"),
    );
    repository.db.run(|connection| {
        let now = connection.number(&sql!(format!(
            "SELECT {}",
            connection.dialect().now_millis()
        )))?;
        let query = sql!(query, now, span_ms, job, now - span_ms * count as i64, now).replanned();
        let mut spans = vec![Throughput::default(); count];
        for row in connection.rows::<SpanRow>(&query)? {
            spans[count - 1 - row.spans_ago] = Throughput {
                sent: row.sent,
                failed: row.failed,
            };
        }
        Ok(spans)
    })
}

pub(crate) fn prune(repository: &Repository, job: &str) -> Result<()> {
    let now = repository.db.dialect().now_millis();
    let delete =
        format!("DELETE FROM pitcher_throughput WHERE job_name = ? AND at_ms < (SELECT {now}) - ?");
    repository
        .db
        .run(|connection| connection.execute(&sql!(delete, job, KEPT_MILLIS)))
        .map(drop)
}
