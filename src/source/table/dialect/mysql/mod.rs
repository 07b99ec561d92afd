//! The dialect of MySQL and MariaDB. Each file implements the part of the same name.

mod access;
mod catalogue;
mod statements;
mod times;

pub(super) struct MysqlDialect;
