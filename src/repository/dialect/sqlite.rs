//! The repository on SQLite.

use std::time::Duration;

use chrono::{Local, NaiveDateTime};

use super::interface::{Flavour, MIGRATION_IDLE_LIMIT, RepositoryDialect, delete_through_subquery};
use super::needs::{CANNOT_RECORD, Need, RESTORE};
use crate::db::{Connection, Sql, Value, sql};
use crate::error::Result;

pub(super) struct SqliteRepository;

impl RepositoryDialect for SqliteRepository {
    fn migrations(&self) -> &'static [&'static str] {
        &[
            include_str!("../../../migrations/sqlite/0001_queue_and_results.sql"),
            include_str!("../../../migrations/sqlite/0002_brake_and_replay_limits.sql"),
        ]
    }

    fn spring_batch_script(&self, _: Flavour) -> String {
        include_str!("../../../migrations/sqlite/spring_batch.sql").to_owned()
    }

    fn flavour(&self, _: &mut Connection) -> Result<Flavour> {
        Ok(Flavour::Sqlite)
    }

    fn catalogue_query(&self, names: &str) -> String {
        format!(
            "SELECT lower(name) AS name, type AS kind FROM sqlite_schema WHERE lower(name) IN {names}"
        )
    }

    fn with_migration_lock(
        &self,
        connection: &mut Connection,
        work: &mut dyn FnMut(&mut Connection) -> Result<()>,
    ) -> Result<()> {
        // A transaction locks the whole file.
        connection.transaction(MIGRATION_IDLE_LIMIT, work)
    }

    fn next_ids(
        &self,
        connection: &mut Connection,
        counters: &[&str],
        _has_sequences: bool,
        idle_limit: Duration,
    ) -> Result<Vec<i64>> {
        connection.transaction(idle_limit, |connection| {
            counters
                .iter()
                .map(|name| id_from_table(connection, name))
                .collect()
        })
    }

    fn counter_need(&self, counter: &'static str, _has_sequences: bool) -> Need {
        Need::of_counter_table(counter)
    }

    fn check_needs(&self, connection: &mut Connection, needs: &[Need]) -> Result<()> {
        // SQLite has no grants. A read finds each table, and one write that matches no row tries
        // the file.
        let reads = needs
            .iter()
            .filter(|need| need.privilege.starts_with("SELECT"));
        let reads: Vec<_> = reads
            .map(|need| format!("SELECT 1 FROM {} WHERE 0", need.object))
            .collect();
        connection
            .script(&reads.join(";"))
            .map_err(|error| error.caused_by_setting(&"a table is missing", RESTORE))?;
        connection
            .script("DELETE FROM pitcher_lease WHERE 0")
            .map_err(|error| {
                let hint =
                    "Let this user write to the file, its -wal and -shm files, and their folder";
                error.caused_by_setting(&CANNOT_RECORD, hint)
            })
    }

    fn lock_existing_lease(&self) -> &'static str {
        "ON CONFLICT (job_name) DO UPDATE SET epoch = pitcher_lease.epoch"
    }

    fn share_lock(&self) -> &'static str {
        // A transaction has locked the whole file already.
        ""
    }

    fn share_lock_unless_locked(&self, _: &mut Connection) -> Result<&'static str> {
        Ok("")
    }

    fn update_lock_unless_locked(&self) -> &'static str {
        ""
    }

    fn delete_limited(&self, table: &str, key: &str, rows: &Sql<'_>) -> Sql<'static> {
        delete_through_subquery(table, key, rows)
    }

    fn newest_of_job<'a>(&self, job: &'a str, id: &str) -> Sql<'a> {
        sql!(format!("JOB_NAME = ? ORDER BY {id} DESC"), job)
    }

    fn integer_division(&self) -> &'static str {
        "/"
    }

    fn time_value(&self, time: NaiveDateTime) -> Value<'static> {
        // Spring Batch's driver for SQLite keeps times as milliseconds since 1970.
        let time = time.and_local_timezone(Local).earliest();
        time.map(|time| time.timestamp_millis()).into()
    }
}

fn id_from_table(connection: &mut Connection, name: &str) -> Result<i64> {
    let id = connection.number(&sql!(format!(
        "INSERT INTO {name} (ID) VALUES (NULL) RETURNING ID"
    )))?;
    connection.execute(&sql!(format!("DELETE FROM {name} WHERE ID < ?"), id))?;
    Ok(id)
}
