//! Noticing a second reader of the same rows that uses another repository, and so another lease.
//!
//! Each master holds a lock in the source database that names both the rows and its owner. Locks
//! of the same owner never conflict, so a frozen master does not block its successor.

use std::time::Duration;

use md5::{Digest, Md5};

use crate::db::{Connection, Database, Dialect, sql};
use crate::error::{Error, Result};

#[derive(Default)]
pub(super) struct Claim {
    /// The locks last as long as this does.
    connection: Option<Connection>,
}

fn number(text: &str) -> i64 {
    let digest = Md5::digest(text);
    (u32::from_le_bytes([digest[0], digest[1], digest[2], digest[3]]) >> 1).into()
}

impl Claim {
    pub fn renew(&mut self, db: &Database, rows: &str, owner: &str, table: &str) -> Result<()> {
        let (rows, owner) = (number(rows), number(owner));
        let lock = match db.dialect() {
            Dialect::Sqlite => return Ok(()),
            Dialect::Postgres => lock_postgres,
            Dialect::Mysql => lock_mysql,
        };
        if let Some(connection) = &mut self.connection
            && lock(connection, rows, owner, false).unwrap_or(false)
        {
            return Ok(());
        }
        self.connection = None;
        self.connection = db.run(|_| {
            let mut connection = db.dedicated()?;
            let alone = lock(&mut connection, rows, owner, true)?;
            connection.hurry(Duration::from_secs(2));
            Ok(alone.then_some(connection))
        })?;
        self.connection.as_ref().map(drop).ok_or_else(|| {
            Error::Usage(format!(
                "another pitcher reads `{table}` with a different repository or job name, so every row \
                 would be sent twice. Give both the same [repository] url and job name, or stop the other"
            ))
        })
    }
}

fn lock_postgres(connection: &mut Connection, rows: i64, owner: i64, new: bool) -> Result<bool> {
    if !new {
        return connection.script("SELECT 1").map(|()| true);
    }
    let mut scope = "";
    if connection.is_pooled() {
        connection.pin()?;
        scope = "_xact";
    }
    connection.script(&format!("SELECT pg_advisory{scope}_lock_shared({rows}, {owner})"))?;
    let others = connection.number(&sql!(format!(
        "SELECT COUNT(*) FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 2 \
         AND classid = {rows} AND objid <> {owner} \
         AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    )))?;
    Ok(others == 0)
}

/// MySQL has no shared locks. Whoever holds the rows' lock also holds one that names its owner.
fn lock_mysql(connection: &mut Connection, rows: i64, owner: i64, new: bool) -> Result<bool> {
    let (rows, owned_by) = (format!("'pitcher.{rows}'"), format!("'pitcher.{rows}.{owner}.'"));
    if new {
        connection.script(&format!("DO GET_LOCK(CONCAT({owned_by}, CONNECTION_ID()), 0)"))?;
    }
    let alone = connection.number(&sql!(format!(
        "SELECT CASE WHEN IS_USED_LOCK(CONCAT_WS('', {owned_by}, IS_USED_LOCK({rows}))) THEN 1 \
         ELSE GET_LOCK({rows}, 0) END"
    )))?;
    Ok(alone == 1)
}
