//! Creating and upgrading the tables, and finding out which Spring Batch made them.

use std::time::Duration;

use uuid::Uuid;

use crate::db::{Connection, Dialect, sql};
use crate::error::{Error, Result};

/// Spring Batch 5 and 6 differ in their job keys and in the name of one counter.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Spring {
    Five,
    Six,
}

#[derive(Debug, Clone)]
pub(super) struct Schema {
    pub spring: Spring,
    /// On MySQL the counters are tables. On MariaDB they may be either.
    pub has_sequences: bool,
    pub repository_id: String,
    /// Whether this process has just created pitcher's tables.
    pub is_new: bool,
}

macro_rules! script {
    ($dialect:expr, $file:literal) => {
        match $dialect {
            Dialect::Sqlite => include_str!(concat!("../../migrations/sqlite/", $file)),
            Dialect::Postgres => include_str!(concat!("../../migrations/postgres/", $file)),
            Dialect::Mysql => include_str!(concat!("../../migrations/mysql/", $file)),
        }
    };
}

/// In order. MySQL cannot roll DDL back, so each must be safe to run again.
fn migrations(dialect: Dialect) -> [&'static str; 2] {
    [
        script!(dialect, "0001_queue_and_results.sql"),
        script!(dialect, "0002_brake_and_replay_limits.sql"),
    ]
}

/// MariaDB differs from MySQL in having sequences.
#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub(crate) enum Flavour {
    Sqlite,
    Postgres,
    Mysql,
    Mariadb,
}

fn spring_batch(flavour: Flavour) -> (Dialect, String) {
    let (dialect, counters) = match flavour {
        Flavour::Sqlite => (Dialect::Sqlite, ""),
        Flavour::Postgres => (Dialect::Postgres, ""),
        Flavour::Mysql => (
            Dialect::Mysql,
            include_str!("../../migrations/mysql/counters_mysql.sql"),
        ),
        Flavour::Mariadb => (
            Dialect::Mysql,
            include_str!("../../migrations/mysql/counters_mariadb.sql"),
        ),
    };
    (
        dialect,
        [script!(dialect, "spring_batch.sql"), counters].concat(),
    )
}

/// The script that makes a new repository.
pub(crate) fn ddl(flavour: Flavour) -> String {
    let (dialect, spring_batch) = spring_batch(flavour);
    let (own, id) = (migrations(dialect), Uuid::new_v4());
    format!(
        "{spring_batch}\n{}\nINSERT INTO pitcher_schema VALUES ({}, '{id}');",
        own.join("\n"),
        own.len()
    )
}

/// The script that brings a repository of `version` up to date.
pub(crate) fn upgrade_ddl(flavour: Flavour, version: usize) -> Result<String> {
    let own = migrations(spring_batch(flavour).0);
    let latest = own.len();
    if !(1..latest).contains(&version) {
        return Err(Error::Usage(format!(
            "--from takes a version from 1 to {}",
            latest - 1
        )));
    }
    Ok(format!(
        "{}\nUPDATE pitcher_schema SET version = {latest};",
        own[version..].join("\n")
    ))
}

pub(super) fn prepare(connection: &mut Connection, may_migrate: bool) -> Result<Schema> {
    let latest = migrations(connection.dialect()).len();
    let mut found = Found::read(connection)?;
    let mut is_new = false;
    if found.version < latest {
        if !may_migrate {
            let (state, option) = match found.version {
                0 => ("it lacks pitcher's tables".to_owned(), String::new()),
                version => (
                    format!("its tables are of version {version}"),
                    format!(" --from {version}"),
                ),
            };
            return Err(Error::Usage(format!(
                "{state}, and `migrate` is false. Run the script that `pitcher schema DATABASE{option}` prints"
            )));
        }
        found = under_lock(connection, |connection| {
            // Another node may have done the work while this one waited for the lock.
            let found = Found::read(connection)?;
            is_new = found.version == 0;
            migrate(connection, &found)?;
            Found::read(connection)
        })?;
    }
    if found.version > latest {
        return Err(Error::Usage(format!(
            "its tables are of version {}, and this pitcher knows only {latest}. Upgrade pitcher",
            found.version
        )));
    }
    let five = found.has("batch_job_seq") && !found.has("batch_job_instance_seq");
    let is_sequence = |(_, kind): &(String, String)| kind.starts_with('S');
    Ok(Schema {
        spring: if five { Spring::Five } else { Spring::Six },
        has_sequences: found.objects.iter().any(is_sequence),
        repository_id: found.repository_id,
        is_new,
    })
}

