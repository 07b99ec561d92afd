//! SQLite, through diesel's own driver.

mod connect;
mod driver;
mod error_code;
mod values;

pub(super) use driver::{SqliteDriver, SqliteSyntax};
