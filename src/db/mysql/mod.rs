//! MySQL and MariaDB, through diesel-async.

mod connect;
mod driver;
mod errors;
mod server;
mod values;

pub(super) use driver::{MysqlDriver, MysqlSyntax};