#[derive(Default)]
struct Found {
    /// The lower-case name and the kind of each telling table or sequence.
    objects: Vec<(String, String)>,
    version: usize,
    repository_id: String,
}

impl Found {
    fn read(connection: &mut Connection) -> Result<Self> {
        const NAMES: &str = "('pitcher_schema', 'batch_job_seq', 'batch_job_instance_seq', \
                             'batch_step_execution_seq')";
        let query = match connection.dialect() {
            Dialect::Sqlite => "SELECT lower(name), type FROM sqlite_schema WHERE lower(name) IN",
            Dialect::Postgres => {
                "SELECT relname::text, relkind::text FROM pg_class \
                 WHERE pg_table_is_visible(oid) AND relname IN"
            }
            Dialect::Mysql => {
                "SELECT lower(TABLE_NAME), TABLE_TYPE FROM information_schema.TABLES \
                 WHERE TABLE_SCHEMA = DATABASE() AND lower(TABLE_NAME) IN"
            }
        };
        let objects = connection.all(&sql!(format!("{query} {NAMES}")), |row| {
            Ok((row.text(0), row.text(1)))
        })?;
        let mut found = Self {
            objects,
            ..Self::default()
        };
        if found.has("pitcher_schema") {
            let query = sql!("SELECT version, repository_id FROM pitcher_schema");
            let row = connection.first(&query, |row| Ok((row.int(0)? as usize, row.text(1))))?;
            (found.version, found.repository_id) = row.unwrap_or_default();
        }
        Ok(found)
    }

    fn has(&self, name: &str) -> bool {
        self.objects.iter().any(|(found, _)| found == name)
    }
}

fn migrate(connection: &mut Connection, found: &Found) -> Result<()> {
    let dialect = connection.dialect();
    // This counter is made last, so with it Spring's schema is whole.
    if !found.has("batch_step_execution_seq") {
        let flavour = match dialect {
            Dialect::Sqlite => Flavour::Sqlite,
            Dialect::Postgres => Flavour::Postgres,
            Dialect::Mysql
                if connection.number(&sql!("SELECT VERSION() LIKE '%MariaDB%'"))? == 1 =>
            {
                Flavour::Mariadb
            }
            Dialect::Mysql => Flavour::Mysql,
        };
        connection.script(&spring_batch(flavour).1)?;
    }
    for (done, migration) in migrations(dialect)
        .into_iter()
        .enumerate()
        .skip(found.version)
    {
        connection.script(migration)?;
        connection.execute(&match done {
            0 => sql!(
                "INSERT INTO pitcher_schema VALUES (1, ?)",
                Uuid::new_v4().to_string()
            ),
            _ => sql!("UPDATE pitcher_schema SET version = ?", done + 1),
        })?;
    }
    Ok(())
}

/// Keeps nodes that start together from migrating together.
fn under_lock<T>(
    connection: &mut Connection,
    work: impl FnOnce(&mut Connection) -> Result<T>,
) -> Result<T> {
    const IDLE_LIMIT: Duration = Duration::from_secs(30);
    const MYSQL_LOCK: &str = "CONCAT('pitcher_schema.', LEFT(DATABASE(), 45))";
    match connection.dialect() {
        Dialect::Sqlite => connection.transaction(IDLE_LIMIT, work),
        Dialect::Postgres => connection.transaction(IDLE_LIMIT, |connection| {
            connection.script("SELECT pg_advisory_xact_lock(hashtext('pitcher_schema'))")?;
            work(connection)
        }),
        Dialect::Mysql => {
            while connection.number(&sql!(format!("SELECT GET_LOCK({MYSQL_LOCK}, 5)")))? != 1 {
                log::info!("waiting for another node to finish creating the tables");
            }
            let result = work(connection);
            let released = connection.script(&format!("DO RELEASE_LOCK({MYSQL_LOCK})"));
            result.and_then(|value| released.map(|()| value))
        }
    }
}
