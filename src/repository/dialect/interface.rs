//! The trait that each database implements for the repository, and SQL that several of them share.

use std::time::Duration;

use chrono::NaiveDateTime;

use super::needs::Need;
use crate::db::{Connection, FromCell, Sql, Value};
use crate::error::Result;

/// The server ends a migration's transaction if its process is silent for this long.
pub(super) const MIGRATION_IDLE_LIMIT: Duration = Duration::from_secs(30);

/// A database product, as `pitcher schema` names it. MariaDB differs from MySQL in having
/// sequences.
#[derive(Debug, Clone, Copy, PartialEq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Flavour {
    Sqlite,
    Postgres,
    Mysql,
    Mariadb,
}

pub(in crate::repository) trait RepositoryDialect {
    /// Returns pitcher's migrations in order. MySQL cannot roll DDL back, so each must be safe to
    /// run again.
    fn migrations(&self) -> &'static [&'static str];

    /// Returns the script that creates Spring Batch's tables and counters.
    fn spring_batch_script(&self, flavour: Flavour) -> String;

    /// Returns which product the server is.
    fn flavour(&self, connection: &mut Connection) -> Result<Flavour>;

    /// Returns a query for the lower-case `name` and the `kind` of each table or sequence in
    /// `names`, which is a list in SQL. Only a sequence's kind starts with `S`.
    fn catalogue_query(&self, names: &str) -> String;

    /// Runs `work` under a lock that keeps nodes that start together from migrating together.
    fn with_migration_lock(
        &self,
        connection: &mut Connection,
        work: &mut dyn FnMut(&mut Connection) -> Result<()>,
    ) -> Result<()>;

    /// Draws one id from each of `counters`.
    fn next_ids(
        &self,
        connection: &mut Connection,
        counters: &[&str],
        has_sequences: bool,
        idle_limit: Duration,
    ) -> Result<Vec<i64>>;

    /// Returns the privilege that drawing an id from `counter` needs.
    fn counter_need(&self, counter: &'static str, has_sequences: bool) -> Need;

    /// Fails with advice if the user lacks one of `needs`, or the database cannot be written to.
    fn check_needs(&self, connection: &mut Connection, needs: &[Need]) -> Result<()>;

    /// Returns the clause that makes an INSERT into `pitcher_lease` lock the row if it exists.
    fn lock_existing_lease(&self) -> &'static str;

    /// Returns the clause that makes a SELECT take a shared lock on its rows.
    fn share_lock(&self) -> &'static str;

    /// Works like [`Self::share_lock`], and leaves out the rows that it would have to wait for.
    fn share_lock_unless_locked(&self, connection: &mut Connection) -> Result<&'static str>;

    /// Returns the clause that makes a SELECT lock its rows for an update, and leave out those that
    /// it would have to wait for.
    fn update_lock_unless_locked(&self) -> &'static str;

    /// Returns a DELETE of `rows`, which is `table` followed by a WHERE clause and a LIMIT. `key`
    /// lists the columns of the table's primary key.
    fn delete_limited(&self, table: &str, key: &str, rows: &Sql<'_>) -> Sql<'static>;

    /// Returns the end of a query that picks `job` by `JOB_NAME` and sorts by `id`, the highest
    /// first. It is spelled so that the planner uses the index on name and id.
    fn newest_of_job<'a>(&self, job: &'a str, id: &str) -> Sql<'a>;

    /// Returns the operator that divides two integers and drops the remainder.
    fn integer_division(&self) -> &'static str;

    /// Returns a local time in the form that Spring Batch stores it.
    fn time_value(&self, time: NaiveDateTime) -> Value<'static>;
}

/// Draws from every sequence in one query. `next_value` returns the expression for one of them.
pub(super) fn ids_from_sequences(
    connection: &mut Connection,
    counters: &[&str],
    next_value: fn(&str) -> String,
) -> Result<Vec<i64>> {
    let mut names = Vec::new();
    let mut columns = Vec::new();
    for (position, counter) in counters.iter().enumerate() {
        let name = format!("id{position}");
        columns.push(format!("{} AS {name}", next_value(counter)));
        names.push(name);
    }
    let query = Sql::raw(format!("SELECT {}", columns.join(", ")));
    let mut rows = connection.all_by_name(&query, |row| {
        names.iter().map(|name| i64::by_name(row, name)).collect()
    })?;
    Ok(rows.pop().unwrap_or_default())
}

/// Implements [`RepositoryDialect::delete_limited`] for a database whose DELETE takes no LIMIT.
pub(super) fn delete_through_subquery(table: &str, key: &str, rows: &Sql<'_>) -> Sql<'static> {
    let mut delete = Sql::raw(format!(
        "DELETE FROM {table} WHERE ({key}) IN (SELECT {key} FROM "
    ));
    delete.append(rows).push(")");
    delete.into_owned()
}
