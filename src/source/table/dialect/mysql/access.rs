//! MySQL's read-only modes and named locks.
//!
//! MySQL has no shared locks. So one master takes the lock that is named after the rows, and every
//! master takes a second lock, named after its owner and its connection. The second lock of the
//! connection that has the first tells the others who the owner is.

use super::MysqlDialect;
use crate::db::{Connection, Database, Sql};
use crate::error::Result;
use crate::source::table::dialect::access::{Access, LockName, Locking, SessionDialect};

impl Access for MysqlDialect {
    /// This does not ask for `read_only`, because such a server is refused when pitcher connects.
    fn is_read_only(&self, db: &Database) -> Result<bool> {
        let query = Sql::raw(
            "SHOW VARIABLES WHERE Value <> 'OFF' AND Variable_name IN \
             ('innodb_read_only', 'tx_read_only', 'transaction_read_only')",
        );
        let first_that_is_on = db.run(|connection| connection.first(&query, |_| Ok(())))?;
        Ok(first_that_is_on.is_some())
    }

    /// A copy of a server has the same names and ids, but did not start at the same moment. The
    /// upper bits of UUID_SHORT are the server's id and the time of its start.
    fn database_identity(&self, connection: &mut Connection) -> Result<String> {
        let query =
            Sql::raw("SELECT CONCAT_WS(' ', @@hostname, @@port, @@datadir, UUID_SHORT() >> 24)");
        let identity = connection.first(&query, |record| Ok(record.text(0)))?;
        Ok(identity.unwrap_or_default())
    }

    fn locking(&self) -> Locking {
        Locking::InSession(&Self)
    }
}

impl SessionDialect for MysqlDialect {
    fn take(&self, connection: &mut Connection, name: LockName) -> Result<bool> {
        connection.script(&format!("DO GET_LOCK({}, 0)", own_lock(name)))?;
        Ok(self.verify(connection, &[name])? == [true])
    }

    fn verify(&self, connection: &mut Connection, names: &[LockName]) -> Result<Vec<bool>> {
        let answers = names
            .iter()
            .map(|name| format!(", {}", share_or_take_rows_lock(*name)));
        let query = Sql::raw(format!("SELECT CONCAT(''{})", String::from_iter(answers)));
        let digits = connection.first(&query, |record| Ok(record.text(0)))?;
        Ok(Vec::from_iter(
            digits.unwrap_or_default().chars().map(|digit| digit == '1'),
        ))
    }

    fn release(&self, connection: &mut Connection, name: LockName) -> Result<bool> {
        let (rows, own) = (rows_lock(name), own_lock(name));
        connection.script(&format!("DO RELEASE_LOCK({rows}), RELEASE_LOCK({own})"))?;
        Ok(true)
    }
}

fn rows_lock(name: LockName) -> String {
    format!("'pitcher.{}'", name.rows)
}

/// Returns the SQL string that the name of an owner's lock begins with. A connection's id ends it.
fn owner_lock_prefix(name: LockName) -> String {
    format!("'pitcher.{}.{}.'", name.rows, name.owner)
}

fn own_lock(name: LockName) -> String {
    format!("CONCAT({}, CONNECTION_ID())", owner_lock_prefix(name))
}

/// Returns an expression that is 1 if a master with this owner has the lock on the rows, and else
/// 0. It takes the lock if it is free.
fn share_or_take_rows_lock(name: LockName) -> String {
    let (prefix, rows) = (owner_lock_prefix(name), rows_lock(name));
    format!(
        "CASE WHEN IS_USED_LOCK(CONCAT_WS('', {prefix}, IS_USED_LOCK({rows}))) THEN 1 \
         ELSE COALESCE(GET_LOCK({rows}, 0), 0) END"
    )
}
