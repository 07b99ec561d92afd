//! Connections and dialects: one blocking interface to SQLite, PostgreSQL and MySQL.
//!
//! diesel runs every statement and r2d2 keeps the connections. The server drivers are pure Rust
//! and asynchronous inside, which is what gives each statement a deadline.

mod bulk;
mod connection;
mod database;
mod error_text;
mod errors;
mod mysql;
mod mysql_errors;
mod named;
mod postgres;
mod row;
mod sql;
mod sqlite;
mod sqlite_code;
mod trial;
pub(crate) mod url;

pub(crate) use bulk::{Bulk, Values};
pub(crate) use connection::{Connection, Role};
pub(crate) use database::Database;
pub(crate) use errors::BAD_VALUE;
pub(crate) use named::split_named;
pub(crate) use row::{Cell, Record};
pub(crate) use sql::{Sql, Value, sql};
pub(crate) use trial::{Objection, ObjectionKind, Trial, is_about_rows, words};
pub(crate) use url::{DatabaseUrl, Dialect};
