//! Opens an SQLite file, and creates it if it is the repository.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use diesel::connection::{Connection as _, SimpleConnection};
use diesel::sqlite::SqliteConnection;
use parking_lot::Mutex;
use url::Url;

use super::error_code::LastErrorCode;
use crate::db::driver::{LockWait, Role};
use crate::db::errors::classify;
use crate::error::{Error, Result};

const USUAL_LOCK_WAIT: Duration = Duration::from_secs(4);
/// This is short because, without WAL, a commit that waits for one reader keeps all other readers
/// and writers out.
const SHORTEST_LOCK_WAIT: Duration = Duration::from_millis(25);

pub(super) fn open(path: &Path, role: Role) -> Result<(SqliteConnection, LastErrorCode)> {
    let must_exist = match role {
        Role::Repository => path.parent().unwrap_or(path),
        Role::Source(_) => path,
    };
    let (true, Ok(url)) = (must_exist.exists(), Url::from_file_path(path)) else {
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
    set_lock_wait(&mut connection, LockWait::Usual);
    if role == Role::Repository {
        // Each commit is synced in full, because a row is deleted from the source once its commit
        // here has returned.
        // Deleted rows are overwritten, because the queue has the values that results redact.
        let setup =
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON";
        connection
            .batch_execute(setup)
            .map_err(|error| classify(&error, &[], |_| code.cause()))?;
    }
    Ok((connection, code))
}

pub(super) fn set_lock_wait(connection: &mut SqliteConnection, lock_wait: LockWait) {
    let limit = match lock_wait {
        LockWait::Usual => USUAL_LOCK_WAIT,
        LockWait::Shortest => SHORTEST_LOCK_WAIT,
    };
    // SQLite's own handler sleeps up to 100 ms, so a writer would starve beside a busy one.
    connection.on_busy(move |tries| {
        const STEP: Duration = Duration::from_micros(500);
        std::thread::sleep(STEP);
        if STEP * tries.unsigned_abs() < limit {
            diesel::sqlite::BusyDecision::Retry
        } else {
            diesel::sqlite::BusyDecision::GiveUp
        }
    });
}

/// Makes an empty file that only its owner can read, unless there is one. SQLite gives its -wal and
/// -shm files the same mode.
fn create_private(path: &Path) -> std::io::Result<()> {
    // Closing a file drops all of this process's locks on it, so no other thread may open it
    // meanwhile.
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
