//! Noticing a second reader of the same rows that uses another repository, and so another lease.
//!
//! Each master holds a lock in the source database that names both the rows and its owner. Locks
//! of the same owner never conflict, so a frozen master does not block its successor. SQLite has
//! no such locks, so there it is a lock on a file beside the database.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use md5::{Digest, Md5};

use crate::db::{Connection, Database, DatabaseUrl, sql};
use crate::error::{Error, Result};

#[derive(Default)]
pub(super) struct Claim {
    /// The locks last as long as this does.
    connection: Option<Connection>,
    file: Option<File>,
}

fn number(text: &str) -> i64 {
    let digest = Md5::digest(text);
    (u32::from_le_bytes([digest[0], digest[1], digest[2], digest[3]]) >> 1).into()
}

impl Claim {
    pub fn renew(
        &mut self,
        db: &Database,
        url: &DatabaseUrl,
        rows: &str,
        owner: &str,
        table: &str,
    ) -> Result<()> {
        let (rows, owner) = (number(rows), number(owner));
        let is_alone = match url {
            DatabaseUrl::Sqlite(path) => self.lock_file(path, rows, owner).map_err(|error| {
                Error::Failed(format!(
                    "cannot lock a file beside {}: {error}. Let this user write there",
                    path.display()
                ))
            })?,
            DatabaseUrl::Postgres(_) => self.lock_on_server(db, lock_postgres, rows, owner)?,
            DatabaseUrl::Mysql(_) => self.lock_on_server(db, lock_mysql, rows, owner)?,
        };
        if is_alone {
            return Ok(());
        }
        Err(Error::Usage(format!(
            "another pitcher reads `{table}` with a different repository or job name, so every row \
             would be sent twice. Give both the same [repository] url and job name, or stop the other"
        )))
    }

    /// Whoever finds the file unlocked writes its owner there. Each master of that owner then shares the lock.
    fn lock_file(&mut self, database: &Path, rows: i64, owner: i64) -> io::Result<bool> {
        if self.file.is_some() {
            return Ok(true);
        }
        let mut path = database.canonicalize()?.into_os_string();
        path.push(format!("-pitcher-{rows}.lock"));
        let mut file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(&path)?;
        // Any user who may settle rows may have to take this lock next. Only its creator can say so.
        let _ = file.set_permissions(database.metadata()?.permissions());
        if file.try_lock().is_ok() {
            file.set_len(0)?;
            write!(file, "{owner}")?;
        }
        file.lock_shared()?;
        self.file = (fs::read_to_string(&path)? == owner.to_string()).then_some(file);
        Ok(self.file.is_some())
    }

    fn lock_on_server(&mut self, db: &Database, lock: Lock, rows: i64, owner: i64) -> Result<bool> {
        if let Some(connection) = &mut self.connection
            && lock(connection, rows, owner, false).unwrap_or(false)
        {
            return Ok(true);
        }
        self.connection = None;
        self.connection = db.run(|_| {
            let mut connection = db.dedicated()?;
            let alone = lock(&mut connection, rows, owner, true)?;
            connection.hurry(Duration::from_secs(2));
            Ok(alone.then_some(connection))
        })?;
        Ok(self.connection.is_some())
    }
}

/// Takes or checks the lock on some rows for an owner, on a new connection or not. Says whether no other owner has it.
type Lock = fn(&mut Connection, i64, i64, bool) -> Result<bool>;

fn lock_postgres(connection: &mut Connection, rows: i64, owner: i64, new: bool) -> Result<bool> {
    if !new {
        return connection.script("SELECT 1").map(|()| true);
    }
    let mut scope = "";
    if connection.is_pooled() {
        connection.pin()?;
        scope = "_xact";
    }
    connection.script(&format!(
        "SELECT pg_advisory{scope}_lock_shared({rows}, {owner})"
    ))?;
    let others = connection.number(&sql!(format!(
        "SELECT COUNT(*) FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 2 \
         AND classid = {rows} AND objid <> {owner} \
         AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    )))?;
    Ok(others == 0)
}

/// MySQL has no shared locks. Whoever holds the rows' lock also holds one that names its owner.
fn lock_mysql(connection: &mut Connection, rows: i64, owner: i64, new: bool) -> Result<bool> {
    let (rows, owned_by) = (
        format!("'pitcher.{rows}'"),
        format!("'pitcher.{rows}.{owner}.'"),
    );
    if new {
        connection.script(&format!(
            "DO GET_LOCK(CONCAT({owned_by}, CONNECTION_ID()), 0)"
        ))?;
    }
    let alone = connection.number(&sql!(format!(
        "SELECT CASE WHEN IS_USED_LOCK(CONCAT_WS('', {owned_by}, IS_USED_LOCK({rows}))) THEN 1 \
         ELSE GET_LOCK({rows}, 0) END"
    )))?;
    Ok(alone == 1)
}
