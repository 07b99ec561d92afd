//! Where MySQL's statements differ from the usual ones, and its tables that cannot roll back.

use super::MysqlDialect;
use crate::config::words;
use crate::db::{Bulk, Connection, Dialect, Sql, sql};
use crate::error::{Error, Result};
use crate::message::Key;
use crate::source::table::column::Column;
use crate::source::table::dialect::catalogue::TableName;
use crate::source::table::dialect::statements::{
    KeyStatement, RowLocks, Statements, StorageEngines, WrittenTables, up_to_keys, with_key_lists,
};
use crate::source::table::key::TableKey;

/// The query for the tables that cannot roll back. It includes the views, which have no engine and
/// may stand for such a table.
const WITHOUT_TRANSACTIONS: &str = "SELECT 1 FROM information_schema.TABLES WHERE COALESCE(ENGINE, '') NOT IN \
     (SELECT ENGINE FROM information_schema.ENGINES WHERE TRANSACTIONS = 'YES')";

impl Statements for MysqlDialect {
    fn db_dialect(&self) -> Dialect {
        Dialect::Mysql
    }

    /// SKIP LOCKED came with MySQL 8.0 and MariaDB 10.6. The query names no table, so that only its
    /// syntax can be refused.
    fn row_locks(&self, connection: &mut Connection) -> Result<RowLocks> {
        let query = self.lock_free_rows(Sql::raw("SELECT 1 FROM DUAL"));
        match connection.each(&query, |_| ()) {
            Ok(()) => Ok(RowLocks::Skippable),
            Err(Error::Failed(_)) => Ok(RowLocks::Unskippable),
            Err(error) => Err(error),
        }
    }

    /// With `innodb_lock_wait_timeout = 0`, MariaDB fails at a locked row instead of skipping it,
    /// so this raises the time-out for one statement. Only MariaDB reads a `/*M!` comment.
    fn lock_free_rows<'a>(&self, query: Sql<'a>) -> Sql<'a> {
        let mut locking = Sql::raw("/*M! SET STATEMENT innodb_lock_wait_timeout = 1 FOR */ ");
        locking.append(&query).push(" FOR UPDATE SKIP LOCKED");
        locking
    }

    /// MySQL uses no index to compare tuples, so this spells out `(a > ? OR a = ? AND (b > ?))`.
    fn compare_key<'a>(&self, sql: &mut Sql<'a>, key: &TableKey, operator: &str, bound: &'a Key) {
        let strict_operator = operator.trim_end_matches('=');
        for (position, (column, part)) in key.columns.iter().zip(bound.parts()).enumerate() {
            sql.push("(").push(&column.quoted);
            if position + 1 < key.columns.len() {
                column.bind_key_part(sql.push(strict_operator), part);
                column.bind_key_part(sql.push(" OR ").push(&column.quoted).push(" = "), part);
                sql.push(" AND ");
            } else {
                column.bind_key_part(sql.push(operator), part);
            }
        }
        sql.push(&")".repeat(key.columns.len()));
    }

    fn by_keys<'a>(
        &self,
        statement: &KeyStatement<'a>,
        table: &str,
        key: &TableKey,
        keys: &[&'a Key],
    ) -> Vec<Sql<'a>> {
        let Some(index) = &key.index else {
            let mut head = up_to_keys(statement, table, key);
            head.push("IN (");
            return with_key_lists(&head, key, keys, ")");
        };
        let index = self.quote(index);
        Bulk::pieces(keys)
            .map(|piece| joined_to_keys(statement, table, key, &index, piece))
            .collect()
    }

    fn check_key_index(
        &self,
        connection: &mut Connection,
        table: &str,
        key: &TableKey,
    ) -> Result<()> {
        let Some(index) = &key.index else {
            return Ok(());
        };
        let index = self.quote(index);
        let query = Sql::raw(format!(
            "SELECT 1 FROM {table} FORCE INDEX ({index}) WHERE 1 = 0"
        ));
        connection.each(&query, |_| ())
    }

    fn storage_engines(&self) -> Option<&dyn StorageEngines> {
        Some(self)
    }
}

