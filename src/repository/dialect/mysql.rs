//! The repository on MySQL and MariaDB.

use std::time::Duration;

use chrono::NaiveDateTime;

use super::interface::{Flavour, RepositoryDialect, ids_from_sequences};
use super::needs::{Need, read_only, require_grants};
use crate::db::{Connection, Sql, Value, row_struct, sql};
use crate::error::{Error, Result};

/// A row of 8 MiB is queued in one statement with its neighbours and the messages that it makes.
const SMALLEST_PACKET_LIMIT: u64 = 16 << 20;

pub(super) struct MysqlRepository;

impl RepositoryDialect for MysqlRepository {
    fn migrations(&self) -> &'static [&'static str] {
        &[
            include_str!("../../../migrations/mysql/0001_queue_and_results.sql"),
            include_str!("../../../migrations/mysql/0002_brake_and_replay_limits.sql"),
        ]
    }

    fn spring_batch_script(&self, flavour: Flavour) -> String {
        let tables = include_str!("../../../migrations/mysql/spring_batch.sql");
        let counters = if flavour == Flavour::Mariadb {
            include_str!("../../../migrations/mysql/counters_mariadb.sql")
        } else {
            include_str!("../../../migrations/mysql/counters_mysql.sql")
        };
        [tables, counters].concat()
    }

    fn flavour(&self, connection: &mut Connection) -> Result<Flavour> {
        let is_mariadb = connection.number(&sql!("SELECT VERSION() LIKE '%MariaDB%'"))? == 1;
        Ok(if is_mariadb {
            Flavour::Mariadb
        } else {
            Flavour::Mysql
        })
    }

    fn catalogue_query(&self, names: &str) -> String {
        format!(
            "SELECT lower(TABLE_NAME) AS name, TABLE_TYPE AS kind FROM information_schema.TABLES \
             WHERE TABLE_SCHEMA = DATABASE() AND lower(TABLE_NAME) IN {names}"
        )
    }

    fn with_migration_lock(
        &self,
        connection: &mut Connection,
        work: &mut dyn FnMut(&mut Connection) -> Result<()>,
    ) -> Result<()> {
        const LOCK_NAME: &str = "CONCAT('pitcher_schema.', LEFT(DATABASE(), 45))";
        while connection.number(&sql!(format!("SELECT GET_LOCK({LOCK_NAME}, 5)")))? != 1 {
            log::info!("waiting for another node to finish creating the tables");
        }
        let result = work(connection);
        let released = connection.script(&format!("DO RELEASE_LOCK({LOCK_NAME})"));
        result.and(released)
    }

    fn next_ids(
        &self,
        connection: &mut Connection,
        counters: &[&str],
        has_sequences: bool,
        _idle_limit: Duration,
    ) -> Result<Vec<i64>> {
        if has_sequences {
            return ids_from_sequences(connection, counters, |name| {
                format!("NEXT VALUE FOR {name}")
            });
        }
        counters
            .iter()
            .map(|name| id_from_table(connection, name))
            .collect()
    }

    fn counter_need(&self, counter: &'static str, has_sequences: bool) -> Need {
        if !has_sequences {
            return Need::of_counter_table(counter);
        }
        Need {
            object: counter,
            privilege: "SELECT, INSERT",
            statement: format!("SELECT NEXT VALUE FOR {counter}"),
        }
    }

    fn check_needs(&self, connection: &mut Connection, needs: &[Need]) -> Result<()> {
        check_variables(connection)?;
        // The catalogue does not show what a role grants, but preparing a statement checks every
        // privilege.
        let cause = match prepare_all(connection, needs) {
            Err(Error::Failed(cause)) => cause,
            other => return other,
        };
        // The server names only the first statement that it refuses, and a DBA wants the whole
        // list.
        let mut refused = Vec::new();
        for need in needs {
            match prepare_all(connection, std::slice::from_ref(need)) {
                Err(Error::Failed(_)) => refused.push(need),
                other => other?,
            }
        }
        require_grants(&refused)
            .map_err(|error| Error::Usage(format!("{error}. The server said: {cause}")))
    }

    fn lock_existing_lease(&self) -> &'static str {
        "ON DUPLICATE KEY UPDATE epoch = epoch"
    }

    fn share_lock(&self) -> &'static str {
        "LOCK IN SHARE MODE"
    }

    fn share_lock_unless_locked(&self, connection: &mut Connection) -> Result<&'static str> {
        // Only MySQL from 8.0 on reads the first comment, and only MariaDB from 10.6 on the second.
        Ok(
            match connection.number(&sql!("SELECT 0 /*!80001 + 1 */"))? {
                1 => "FOR SHARE SKIP LOCKED",
                _ => "LOCK IN SHARE MODE /*M!100600 SKIP LOCKED */",
            },
        )
    }

    fn update_lock_unless_locked(&self) -> &'static str {
        "FOR UPDATE /*!80001 SKIP LOCKED */ /*M!100600 SKIP LOCKED */"
    }

    fn delete_limited(&self, _table: &str, _key: &str, rows: &Sql<'_>) -> Sql<'static> {
        let mut delete = Sql::raw("DELETE FROM ");
        delete.append(rows);
        delete.into_owned()
    }

    fn newest_of_job<'a>(&self, job: &'a str, id: &str) -> Sql<'a> {
        sql!(format!("JOB_NAME = ? ORDER BY {id} DESC"), job)
    }

    fn integer_division(&self) -> &'static str {
        "DIV"
    }

    fn time_value(&self, time: NaiveDateTime) -> Value<'static> {
        Value::WallClock(time.and_utc().timestamp_micros())
    }
}

fn id_from_table(connection: &mut Connection, name: &str) -> Result<i64> {
    connection.execute(&sql!(format!(
        "UPDATE {name} SET ID = LAST_INSERT_ID(ID + 1)"
    )))?;
    connection.number(&sql!("SELECT LAST_INSERT_ID()"))
}

row_struct! {
    struct VariableRow {
        variable_name: String,
        value: String,
    }
}

/// Fails if the session is read-only, or if the server would refuse a large row.
fn check_variables(connection: &mut Connection) -> Result<()> {
    // MariaDB before 11.1 knows `transaction_read_only` by the other name.
    let query = sql!(
        "SHOW VARIABLES WHERE Variable_name IN ('max_allowed_packet', 'transaction_read_only', 'tx_read_only')"
    );
    for VariableRow {
        variable_name,
        value,
    } in connection.rows(&query)?
    {
        if value == "ON" {
            return Err(read_only(&variable_name));
        }
        if value
            .parse()
            .is_ok_and(|bytes: u64| bytes < SMALLEST_PACKET_LIMIT)
        {
            return Err(Error::Usage(format!(
                "max_allowed_packet is {value} bytes, which is too small to queue a row of 8 MiB with its \
                 messages. Set it to 16M or more"
            )));
        }
    }
    Ok(())
}

fn prepare_all(connection: &mut Connection, needs: &[Need]) -> Result<()> {
    let prepare = |need: &Need| format!("PREPARE pitcher_trial FROM '{}'; ", need.statement);
    connection.script(
        &(needs.iter().map(prepare).collect::<String>() + "DEALLOCATE PREPARE pitcher_trial"),
    )
}
