//! The dialect of SQLite. Each file implements the part of the same name.

mod access;
mod catalogue;
mod statements;
mod times;

use std::path::PathBuf;

pub(super) struct SqliteDialect {
    pub file: PathBuf,
}