/// Returns `statement` as a join to `keys`, which can only look each key up in `index`.
///
/// For `IN (…)` MySQL may scan a small table. It would then lock all of it, and wait for rows that
/// are not committed yet.
fn joined_to_keys<'a>(
    statement: &KeyStatement<'a>,
    table: &str,
    key: &TableKey,
    index: &str,
    keys: &[&'a Key],
) -> Sql<'a> {
    let mut sql = Sql::raw(match statement {
        KeyStatement::Select(list) => format!("{list} FROM ("),
        KeyStatement::Delete => format!("DELETE {table} FROM ("),
        KeyStatement::Update(_) => "UPDATE (".to_owned(),
    });
    for (row, row_key) in keys.iter().enumerate() {
        sql.push(if row == 0 {
            "SELECT "
        } else {
            " UNION ALL SELECT "
        });
        for (position, (column, part)) in key.columns.iter().zip(row_key.parts()).enumerate() {
            if position > 0 {
                sql.push(", ");
            }
            column.bind_key_part(&mut sql, part);
            if row == 0 {
                sql.push(&format!(" AS pitcher_key_{position}"));
            }
        }
    }
    let mut same_key = Vec::new();
    for (position, column) in key.columns.iter().enumerate() {
        same_key.push(format!("{} = pitcher_key_{position}", column.quoted));
    }
    sql.push(&format!(
        ") pitcher_keys STRAIGHT_JOIN {table} FORCE INDEX ({index}) ON {}",
        same_key.join(" AND ")
    ));
    if let KeyStatement::Update(list) = statement {
        sql.push(" SET ").append(list);
    }
    sql
}

impl StorageEngines for MysqlDialect {
    fn can_roll_back_table(&self, connection: &mut Connection, table: &TableName) -> Result<bool> {
        let query = sql!(
            format!("{WITHOUT_TRANSACTIONS} AND TABLE_SCHEMA = ? AND TABLE_NAME = ?"),
            &table.schema,
            &table.name
        );
        Ok(connection.number(&query)? == 0)
    }

    fn can_roll_back_statements(
        &self,
        connection: &mut Connection,
        statements: &str,
        written: WrittenTables,
    ) -> Result<bool> {
        // Any word may be the name of a schema or of a table, and so may anything in backticks.
        let in_backticks = statements.split('`').skip(1).step_by(2);
        let names: Vec<&str> = words(statements).chain(in_backticks).collect();
        let mut query = Sql::raw(WITHOUT_TRANSACTIONS);
        query
            .push(" AND (TABLE_SCHEMA = DATABASE() OR TABLE_SCHEMA IN ")
            .list(names.clone())
            .push(")");
        if written == WrittenTables::Named {
            query.push(" AND TABLE_NAME IN ").list(names);
        }
        Ok(connection.number(query.push(" LIMIT 1"))? == 0)
    }

    fn save_values(
        &self,
        connection: &mut Connection,
        table: &str,
        columns: &[&Column],
        condition: &Sql<'_>,
    ) -> Result<()> {
        let names: Vec<&str> = columns
            .iter()
            .map(|column| column.quoted.as_str())
            .collect();
        let variables: Vec<String> = (0..columns.len()).map(session_variable).collect();
        let mut select = Sql::raw(format!(
            "SELECT {} INTO {} FROM {table} WHERE ",
            names.join(", "),
            variables.join(", ")
        ));
        connection.execute(select.append(condition))?;
        Ok(())
    }

    fn restore_values(
        &self,
        connection: &mut Connection,
        table: &str,
        columns: &[&Column],
        condition: &Sql<'_>,
    ) -> Result<()> {
        let mut assignments = Vec::new();
        for (position, column) in columns.iter().enumerate() {
            assignments.push(format!(
                "{} = {}",
                column.quoted,
                session_variable(position)
            ));
        }
        // IGNORE lets a strict server store a zero date again.
        let mut update = Sql::raw(format!(
            "UPDATE IGNORE {table} SET {} WHERE ",
            assignments.join(", ")
        ));
        connection.execute(update.append(condition))?;
        Ok(())
    }
}

fn session_variable(position: usize) -> String {
    format!("@pitcher_{position}")
}
