//! The `select` query, whose rows take the place of the table's own.

use std::collections::HashMap;

use super::payloads::{MOST_BYTES, QueryFailure, TOO_MANY};
use crate::config::ConfigLocation;
use crate::db::{Connection, Sql};
use crate::error::Result;
use crate::message::{Key, Row};
use crate::source::table::key::TableKey;
use crate::source::table::schema::TableSchema;
use crate::source::table::user_sql::enclosed;

pub(super) struct SelectQuery {
    /// The query, described as a table that has the source's key.
    pub schema: TableSchema,
}

impl SelectQuery {
    /// Returns the query `text`, whose result has `schema`. Fails if it lacks the key of `table`.
    pub fn new(
        text: &str,
        mut schema: TableSchema,
        table: &TableSchema,
        location: &ConfigLocation,
    ) -> Result<Self> {
        let mut positions = Vec::new();
        for name in table.key.names() {
            let Ok(position) = schema.position(name, location) else {
                return Err(location.error(format!("it must also give the table's key `{name}`")));
            };
            positions.push(position);
        }
        schema.key = TableKey::new(&schema.columns, positions, None);
        schema.quoted = format!("{} pitcher_query", enclosed(text));
        Ok(Self { schema })
    }

    /// Returns the condition that the query gives something for a row of `table`.
    pub fn is_selected(&self, table: &TableSchema) -> String {
        let mut same_key = Vec::new();
        for (inner, outer) in self.schema.key.columns.iter().zip(&table.key.columns) {
            same_key.push(format!(
                "pitcher_query.{} = {}.{}",
                inner.quoted, table.quoted, outer.quoted
            ));
        }
        format!(
            "EXISTS (SELECT 1 FROM {} WHERE {})",
            self.schema.quoted,
            same_key.join(" AND ")
        )
    }

    /// Returns what the query gives for each of `rows`.
    pub fn run(
        &self,
        connection: &mut Connection,
        rows: &[Row],
    ) -> Result<HashMap<Key, Vec<Row>>, QueryFailure> {
        let keys: Vec<&Key> = rows.iter().map(|row| &row.key).collect();
        let mut selected = HashMap::<Key, Vec<Row>>::new();
        let mut buffer = Vec::new();
        let mut bytes = 0;
        for query in self.schema.select_by_keys(&keys, &Sql::raw("1 = 1")) {
            connection.each(&query, |record| {
                if bytes <= MOST_BYTES {
                    let row = self.schema.read_row(record, &mut buffer);
                    bytes += row.payload.len();
                    selected.entry(row.key.clone()).or_default().push(row);
                }
            })?;
        }
        if bytes > MOST_BYTES {
            return Err(QueryFailure::BadRow(TOO_MANY.into()));
        }
        Ok(selected)
    }
}
