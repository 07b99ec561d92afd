//! SQLite, through diesel's own driver.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use diesel::QueryResult;
use diesel::connection::{Connection as _, DefaultLoadingMode, LoadConnection, SimpleConnection};
use diesel::row::{Field, Row};
use diesel::sqlite::{SqliteConnection, SqliteType};
use libsqlite3_sys as ffi;
use parking_lot::Mutex;
use url::Url;

use super::connection::Role;
use super::errors::{Cause, classify};
use super::row::{Cell, Record};
use super::sql::Sql;
use super::sqlite_code::LastErrorCode;
use crate::error::{Error, Result};

const LONGEST_LOCK_WAIT: Duration = Duration::from_secs(4);

pub(super) fn connect(path: &Path, role: Role) -> Result<(SqliteConnection, LastErrorCode)> {
    let must_exist = match role {
        Role::Repository => path.parent().unwrap_or(path),
        Role::Source(_) => path,
    };
    let url = Url::from_file_path(path)
        .ok()
        .filter(|_| must_exist.exists());
    let Some(url) = url else {
        let missing = must_exist.display();
        return Err(Error::Usage(format!(
            "{missing} does not exist. Relative paths start at the config file's folder"
        )));
    };
    if role == Role::Repository {
        create_private(path).map_err(|error| {
            Error::Failed(format!(
                "cannot create the file: {error}. Choose a folder that this user may write to"
            ))
        })?;
    }
    let mut connection = SqliteConnection::establish(&format!("{url}?mode=rw"))
        .map_err(|error| Error::Failed(error.to_string()))?;
    let code = LastErrorCode::watch(&mut connection);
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
        connection
            .batch_execute(setup)
            .map_err(|error| classify(&error, &[], |_| cause(&code)))?;
    }
    Ok((connection, code))
}

/// Makes an empty file that only its owner can read, unless there is one. SQLite gives its -wal and -shm
/// files the same mode.
fn create_private(path: &Path) -> std::io::Result<()> {
    // Closing a file drops all of this process's locks on it, so no other thread may open it meanwhile.
    static CREATING: Mutex<()> = Mutex::new(());
    let _creating = CREATING.lock();
    if !path.exists() {
        File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(path)?;
    }
    Ok(())
}

/// Why the last statement failed.
pub(super) fn cause(code: &LastErrorCode) -> Cause {
    match code.get() & 0xff {
        ffi::SQLITE_BUSY | ffi::SQLITE_LOCKED | ffi::SQLITE_PROTOCOL | ffi::SQLITE_SCHEMA => {
            Cause::Outage
        }
        ffi::SQLITE_FULL | ffi::SQLITE_IOERR | ffi::SQLITE_NOMEM => Cause::Outage,
        ffi::SQLITE_MISMATCH | ffi::SQLITE_TOOBIG => Cause::BadValue,
        ffi::SQLITE_ERROR => Cause::Statement,
        _ if code.get() == ffi::SQLITE_CONSTRAINT_DATATYPE => Cause::BadValue,
        _ => Cause::Other,
    }
}

/// SQLite has one code for a wrong statement and for a value that a function cannot take, such as malformed
/// JSON. If the statement compiles, it was the value.
pub(super) fn compiles(connection: &mut SqliteConnection, statement: &Sql<'_>) -> bool {
    LoadConnection::<DefaultLoadingMode>::load(connection, &statement.behind("EXPLAIN ").uncached())
        .is_ok()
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
