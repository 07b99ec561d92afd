//! Creates and upgrades the tables, and finds out which Spring Batch made them.

use uuid::Uuid;

use super::dialect::{self, Flavour, RepositoryDialect};
use crate::db::{Connection, Dialect, FromRow, row_struct, sql};
use crate::error::{Error, Result};

pub(super) const EXECUTION_COUNTER: &str = "BATCH_JOB_EXECUTION_SEQ";
pub(super) const STEP_COUNTER: &str = "BATCH_STEP_EXECUTION_SEQ";
const INSERT_VERSION: &str = "INSERT INTO pitcher_schema (version, repository_id) VALUES";

/// Spring Batch 5 and 6 differ in their job keys and in the name of one counter.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum SpringVersion {
    Five,
    Six,
}

impl SpringVersion {
    pub(super) fn instance_counter(self) -> &'static str {
        match self {
            Self::Five => "BATCH_JOB_SEQ",
            Self::Six => "BATCH_JOB_INSTANCE_SEQ",
        }
    }
}

/// What a process needs to know about the tables that it found.
#[derive(Debug, Clone)]
pub(super) struct Schema {
    pub spring: SpringVersion,
    /// On MySQL the counters are tables. On MariaDB they may be either.
    pub has_sequences: bool,
    pub repository_id: String,
    /// Whether this process has just created pitcher's tables.
    pub is_new: bool,
}

fn dialect_of(flavour: Flavour) -> &'static dyn RepositoryDialect {
    dialect::of(match flavour {
        Flavour::Sqlite => Dialect::Sqlite,
        Flavour::Postgres => Dialect::Postgres,
        Flavour::Mysql | Flavour::Mariadb => Dialect::Mysql,
    })
}

/// Returns the script that makes a new repository.
pub(crate) fn ddl(flavour: Flavour) -> String {
    let dialect = dialect_of(flavour);
    let spring_batch = dialect.spring_batch_script(flavour);
    let migrations = dialect.migrations().join("\n");
    let version = dialect.migrations().len();
    let id = Uuid::new_v4();
    format!("{spring_batch}\n{migrations}\n{INSERT_VERSION} ({version}, '{id}');")
}

/// Returns the script that brings a repository of `version` up to date.
pub(crate) fn upgrade_ddl(flavour: Flavour, version: usize) -> Result<String> {
    let migrations = dialect_of(flavour).migrations();
    let latest = migrations.len();
    if !(1..latest).contains(&version) {
        return Err(Error::Usage(format!(
            "--from takes a version from 1 to {}",
            latest - 1
        )));
    }
    Ok(format!(
        "{}\nUPDATE pitcher_schema SET version = {latest};",
        migrations[version..].join("\n")
    ))
}

/// Brings the tables up to date if `may_migrate` allows it, and returns what they are like.
pub(super) fn prepare(connection: &mut Connection, may_migrate: bool) -> Result<Schema> {
    let dialect = dialect::of(connection.dialect());
    let latest = dialect.migrations().len();
    let mut existing = ExistingTables::read(connection)?;
    let mut is_new = false;
    if existing.version < latest {
        if !may_migrate {
            let (state, option) = match existing.version {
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
        dialect.with_migration_lock(connection, &mut |connection| {
            // Another node may have done the work while this one waited for the lock.
            let before = ExistingTables::read(connection)?;
            is_new = before.version == 0;
            migrate(connection, &before)?;
            existing = ExistingTables::read(connection)?;
            Ok(())
        })?;
    }
    if existing.version > latest {
        return Err(Error::Usage(format!(
            "its tables are of version {}, and this pitcher knows only {latest}. Upgrade pitcher",
            existing.version
        )));
    }
    let is_five = existing.has("batch_job_seq") && !existing.has("batch_job_instance_seq");
    let is_sequence = |object: &CatalogueRow| object.kind.starts_with('S');
    Ok(Schema {
        spring: if is_five {
            SpringVersion::Five
        } else {
            SpringVersion::Six
        },
        has_sequences: existing.objects.iter().any(is_sequence),
        repository_id: existing.repository_id,
        is_new,
    })
}

row_struct! {
    /// A table or a sequence.
    struct CatalogueRow {
        name: String,
        kind: String,
    }
}

row_struct! {
    struct SchemaRow {
        version: usize,
        repository_id: String,
    }
}

/// What is in the database already.
#[derive(Default)]
struct ExistingTables {
    /// The few tables and sequences that show how much has been created, and by whom.
    objects: Vec<CatalogueRow>,
    /// This is zero if pitcher's tables are missing.
    version: usize,
    repository_id: String,
}

impl ExistingTables {
    fn read(connection: &mut Connection) -> Result<Self> {
        const NAMES: &str = "('pitcher_schema', 'batch_job_seq', 'batch_job_instance_seq', \
                             'batch_step_execution_seq')";
        let query = dialect::of(connection.dialect()).catalogue_query(NAMES);
        let mut existing = Self {
            objects: connection.rows(&sql!(query))?,
            ..Self::default()
        };
        if existing.has("pitcher_schema") {
            let columns = SchemaRow::columns(connection.dialect());
            let query = sql!(format!("SELECT {columns} FROM pitcher_schema"));
            if let Some(row) = connection.row::<SchemaRow>(&query)? {
                existing.version = row.version;
                existing.repository_id = row.repository_id;
            }
        }
        Ok(existing)
    }

    fn has(&self, name: &str) -> bool {
        self.objects.iter().any(|object| object.name == name)
    }
}

fn migrate(connection: &mut Connection, existing: &ExistingTables) -> Result<()> {
    let dialect = dialect::of(connection.dialect());
    // This counter is made last, so Spring Batch's schema is whole if it exists.
    if !existing.has("batch_step_execution_seq") {
        let flavour = dialect.flavour(connection)?;
        connection.script(&dialect.spring_batch_script(flavour))?;
    }
    for (done, migration) in dialect
        .migrations()
        .iter()
        .enumerate()
        .skip(existing.version)
    {
        connection.script(migration)?;
        connection.execute(&match done {
            0 => sql!(
                format!("{INSERT_VERSION} (1, ?)"),
                Uuid::new_v4().to_string()
            ),
            _ => sql!("UPDATE pitcher_schema SET version = ?", done + 1),
        })?;
    }
    Ok(())
}
