//! MySQL's read-only modes and named locks.
//!
//! MySQL has no shared locks. So one master takes the lock that is named after the rows, and every
//! master takes a second lock, named after its owner and its connection. The second lock of the
//! connection that has the first tells the others who the owner is.

use super::MysqlDialect;
use crate::db::{Connection, Database, Sql};
use crate::error::Result;
use crate::source::table::dialect::access::{Access, LockName, ReaderLock, SessionLock};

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

    fn reader_lock(&self) -> Box<dyn ReaderLock> {
        Box::new(SessionLock {
            connection: None,
            take: take_locks,
            verify: share_or_take_rows_lock,
        })
    }
}

/// Returns the SQL string that the name of an owner's lock begins with. A connection's id ends it.
fn owner_lock_prefix(name: LockName) -> String {
    format!("'pitcher.{}.{}.'", name.rows, name.owner)
}

fn take_locks(connection: &mut Connection, name: LockName) -> Result<bool> {
    let prefix = owner_lock_prefix(name);
    connection.script(&format!(
        "DO GET_LOCK(CONCAT({prefix}, CONNECTION_ID()), 0)"
    ))?;
    share_or_take_rows_lock(connection, name)
}

/// Returns whether a master with this owner has the lock on the rows. It takes the lock if it is
/// free.
fn share_or_take_rows_lock(connection: &mut Connection, name: LockName) -> Result<bool> {
    let prefix = owner_lock_prefix(name);
    let rows_lock = format!("'pitcher.{}'", name.rows);
    let query = Sql::raw(format!(
        "SELECT CASE WHEN IS_USED_LOCK(CONCAT_WS('', {prefix}, IS_USED_LOCK({rows_lock}))) THEN 1 \
         ELSE GET_LOCK({rows_lock}, 0) END"
    ));
    Ok(connection.number(&query)? == 1)
}
