//! Finding out, before anything is sent, whether a run could record it.
//!
//! A message whose outcome cannot be written is sent again, so a missing grant would mean copies.
//! Nothing here changes a row.

use std::sync::atomic::Ordering;

use super::Repository;
use super::schema::Spring;
use crate::db::{Connection, Dialect, Sql, sql};
use crate::error::{Error, Result};

/// A row of 8 MiB is queued in one statement with its neighbours and the messages that it makes.
const SMALLEST_PACKET_LIMIT: u64 = 16 << 20;

const CANNOT_RECORD: &str = "a run could not record what it sends";
const RESTORE: &str = "Restore it, or create it as `pitcher schema` prints it";

/// A table that runs select from, insert into and perhaps update or delete from.
struct Table {
    name: &'static str,
    /// One of its columns, if runs update it.
    updated: Option<&'static str>,
    deleted_from: bool,
}

impl Table {
    const fn new(name: &'static str) -> Self {
        Self {
            name,
            updated: None,
            deleted_from: true,
        }
    }

    const fn updating(self, column: &'static str) -> Self {
        Self {
            updated: Some(column),
            ..self
        }
    }

    /// Each privilege that a run needs, with a statement that needs it.
    fn needs(&self) -> Vec<Need> {
        let name = self.name;
        let need = |privilege, statement| Need {
            object: name,
            privilege,
            statement,
        };
        let mut needs = vec![
            need("SELECT", format!("SELECT * FROM {name} WHERE 1 = 0")),
            need(
                "INSERT",
                format!("INSERT INTO {name} SELECT * FROM {name} WHERE 1 = 0"),
            ),
        ];
        if let Some(column) = self.updated {
            needs.push(need(
                "UPDATE",
                format!("UPDATE {name} SET {column} = {column} WHERE 1 = 0"),
            ));
        }
        if self.deleted_from {
            needs.push(need("DELETE", format!("DELETE FROM {name} WHERE 1 = 0")));
        }
        needs
    }
}

const TABLES: [Table; 21] = [
    Table::new("BATCH_JOB_INSTANCE"),
    Table::new("BATCH_JOB_EXECUTION").updating("VERSION"),
    Table::new("BATCH_JOB_EXECUTION_PARAMS"),
    Table::new("BATCH_JOB_EXECUTION_CONTEXT"),
    Table::new("BATCH_STEP_EXECUTION").updating("VERSION"),
    Table::new("BATCH_STEP_EXECUTION_CONTEXT"),
    Table::new("pitcher_alarm"),
    Table {
        deleted_from: false,
        ..Table::new("pitcher_audit").updating("done_at")
    },
    Table::new("pitcher_brake").updating("unsent"),
    Table::new("pitcher_chunk").updating("unsettled"),
    Table::new("pitcher_instance").updating("failures"),
    Table::new("pitcher_journal"),
    Table::new("pitcher_lease").updating("epoch"),
    Table::new("pitcher_lookup"),
    Table::new("pitcher_node").updating("seen_ms"),
    Table::new("pitcher_receipt"),
    Table::new("pitcher_result").updating("status"),
    Table::new("pitcher_schedule"),
    Table::new("pitcher_source").updating("settings"),
    Table::new("pitcher_throughput"),
    Table::new("pitcher_ticket").updating("published_ms"),
];

struct Need {
    object: &'static str,
    privilege: &'static str,
    statement: String,
}

/// Fails if a run could not write all that it must, and says why. The server is asked once, and again
/// after it has refused a write.
pub(crate) fn check_writable(repository: &Repository) -> Result<()> {
    if repository.is_writable.load(Ordering::Relaxed) {
        return Ok(());
    }
    let needs = needs(repository);
    repository.db.run(|connection| match connection.dialect() {
        Dialect::Sqlite => check_sqlite(connection, &needs),
        Dialect::Postgres => check_postgres(connection, &needs),
        Dialect::Mysql => check_mysql(connection, &needs),
    })?;
    repository.is_writable.store(true, Ordering::Relaxed);
    Ok(())
}

/// Has the next [`Self::check_writable`] ask the server, since a grant may have been taken away.
pub(super) fn note_refused_write(repository: &Repository) {
    repository.is_writable.store(false, Ordering::Relaxed);
}

fn needs(repository: &Repository) -> Vec<Need> {
    let instances = match repository.schema.spring {
        Spring::Five => "BATCH_JOB_SEQ",
        Spring::Six => "BATCH_JOB_INSTANCE_SEQ",
    };
    let counters = [
        instances,
        "BATCH_JOB_EXECUTION_SEQ",
        "BATCH_STEP_EXECUTION_SEQ",
    ]
    .map(|object| {
        let (privilege, statement) = match repository.db.dialect() {
            Dialect::Postgres => ("USAGE", String::new()),
            Dialect::Mysql if repository.schema.has_sequences => {
                ("SELECT, INSERT", format!("SELECT NEXT VALUE FOR {object}"))
            }
            _ => (
                "SELECT, UPDATE",
                format!("UPDATE {object} SET ID = ID WHERE 1 = 0"),
            ),
        };
        Need {
            object,
            privilege,
            statement,
        }
    });
    TABLES
        .iter()
        .flat_map(Table::needs)
        .chain(counters)
        .collect()
}

