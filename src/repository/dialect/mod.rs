//! What the repository needs from a database, beyond what any connection offers.
//!
//! Each database implements [`RepositoryDialect`] in a file of its own. A database that only serves
//! sources and steps needs none.

mod interface;
mod mysql;
mod needs;
mod postgres;
mod sqlite;

pub(crate) use interface::Flavour;
pub(super) use interface::RepositoryDialect;
pub(super) use needs::Need;

use crate::db::Dialect;

/// Returns the implementation for `dialect`. This is the only place in the repository that chooses.
pub(super) fn of(dialect: Dialect) -> &'static dyn RepositoryDialect {
    match dialect {
        Dialect::Sqlite => &sqlite::SqliteRepository,
        Dialect::Postgres => &postgres::PostgresRepository,
        Dialect::Mysql => &mysql::MysqlRepository,
    }
}
