//! The part of a dialect that describes tables, columns and indexes.

use crate::db::{Connection, Database, Sql};
use crate::error::Result;
use crate::source::table::column::Column;
use crate::source::table::key::TableKey;

/// A table's name, spelt as the catalogue spells it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TableName {
    pub schema: String,
    pub name: String,
}

pub(crate) struct UniqueIndex {
    pub name: String,
    /// The names of its columns, in order. The name is empty for an expression.
    pub columns: Vec<String>,
}

/// A column whose value the database works out.
pub(crate) struct ComputedColumn {
    pub name: String,
    /// The SQL that it is generated from, or `None` if it takes the time of each write.
    pub expression: Option<String>,
}

pub(crate) trait Catalogue {
    /// Lists the tables in `schema`, or else those that can be named without a schema.
    fn tables(&self, connection: &mut Connection, schema: Option<&str>) -> Result<Vec<TableName>>;

    /// Lists the columns of a table, in order.
    fn columns(&self, connection: &mut Connection, table: &TableName) -> Result<Vec<Column>>;

    /// Returns those of the system columns, which every table has, that the `key` setting names.
    fn system_columns(&self, _key: &[String]) -> Vec<Column> {
        Vec::new()
    }

    /// Lists the columns of the result of `query`, which is in brackets. A database that tells
    /// little about a result may take a type from the column of that name in `table_columns`.
    fn query_columns(
        &self,
        connection: &mut Connection,
        query: &Sql<'_>,
        table_columns: &[Column],
    ) -> Result<Vec<Column>>;

    /// Lists the unique indexes that cover all rows of a table, with the primary key first.
    fn unique_indexes(
        &self,
        connection: &mut Connection,
        table: &TableName,
    ) -> Result<Vec<UniqueIndex>>;

    /// Returns, for each index of a table, some SQL that names what the index can look rows up by:
    /// its first column, and its condition if it is partial.
    fn index_prefixes(&self, connection: &mut Connection, table: &TableName)
    -> Result<Vec<String>>;

    fn computed_columns(
        &self,
        connection: &mut Connection,
        table: &TableName,
    ) -> Result<Vec<ComputedColumn>>;

    /// Returns the source of each trigger that an UPDATE fires, as far as this user may see them.
    fn update_triggers(
        &self,
        connection: &mut Connection,
        table: &TableName,
    ) -> Result<Vec<String>>;

    /// Returns why `key` may name more than one row in spite of its unique index, and how to mend
    /// that. It happens in a table that also shows the rows of other tables.
    fn why_key_is_shared(
        &self,
        _connection: &mut Connection,
        _table: &TableName,
        _key: &TableKey,
    ) -> Result<Option<String>> {
        Ok(None)
    }

    /// Returns an expression for the bytes of a text column as they are stored, or `None` if its
    /// character set shows that the database converts them correctly.
    fn stored_bytes(&self, connection: &mut Connection, column: &Column) -> Result<Option<String>>;

    /// Returns the text that means false in a column of `table`, if it stores booleans as text.
    fn false_as_text(
        &self,
        _db: &Database,
        _table: &str,
        column: &Column,
    ) -> Result<Option<String>> {
        Ok(column.domain.false_as_text().map(str::to_owned))
    }
}

/// Runs a query that gives a schema and a name for each table.
pub(super) fn read_tables(connection: &mut Connection, query: &Sql<'_>) -> Result<Vec<TableName>> {
    connection.all(query, |record| {
        Ok(TableName {
            schema: record.text(0),
            name: record.text(1),
        })
    })
}

/// Runs a query that gives an index's name and a column's name for each column of each index, in
/// order.
pub(super) fn read_unique_indexes(
    connection: &mut Connection,
    query: &Sql<'_>,
) -> Result<Vec<UniqueIndex>> {
    let mut indexes: Vec<UniqueIndex> = Vec::new();
    connection.each(query, |record| {
        let name = record.text(0);
        let column = record.text(1);
        match indexes.last_mut() {
            Some(index) if index.name == name => index.columns.push(column),
            _ => indexes.push(UniqueIndex {
                name,
                columns: vec![column],
            }),
        }
    })?;
    Ok(indexes)
}

/// Runs a query that gives a name and an expression, which may be empty, for each computed column.
pub(super) fn read_computed_columns(
    connection: &mut Connection,
    query: &Sql<'_>,
) -> Result<Vec<ComputedColumn>> {
    connection.all(query, |record| {
        Ok(ComputedColumn {
            name: record.text(0),
            expression: Some(record.text(1)).filter(|text| !text.is_empty()),
        })
    })
}

/// Runs a query that gives one text in each row.
pub(super) fn read_texts(connection: &mut Connection, query: &Sql<'_>) -> Result<Vec<String>> {
    connection.all(query, |record| Ok(record.text(0)))
}

/// Returns a SELECT of `list` from exactly one row, named `q`, that has NULL in each column of
/// `query`. The drivers tell names and types only along with a row.
pub(super) fn select_from_null_row<'a>(list: &str, query: &Sql<'a>) -> Sql<'a> {
    let mut select = Sql::raw(format!(
        "SELECT {list} FROM (SELECT 1) pitcher_one LEFT JOIN (SELECT * FROM "
    ));
    select
        .append(query)
        .push(" pitcher_query LIMIT 0) q ON 1 = 0");
    select
}

/// Returns the column that has exactly this name, unless it is hidden.
pub(super) fn shown_column<'a>(columns: &'a [Column], name: &str) -> Option<&'a Column> {
    columns
        .iter()
        .find(|column| column.name == name && !column.hidden)
}
