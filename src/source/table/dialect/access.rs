//! The part of a dialect that says what this user may write, and who else uses the table.

use std::time::Duration;

use super::catalogue::TableName;
use crate::db::{Connection, Database};
use crate::error::Result;
use crate::stop::Stop;

/// The statement that removes a row from the waiting ones.
#[derive(Clone, Copy)]
pub(crate) enum RemovalKind {
    Delete,
    Update,
}

impl RemovalKind {
    pub fn verb(self) -> &'static str {
        match self {
            Self::Delete => "DELETE",
            Self::Update => "UPDATE",
        }
    }
}

/// The conditions, in brackets, for the rows that row security lets this user reach. Each is `None`
/// if it allows no row.
pub(crate) struct RowSecurity {
    pub readable: Option<String>,
    pub removable: Option<String>,
}

/// The rows that row security lets this user remove.
pub(crate) struct RemovableRows {
    pub condition: String,
    pub kind: RemovalKind,
}

pub(crate) trait Access {
    /// Returns whether the database takes no writes from this user, whatever the grants say.
    fn is_read_only(&self, db: &Database) -> Result<bool>;

    /// Returns what to tell a user whose database is read-only.
    fn read_only_fix(&self) -> &'static str {
        "Name the primary server, and a user who may write to it"
    }

    /// Returns what row security allows in `table`, or `None` if it does not apply to this user.
    fn row_security(
        &self,
        _connection: &mut Connection,
        _table: &TableName,
        _kind: RemovalKind,
    ) -> Result<Option<RowSecurity>> {
        Ok(None)
    }

    /// Returns text that is the same for one database, by whatever address it is reached, and is
    /// different for a copy of it.
    fn database_identity(&self, connection: &mut Connection) -> Result<String>;

    /// Returns a lock that has not been taken yet.
    fn reader_lock(&self) -> Box<dyn ReaderLock>;

    /// Returns the statements that a user can run to make [`Self::listen`] hear of new rows.
    fn notify_trigger(&self, _table: &TableName) -> Option<String> {
        None
    }

    /// Calls `arrived` whenever rows may have arrived in `table`, until `stop`. It returns at once
    /// if the database cannot tell.
    fn listen(&self, _db: &Database, _table: &TableName, _arrived: &dyn Fn(), _stop: &Stop) {}
}

/// The hashes that name a [`ReaderLock`].
#[derive(Clone, Copy)]
pub(crate) struct LockName {
    pub rows: i64,
    pub owner: i64,
}

/// A lock on some rows, which any number of processes with the same owner may have at once. It is
/// released when it is dropped.
pub(crate) trait ReaderLock: Send {
    /// Takes the lock, or checks that this still has it. Returns false if another owner has it.
    fn renew(&mut self, db: &Database, name: LockName) -> Result<bool>;
}

/// A [`ReaderLock`] on a server, which lasts as long as the connection that took it.
pub(super) struct SessionLock {
    pub connection: Option<Connection>,
    /// Takes the lock on a new connection, and returns whether no other owner has it.
    pub take: fn(&mut Connection, LockName) -> Result<bool>,
    /// Returns whether the connection that took the lock still has it.
    pub verify: fn(&mut Connection, LockName) -> Result<bool>,
}

impl ReaderLock for SessionLock {
    fn renew(&mut self, db: &Database, name: LockName) -> Result<bool> {
        if let Some(connection) = &mut self.connection
            && (self.verify)(connection, name).unwrap_or(false)
        {
            return Ok(true);
        }
        // The old connection is closed first, so that it keeps no lock.
        self.connection = None;
        // The pooled connection is not used, but `run` is what waits out an outage.
        self.connection = db.run(|_| {
            let mut connection = db.dedicated()?;
            let is_taken = (self.take)(&mut connection, name)?;
            connection.shorten_deadline(Duration::from_secs(2));
            Ok(is_taken.then_some(connection))
        })?;
        Ok(self.connection.is_some())
    }
}
