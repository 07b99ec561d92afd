//! SQLite has no server, so the file system answers these questions.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use super::SqliteDialect;
use crate::db::{Connection, Database};
use crate::error::{Error, Result};
use crate::source::table::dialect::access::{Access, LockName, Locking, ReaderLock};

impl Access for SqliteDialect {
    /// This does not open the file, because closing it would drop SQLite's locks on it.
    fn is_read_only(&self, _db: &Database) -> Result<bool> {
        let file = self.file.canonicalize()?;
        let can_write = |path: &Path| access(path, AccessFlags::W_OK).is_ok();
        // A write needs a journal beside the file, which is either there already or has to be made.
        let has_journal = ["-wal", "-journal"]
            .iter()
            .any(|suffix| can_write(format!("{}{suffix}", file.display()).as_ref()));
        let can_journal = has_journal || file.parent().is_some_and(can_write);
        Ok(!(can_write(&file) && can_journal))
    }

    fn read_only_fix(&self) -> &'static str {
        "Let this user write the file and its folder"
    }

    fn database_identity(&self, _connection: &mut Connection) -> Result<String> {
        let metadata = fs::metadata(&self.file)?;
        Ok(format!("{} {}", metadata.dev(), metadata.ino()))
    }

    fn locking(&self) -> Locking {
        Locking::Apart(Box::new(FileLock {
            database: self.file.clone(),
            locked: None,
        }))
    }
}

/// A lock on a file beside the database.
///
/// Whoever finds the file unlocked writes its owner there. Each master with that owner then shares
/// the lock.
struct FileLock {
    database: PathBuf,
    locked: Option<File>,
}

impl ReaderLock for FileLock {
    fn renew(&mut self, _db: &Database, name: LockName) -> Result<bool> {
        if self.locked.is_none() {
            self.locked = lock_file(&self.database, name).map_err(|error| {
                Error::Failed(format!(
                    "cannot lock a file beside {}: {error}. Let this user write there",
                    self.database.display()
                ))
            })?;
        }
        Ok(self.locked.is_some())
    }
}

/// Returns the locked file, or `None` if another owner has it.
fn lock_file(database: &Path, name: LockName) -> io::Result<Option<File>> {
    let mut path = database.canonicalize()?.into_os_string();
    path.push(format!("-pitcher-{}.lock", name.rows));
    let mut file = File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(&path)?;
    // Any user who may write the database may have to take this lock next. Only the file's creator
    // can allow that, so the call may fail for the others.
    let _ = file.set_permissions(database.metadata()?.permissions());
    if file.try_lock().is_ok() {
        file.set_len(0)?;
        write!(file, "{}", name.owner)?;
    }
    file.lock_shared()?;
    let is_same_owner = fs::read_to_string(&path)? == name.owner.to_string();
    Ok(is_same_owner.then_some(file))
}