/// SQLite has no grants, so one write that matches no row tries the file, and a read finds each table.
fn check_sqlite(connection: &mut Connection, needs: &[Need]) -> Result<()> {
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
            let hint = "Let this user write to the file, its -wal and -shm files, and their folder";
            error.caused_by_setting(&CANNOT_RECORD, hint)
        })
}

fn check_postgres(connection: &mut Connection, needs: &[Need]) -> Result<()> {
    let values: Vec<_> = (needs.iter().enumerate())
        .map(|(place, need)| {
            format!(
                "({place}, to_regclass('{}')::oid, '{}')",
                need.object, need.privilege
            )
        })
        .collect();
    // Row security is harmless only under a policy that lets this user do everything with every row.
    let policies = "SELECT FROM pg_policy WHERE polrelid = object AND EXISTS \
        (SELECT FROM unnest(polroles) AS r WHERE CASE r WHEN 0 THEN true ELSE pg_has_role(r, 'USAGE') END)";
    let query = format!(
        "SELECT current_setting('transaction_read_only') = 'on', object IS NULL, \
           CASE privilege WHEN 'USAGE' THEN has_sequence_privilege(object, 'USAGE, UPDATE') \
             ELSE has_table_privilege(object, privilege) END, \
           CASE WHEN row_security_active(object) THEN EXISTS ({policies} AND NOT polpermissive) \
             OR NOT EXISTS ({policies} AND polcmd = '*' AND pg_get_expr(polqual, polrelid) = 'true' \
               AND COALESCE(pg_get_expr(polwithcheck, polrelid), 'true') = 'true') END \
         FROM (VALUES {}) AS needs (place, object, privilege) ORDER BY place",
        values.join(", ")
    );
    struct Answer {
        is_read_only: bool,
        is_missing: bool,
        is_granted: bool,
        hides_rows: bool,
    }
    let answers = connection.all(&Sql::raw(query), |row| {
        let flag = |column| row.int(column).map(|number| number == 1);
        Ok(Answer {
            is_read_only: flag(0)?,
            is_missing: flag(1)?,
            is_granted: flag(2)?,
            hides_rows: flag(3)?,
        })
    })?;
    let those = |test: fn(&Answer) -> bool| -> Vec<&Need> {
        needs
            .iter()
            .zip(&answers)
            .filter(|(_, answer)| test(answer))
            .map(|(need, _)| need)
            .collect()
    };
    if answers.iter().any(|answer| answer.is_read_only) {
        return Err(read_only("default_transaction_read_only"));
    }
    if let Some(need) = those(|answer| answer.is_missing).first() {
        return Err(Error::Usage(format!(
            "{} does not exist. {RESTORE}",
            need.object
        )));
    }
    require_grants(&those(|answer| !answer.is_granted))?;
    let mut secured: Vec<_> = those(|answer| answer.hides_rows)
        .iter()
        .map(|need| need.object)
        .collect();
    secured.dedup();
    if !secured.is_empty() {
        return Err(Error::Usage(format!(
            "row security may hide or refuse rows of {}. Disable it there, or give this user one policy \
             `FOR ALL USING (true)` and no restrictive one",
            secured.join(", ")
        )));
    }
    Ok(())
}

/// The catalogue does not show what a role grants, but preparing a statement checks every privilege.
fn check_mysql(connection: &mut Connection, needs: &[Need]) -> Result<()> {
    // MariaDB before 11.1 knows `transaction_read_only` by the other name.
    let query = sql!(
        "SHOW VARIABLES WHERE Variable_name IN ('max_allowed_packet', 'transaction_read_only', 'tx_read_only')"
    );
    for (name, value) in connection.all(&query, |row| Ok((row.text(0), row.text(1))))? {
        if value == "ON" {
            return Err(read_only(&name));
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
    let cause = match prepare_all(connection, needs) {
        Err(Error::Failed(cause)) => cause,
        other => return other,
    };
    // The server names only the first statement that it refuses, and a DBA wants the whole list.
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

fn prepare_all(connection: &mut Connection, needs: &[Need]) -> Result<()> {
    let prepare = |need: &Need| format!("PREPARE pitcher_trial FROM '{}'; ", need.statement);
    connection.script(
        &(needs.iter().map(prepare).collect::<String>() + "DEALLOCATE PREPARE pitcher_trial"),
    )
}

/// This is not a usage error, because a provider may lift it, and a service manager should then try again.
fn read_only(setting: &str) -> Error {
    Error::Failed(format!(
        "it is read-only, so {CANNOT_RECORD}. Turn `{setting}` off"
    ))
}

fn require_grants(missing: &[&Need]) -> Result<()> {
    let grants = missing
        .chunk_by(|one, next| one.object == next.object)
        .map(|needs| {
            let privileges: Vec<_> = needs.iter().map(|need| need.privilege).collect();
            format!("{} ON {}", privileges.join(", "), needs[0].object)
        });
    match grants.collect::<Vec<_>>().join("; ") {
        grants if grants.is_empty() => Ok(()),
        grants => Err(Error::Usage(format!(
            "{CANNOT_RECORD}. Grant this user {grants}"
        ))),
    }
}
