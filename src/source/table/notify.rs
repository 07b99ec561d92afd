//! Waking the reader through PostgreSQL's NOTIFY, for users who install the trigger.

use std::time::{Duration, Instant};

use super::schema::TableSchema;
use crate::db::{Database, Dialect};
use crate::error::Result;
use crate::stop::Stop;

/// Tables that share a name share a channel, which costs only a poll that finds nothing.
fn channel(shape: &TableSchema) -> String {
    let name: String = shape
        .name
        .chars()
        .filter(char::is_ascii_alphanumeric)
        .take(48)
        .collect();
    format!("pitcher_{}", name.to_ascii_lowercase())
}

pub(super) fn trigger(shape: &TableSchema) -> Option<String> {
    let (channel, table) = (channel(shape), &shape.quoted);
    (shape.dialect == Dialect::Postgres).then(|| {
        format!(
            "CREATE OR REPLACE FUNCTION {channel}() RETURNS trigger LANGUAGE plpgsql AS $$\n\
             BEGIN\n  NOTIFY {channel};\n  RETURN NULL;\nEND $$;\n\n\
             DROP TRIGGER IF EXISTS {channel} ON {table};\n\
             CREATE TRIGGER {channel} AFTER INSERT ON {table}\n  \
             FOR EACH STATEMENT EXECUTE FUNCTION {channel}();\n"
        )
    })
}

pub(super) fn listen(db: &Database, shape: &TableSchema, arrived: &dyn Fn(), stop: &Stop) {
    if shape.dialect != Dialect::Postgres {
        return;
    }
    // The poll reports a source that is away.
    while listen_until_broken(db, &channel(shape), arrived, stop).is_err()
        && stop.sleep(Duration::from_secs(1))
    {}
}

fn listen_until_broken(
    db: &Database,
    channel: &str,
    arrived: &dyn Fn(),
    stop: &Stop,
) -> Result<()> {
    const PING: Duration = Duration::from_secs(5);
    let mut connection = db.dedicated()?;
    let mut is_new = true;
    while !stop.is_requested() {
        // Saying it again shows that the connection is alive. A transaction pooler drops the
        // notifications, and the poll does their work.
        connection.script(&format!("LISTEN {channel}"))?;
        // Nobody listened until now.
        if std::mem::take(&mut is_new) {
            arrived();
        }
        let pinged = Instant::now();
        while pinged.elapsed() < PING && !stop.is_requested() {
            if connection.await_notification(Duration::from_millis(500))? {
                arrived();
            }
        }
    }
    Ok(())
}
