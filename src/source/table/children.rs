//! Tables that show the rows of other tables, across which their unique indexes promise nothing.
//!
//! These are PostgreSQL's parents under INHERITS, and MySQL's MERGE tables. A partitioned table is not
//! one of them, since its unique indexes hold for all its partitions.

use super::catalogue::{POSTGRES_TABLE, indexes};
use super::schema::{Column, TableSchema};
use crate::db::{Connection, Dialect, sql};
use crate::error::Result;

/// PostgreSQL's system column for the table that holds a row.
pub(super) const TABLE_COLUMN: &str = "tableoid";

/// The error for a row whose key another row has too, as in a child table that was made after start-up.
pub(super) const SHARED_KEY: &str =
    "its key names more than one row now. Run `pitcher check`, which says why";

/// It is read as the table's name, which unlike its number survives a dump and restore.
pub(super) fn table_column() -> Column {
    let column = Column::new(
        Dialect::Postgres,
        TABLE_COLUMN.to_owned(),
        "regclass",
        "regclass",
        false,
    );
    Column {
        reader: format!("{TABLE_COLUMN}::regclass::text"),
        hidden: true,
        ..column
    }
}

impl TableSchema {
    /// Why the key may name more than one row, and how to mend that.
    pub fn key_is_shared(&self, connection: &mut Connection) -> Result<Option<String>> {
        match self.dialect {
            Dialect::Sqlite => Ok(None),
            Dialect::Postgres => self.key_is_shared_by_children(connection),
            Dialect::Mysql => {
                let is_merge = sql!(
                    "SELECT UPPER(ENGINE) = 'MRG_MYISAM' FROM information_schema.TABLES \
                     WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ?",
                    &self.schema,
                    &self.name
                );
                Ok((connection.number(&is_merge)? == 1).then(|| {
                    format!(
                        "`{}` is a MERGE table, so one key may name a row in each of its tables. \
                         Give each of those a job of its own",
                        self.name
                    )
                }))
            }
        }
    }

    fn key_is_shared_by_children(&self, connection: &mut Connection) -> Result<Option<String>> {
        let descendants = sql!(
            format!(
                "WITH RECURSIVE family (id) AS (SELECT inhrelid FROM pg_inherits WHERE inhparent = {POSTGRES_TABLE} \
                 UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = id) \
                 SELECT n.nspname::text, c.relname::text FROM family JOIN pg_class c ON c.oid = id \
                 JOIN pg_namespace n ON n.oid = c.relnamespace WHERE NOT c.relispartition ORDER BY 1, 2"
            ),
            &self.schema,
            &self.name
        );
        let key: Vec<&str> = self
            .key_columns()
            .map(|column| column.name.as_str())
            .collect();
        for (schema, child) in connection.all(&descendants, |row| Ok((row.text(0), row.text(1))))? {
            if !key.contains(&TABLE_COLUMN) {
                return Ok(Some(format!(
                    "`{child}` inherits from `{}`, so one key may name a row in each. \
                     Set key = [\"{}\", \"{TABLE_COLUMN}\"], which tells the tables apart",
                    self.name,
                    key.join("\", \"")
                )));
            }
            let is_in_key = |column: &String| key.contains(&column.as_str());
            if !indexes(connection, &schema, &child)?
                .iter()
                .any(|(_, columns)| columns.iter().all(is_in_key))
            {
                return Ok(Some(format!(
                    "`{child}` inherits from `{}` but has no unique index on its key, since indexes are \
                     not inherited. Give it the same primary key",
                    self.name
                )));
            }
        }
        Ok(None)
    }
}
