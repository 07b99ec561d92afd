//! PostgreSQL's row security, advisory locks and notifications.

use super::{PostgresDialect, TABLE_ID};
use crate::db::{Connection, Database, Sql, sql};
use crate::error::Result;
use crate::source::table::dialect::access::{
    Access, LockName, Locking, RemovalKind, RowSecurity, SessionDialect,
};
use crate::source::table::dialect::catalogue::TableName;
use crate::source::table::dialect::statements::Statements;

impl Access for PostgresDialect {
    fn is_read_only(&self, db: &Database) -> Result<bool> {
        let query = Sql::raw("SELECT current_setting('transaction_read_only') = 'on'");
        Ok(db.run(|connection| connection.number(&query))? == 1)
    }

    fn row_security(
        &self,
        connection: &mut Connection,
        table: &TableName,
        kind: RemovalKind,
    ) -> Result<Option<RowSecurity>> {
        let is_active = sql!(
            format!("SELECT row_security_active({TABLE_ID})"),
            &table.schema,
            &table.name
        );
        if connection.number(&is_active)? == 0 {
            return Ok(None);
        }
        let policies = read_policies(connection, table)?;
        let command = match kind {
            RemovalKind::Delete => "d",
            RemovalKind::Update => "w",
        };
        Ok(Some(RowSecurity {
            readable: visible_to("r", &policies),
            removable: visible_to(command, &policies),
        }))
    }

    /// A copy of a server has the same names and ids, but did not start at the same moment.
    fn database_identity(&self, connection: &mut Connection) -> Result<String> {
        let query = Sql::raw(
            "SELECT extract(epoch FROM pg_postmaster_start_time()) || ' ' || current_database()",
        );
        let identity = connection.first(&query, |record| Ok(record.text(0)))?;
        Ok(identity.unwrap_or_default())
    }

    fn locking(&self) -> Locking {
        Locking::InSession(&Self)
    }

    fn notify_trigger(&self, table: &TableName) -> Option<String> {
        let channel = channel_of(table);
        let table = self.quote_table(table);
        Some(format!(
            "CREATE OR REPLACE FUNCTION {channel}() RETURNS trigger LANGUAGE plpgsql AS $$\n\
             BEGIN\n  NOTIFY {channel};\n  RETURN NULL;\nEND $$;\n\n\
             DROP TRIGGER IF EXISTS {channel} ON {table};\n\
             CREATE TRIGGER {channel} AFTER INSERT ON {table}\n  \
             FOR EACH STATEMENT EXECUTE FUNCTION {channel}();\n"
        ))
    }
}

/// A policy of row security that applies to this user.
struct RowPolicy {
    /// This is `r`, `w` or `d` for SELECT, UPDATE or DELETE, and `*` for all of them.
    command: String,
    is_permissive: bool,
    /// This is empty for a policy that only checks new values.
    condition: String,
}

fn read_policies(connection: &mut Connection, table: &TableName) -> Result<Vec<RowPolicy>> {
    let query = sql!(
        format!(
            "SELECT polcmd::text, polpermissive, pg_get_expr(polqual, polrelid) FROM pg_policy \
             WHERE polrelid = {TABLE_ID} AND EXISTS (SELECT 1 FROM unnest(polroles) role \
             WHERE CASE WHEN role = 0 THEN true ELSE pg_has_role(role, 'USAGE') END) ORDER BY oid"
        ),
        &table.schema,
        &table.name
    );
    connection.all(&query, |record| {
        Ok(RowPolicy {
            command: record.text(0),
            is_permissive: record.int(1)? == 1,
            condition: record.text(2),
        })
    })
}

/// Returns the condition for the rows that `policies` let a command see, or `None` if it sees none.
/// A row must pass every restrictive policy, and at least one permissive policy.
fn visible_to(command: &str, policies: &[RowPolicy]) -> Option<String> {
    let mut permissive = Vec::new();
    let mut required = Vec::new();
    for policy in policies {
        let applies = policy.command == command || policy.command == "*";
        if !applies || policy.condition.is_empty() {
            continue;
        }
        let condition = format!("({})", policy.condition);
        if policy.is_permissive {
            permissive.push(condition);
        } else {
            required.push(condition);
        }
    }
    if permissive.is_empty() {
        return None;
    }
    required.push(format!("({})", permissive.join(" OR ")));
    Some(format!("({})", required.join(" AND ")))
}

/// Each master takes a shared lock for the rows and their owner, and looks for one with another
/// owner.
impl SessionDialect for PostgresDialect {
    fn has_other_owner(&self, connection: &mut Connection, name: LockName) -> Result<bool> {
        let query = sql!(
            "SELECT COUNT(*) FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 2 \
             AND classid::bigint = ? AND objid::bigint <> ? \
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database())",
            name.rows,
            name.owner
        );
        Ok(connection.number(&query)? > 0)
    }

    fn take(&self, connection: &mut Connection, name: LockName) -> Result<bool> {
        // Behind a pooler, a session belongs to this process only for the length of a transaction.
        let function = if connection.is_pooled() {
            "pg_advisory_xact_lock_shared"
        } else {
            "pg_advisory_lock_shared"
        };
        connection.script(&format!("SELECT {function}({}, {})", name.rows, name.owner))?;
        Ok(!self.has_other_owner(connection, name)?)
    }

    /// Checks only that the connection is alive, because nobody else can release its locks.
    fn verify(&self, connection: &mut Connection, names: &[LockName]) -> Result<Vec<bool>> {
        connection.script("SELECT 1")?;
        Ok(vec![true; names.len()])
    }

    fn release(&self, connection: &mut Connection, name: LockName) -> Result<bool> {
        if connection.is_pooled() {
            return Ok(false);
        }
        let LockName { rows, owner } = name;
        connection.script(&format!(
            "SELECT pg_advisory_unlock_shared({rows}, {owner})"
        ))?;
        Ok(true)
    }

    fn channel_of(&self, table: &TableName) -> Option<String> {
        Some(channel_of(table))
    }

    /// A transaction pooler drops the notifications. New rows are then found by the next poll.
    fn listen(&self, connection: &mut Connection, channel: &str) -> Result<()> {
        connection.script(&format!("LISTEN {channel}"))
    }
}

/// Returns the channel on which a table's trigger notifies. Tables that share a name share a
/// channel, which costs only a poll that finds nothing.
fn channel_of(table: &TableName) -> String {
    let name: String = table
        .name
        .chars()
        .filter(char::is_ascii_alphanumeric)
        .take(48)
        .collect();
    format!("pitcher_{}", name.to_ascii_lowercase())
}
