//! Where SQLite's statements differ from the usual ones.

use super::SqliteDialect;
use crate::db::{Connection, Dialect, Sql};
use crate::error::Result;
use crate::message::Key;
use crate::source::table::dialect::catalogue::TableName;
use crate::source::table::dialect::statements::{
    KeyStatement, RowLocks, Statements, up_to_keys, with_key_lists,
};
use crate::source::table::key::TableKey;

impl Statements for SqliteDialect {
    fn db_dialect(&self) -> Dialect {
        Dialect::Sqlite
    }

    fn row_locks(&self, _: &mut Connection) -> Result<RowLocks> {
        Ok(RowLocks::WholeDatabase)
    }

    /// A transaction that writes has locked the whole database already.
    fn lock_rows<'a>(&self, query: Sql<'a>) -> Sql<'a> {
        query
    }

    fn by_keys<'a>(
        &self,
        statement: &KeyStatement<'a>,
        table: &str,
        key: &TableKey,
        keys: &[&'a Key],
    ) -> Vec<Sql<'a>> {
        let mut head = up_to_keys(statement, table, key);
        head.push("IN (SELECT * FROM (VALUES ");
        with_key_lists(&head, key, keys, "))")
    }

    /// SQLite takes no schema before the table's name here.
    fn create_index(&self, name: &str, table: &TableName, columns: &str) -> String {
        format!(
            "CREATE INDEX {name} ON {} ({columns})",
            self.quote(&table.name)
        )
    }
}
