//! Notices a second reader of the same rows that uses another repository, and so another lease.
//!
//! Each master takes a lock in the source database that names both the rows and their owner. Locks
//! of the same owner never conflict, so a frozen master does not block its successor.

use md5::{Digest, Md5};
use parking_lot::Mutex;

use super::dialect::{LockName, Locking, ReaderLock, SessionDialect};
use super::session::{SessionLock, SourceSession};
use crate::db::Database;
use crate::error::{Error, Result};

pub(crate) struct Claim {
    lock: Mutex<Box<dyn ReaderLock>>,
}

impl Claim {
    pub fn new(locking: Locking) -> Self {
        let lock = match locking {
            Locking::Apart(lock) => lock,
            Locking::InSession(dialect) => Box::new(ServerLock {
                dialect,
                lock: None,
            }),
        };
        Self {
            lock: Mutex::new(lock),
        }
    }

    /// Takes or keeps the lock for `owner`, and fails if another owner has it. `rows` is text that
    /// is the same for all readers of the same rows of `table`.
    pub fn renew(&self, db: &Database, table: &str, rows: &str, owner: &str) -> Result<()> {
        let name = LockName {
            rows: hash(rows),
            owner: hash(owner),
        };
        if self.lock.lock().renew(db, name)? {
            return Ok(());
        }
        Err(Error::Usage(format!(
            "another pitcher reads `{table}` with a different repository or job name, so every row \
             would be sent twice. Give both the same [repository] url and job name, or stop the other"
        )))
    }
}

/// A [`ReaderLock`] on a database server. The process's one session for that URL holds it.
struct ServerLock {
    dialect: &'static dyn SessionDialect,
    lock: Option<SessionLock>,
}

impl ReaderLock for ServerLock {
    fn renew(&mut self, db: &Database, name: LockName) -> Result<bool> {
        let lock = match self.lock.take() {
            Some(lock) => lock,
            None => SourceSession::of(db.url()).lock(db, self.dialect, name)?,
        };
        let is_held = db.wait_out(|| lock.is_held())?;
        self.lock = is_held.then_some(lock);
        Ok(is_held)
    }
}

/// Returns a hash of 31 bits, which fits a signed 32-bit lock id. It must stay the same between
/// releases, or they would not notice each other.
fn hash(text: &str) -> i64 {
    let digest = Md5::digest(text);
    (u32::from_le_bytes([digest[0], digest[1], digest[2], digest[3]]) >> 1).into()
}
