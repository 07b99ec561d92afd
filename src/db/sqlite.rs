//! SQLite, through diesel's own driver.

use std::path::Path;
use std::time::Duration;

use diesel::QueryResult;
use diesel::connection::{Connection as _, DefaultLoadingMode, LoadConnection, SimpleConnection};
use diesel::row::{Field, Row};
use diesel::sqlite::{SqliteConnection, SqliteType};
use url::Url;

use super::connection::Role;
use super::errors::classify;
use super::{Cell, Record, Sql};
use crate::error::{Error, Result};

const LONGEST_LOCK_WAIT: Duration = Duration::from_secs(4);

pub(super) fn connect(path: &Path, role: Role) -> Result<SqliteConnection> {
    let (mode, must_exist) = match role {
        Role::Repository => ("rwc", path.parent().unwrap_or(path)),
        Role::Source(_) => ("rw", path),
    };
    let url = Url::from_file_path(path).ok().filter(|_| must_exist.exists());
    let Some(url) = url else {
        let missing = must_exist.display();
        return Err(Error::Usage(format!(
            "{missing} does not exist. Relative paths start at the config file's folder"
        )));
    };
    let mut connection = SqliteConnection::establish(&format!("{url}?mode={mode}"))
        .map_err(|error| Error::Failed(error.to_string()))?;
    // SQLite's own handler sleeps up to 100 ms, so a writer would starve beside a busy one.
    connection.on_busy(|tries| {
        const STEP: Duration = Duration::from_micros(500);
        std::thread::sleep(STEP);
        if STEP * tries.unsigned_abs() < LONGEST_LOCK_WAIT {
            diesel::sqlite::BusyDecision::Retry
        } else {
            diesel::sqlite::BusyDecision::GiveUp
        }
    });
    if role == Role::Repository {
        // FULL, because a row leaves the source on the strength of a commit here.
        let setup = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL";
        connection.batch_execute(setup).map_err(classify)?;
    }
    Ok(connection)
}

pub(super) fn each(
    connection: &mut SqliteConnection,
    query: &Sql<'_>,
    record: &mut Record,
    visit: &mut dyn FnMut(&Record),
) -> QueryResult<()> {
    for row in LoadConnection::<DefaultLoadingMode>::load(connection, query)? {
        let row = row?;
        record.clear();
        for field in (0..row.field_count()).filter_map(|column| row.get(column)) {
            if record.names.is_some() {
                record.note_name(field.field_name());
            }
            let Some(mut value) = field.value() else {
                record.push(Cell::Null);
                continue;
            };
            record.push(match value.value_type() {
                None => Cell::Null,
                Some(SqliteType::Long) => Cell::Int(value.read_long()),
                Some(SqliteType::Double) => Cell::Real(value.read_double()),
                // `read_text` would hide bad UTF-8, and `read_blob` would give UTF-16 as it is.
                Some(SqliteType::Text) if value.read_text().contains('\u{FFFD}') => {
                    Cell::Text(value.read_blob())
                }
                Some(SqliteType::Text) => Cell::Text(value.read_text().as_bytes()),
                Some(_) => Cell::Blob(value.read_blob()),
            });
        }
        visit(record);
    }
    Ok(())
}
