//! Ids, drawn from Spring Batch's counters so that the two programs can share tables.

use super::schema::Spring;
use super::{Repository, preflight};
use crate::db::{Connection, Dialect, sql};
use crate::error::Result;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Counter {
    Instance,
    Execution,
    Step,
}

/// An id from each of `counters`. They are drawn before their rows are written, so that
/// repeating a write is harmless.
pub(crate) fn next(repository: &Repository, counters: &[Counter]) -> Result<Vec<i64>> {
    // Every execution starts here, so none starts while a grant that was taken away is missing.
    preflight::check_writable(repository)?;
    let name = |counter: &Counter| match (counter, repository.schema.spring) {
        (Counter::Instance, Spring::Five) => "BATCH_JOB_SEQ",
        (Counter::Instance, Spring::Six) => "BATCH_JOB_INSTANCE_SEQ",
        (Counter::Execution, _) => "BATCH_JOB_EXECUTION_SEQ",
        (Counter::Step, _) => "BATCH_STEP_EXECUTION_SEQ",
    };
    let names = || counters.iter().map(name);
    let from_sequences = |connection: &mut Connection, next: &str| {
        let values: Vec<_> = names().map(|name| next.replace('?', name)).collect();
        let query = sql!(format!("SELECT {}", values.join(", ")));
        let ids = connection.first(&query, |row| {
            (0..values.len()).map(|place| row.int(place)).collect()
        })?;
        Ok(ids.unwrap_or_default())
    };
    repository.db.run(|connection| match connection.dialect() {
        Dialect::Postgres => from_sequences(connection, "nextval('?')"),
        Dialect::Mysql if repository.schema.has_sequences => {
            from_sequences(connection, "NEXT VALUE FOR ?")
        }
        Dialect::Mysql => names()
            .map(|name| from_mysql_table(connection, name))
            .collect(),
        Dialect::Sqlite => connection.transaction(repository.lease, |connection| {
            names()
                .map(|name| from_sqlite_table(connection, name))
                .collect()
        }),
    })
}

fn from_mysql_table(connection: &mut Connection, name: &str) -> Result<i64> {
    connection.execute(&sql!(format!(
        "UPDATE {name} SET ID = LAST_INSERT_ID(ID + 1)"
    )))?;
    connection.number(&sql!("SELECT LAST_INSERT_ID()"))
}

fn from_sqlite_table(connection: &mut Connection, name: &str) -> Result<i64> {
    let id = connection.number(&sql!(format!(
        "INSERT INTO {name} VALUES (NULL) RETURNING ID"
    )))?;
    connection.execute(&sql!(format!("DELETE FROM {name} WHERE ID < ?"), id))?;
    Ok(id)
}
