//! The part of a dialect that says what this user may write, and who else uses the table.

use super::catalogue::TableName;
use crate::db::{Connection, Database};
use crate::error::Result;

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

    /// Returns how the readers of a table lock its rows.
    fn locking(&self) -> Locking;

    /// Returns the statements that a user can run to make [`SessionDialect::listen`] hear of new
    /// rows.
    fn notify_trigger(&self, _table: &TableName) -> Option<String> {
        None
    }
}

pub(crate) enum Locking {
    /// Each reader takes a lock of its own. The value is that lock, not yet taken.
    Apart(Box<dyn ReaderLock>),
    /// One session on the server has the locks of all readers in a process.
    InSession(&'static dyn SessionDialect),
}

/// The hashes that name a [`ReaderLock`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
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

/// The statements with which a session takes locks on a server, and listens for new rows.
pub(crate) trait SessionDialect: Sync {
    /// Returns true if another owner is known to have the rows, without taking anything.
    fn has_other_owner(&self, _connection: &mut Connection, _name: LockName) -> Result<bool> {
        Ok(false)
    }

    /// Takes the lock, and returns whether no other owner has it. It must be released either way.
    fn take(&self, connection: &mut Connection, name: LockName) -> Result<bool>;

    /// Returns, for each lock that was taken, whether no other owner has it. It asks the server
    /// even if `names` is empty, to check that the connection is alive.
    fn verify(&self, connection: &mut Connection, names: &[LockName]) -> Result<Vec<bool>>;

    /// Releases the lock. Returns false if only the end of the connection can do that.
    fn release(&self, connection: &mut Connection, name: LockName) -> Result<bool>;

    /// Returns the channel on which the server tells of new rows in `table`, if it can.
    fn channel_of(&self, _table: &TableName) -> Option<String> {
        None
    }

    fn listen(&self, _connection: &mut Connection, _channel: &str) -> Result<()> {
        Ok(())
    }
}
