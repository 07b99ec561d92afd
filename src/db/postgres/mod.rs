//! PostgreSQL, through diesel-async.

mod connect;
mod driver;
mod values;

pub(super) use driver::{PostgresDriver, PostgresSyntax};
