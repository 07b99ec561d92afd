//! Measures how long the oldest waiting row has been due.

use std::time::Duration;

use chrono::Utc;

use super::waiting::{WaitingRows, one_if};
use crate::config::JobSettings;
use crate::db::{Database, Sql};
use crate::error::Result;
use crate::source::table::schema::TableSchema;

/// The longest waits of the rows that the sending window does not apply to, and of those it does.
#[derive(Default)]
struct LongestWaits {
    at_any_hour: Option<Duration>,
    within_window: Option<Duration>,
}

/// Returns the longest time that a waiting row has been due, if the source has a `created_at`. A
/// row is not due before its `send_at`, or while its window is closed.
pub(crate) fn oldest_wait(
    db: &Database,
    schema: &TableSchema,
    waiting: &WaitingRows,
    job: &JobSettings,
) -> Result<Option<Duration>> {
    let Some(created_at) = &waiting.times.created_at else {
        return Ok(None);
    };
    let until_created = created_at.millis_until();
    let until_sent = match &waiting.times.send_at {
        Some(send_at) => send_at.millis_until(),
        // This is a NULL that has a numeric type.
        None => "NULLIF(0, 0)".to_owned(),
    };
    let windowed = one_if(job.window_for.as_deref().unwrap_or("1 = 1"));
    let until_due = "CASE WHEN until_sent > until_created THEN until_sent ELSE until_created END";
    let mut query = Sql::raw(format!(
        "SELECT MIN(CASE WHEN windowed = 0 THEN {until_due} END), \
         MIN(CASE WHEN windowed = 1 THEN {until_due} END) \
         FROM (SELECT {until_created} AS until_created, {until_sent} AS until_sent, \
         {windowed} AS windowed FROM {} WHERE ",
        schema.quoted
    ));
    query.append(&waiting.condition()).push(") pitcher_query");
    let waits = db.run(|connection| {
        connection.first(&query, |record| {
            Ok(LongestWaits {
                at_any_hour: record.optional_int(0)?.map(time_since_due),
                within_window: record.optional_int(1)?.map(time_since_due),
            })
        })
    })?;
    let mut waits = waits.unwrap_or_default();

    if let Some(window) = job.window {
        let now = Utc::now();
        let zone = job.timezone.get();
        if window.at(now, zone).is_open() {
            let open_for = (now - window.last_opened(now, zone))
                .to_std()
                .unwrap_or_default();
            waits.within_window = waits.within_window.map(|wait| wait.min(open_for));
        } else {
            waits.within_window = None;
        }
    }
    Ok(waits.at_any_hour.max(waits.within_window))
}

fn time_since_due(millis_until_due: i64) -> Duration {
    Duration::from_millis(millis_until_due.min(0).unsigned_abs())
}
