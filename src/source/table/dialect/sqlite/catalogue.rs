//! Reads SQLite's catalogue, and maps its declared types.

use super::SqliteDialect;
use crate::db::{Connection, Database, Sql, sql};
use crate::error::Result;
use crate::source::table::column::{CellFormat, Column};
use crate::source::table::dialect::catalogue::{
    Catalogue, ComputedColumn, TableName, UniqueIndex, read_computed_columns, read_tables,
    read_texts, read_unique_indexes, select_from_null_row, shown_column,
};
use crate::source::table::dialect::statements::Statements;
use crate::source::table::domain::{DeclaredType, Domain, words_for};

impl Catalogue for SqliteDialect {
    fn tables(&self, connection: &mut Connection, _schema: Option<&str>) -> Result<Vec<TableName>> {
        let query = sql!(
            "SELECT 'main', name FROM sqlite_schema WHERE type = 'table' AND name NOT GLOB 'sqlite_*'"
        );
        read_tables(connection, &query)
    }

    fn columns(&self, connection: &mut Connection, table: &TableName) -> Result<Vec<Column>> {
        // An INTEGER PRIMARY KEY is never NULL, even without NOT NULL.
        let query = sql!(
            "SELECT name, lower(type), NOT `notnull` AND NOT (pk = 1 AND lower(type) = 'integer') \
             FROM pragma_table_xinfo(?) WHERE hidden <> 1",
            &table.name
        );
        connection.all(&query, |record| {
            let name = record.text(0);
            Ok(Column {
                nullable: record.int(2)? == 1,
                ..column(&name, &self.quote(&name), &record.text(1))
            })
        })
    }

    /// SQLite tells nothing about the types of a result.
    fn query_columns(
        &self,
        connection: &mut Connection,
        query: &Sql<'_>,
        table_columns: &[Column],
    ) -> Result<Vec<Column>> {
        let mut columns = Vec::new();
        for name in connection.column_names(&select_from_null_row("q.*", query))? {
            columns.push(match shown_column(table_columns, &name) {
                Some(of_table) => of_table.clone(),
                None => column(&name, &self.quote(&name), ""),
            });
        }
        Ok(columns)
    }

    fn unique_indexes(
        &self,
        connection: &mut Connection,
        table: &TableName,
    ) -> Result<Vec<UniqueIndex>> {
        // The primary key may have no index. It gets an empty name, which sorts first.
        let query = sql!(
            "SELECT '', name, pk FROM pragma_table_info(?) WHERE pk > 0 UNION ALL \
             SELECT l.name, i.name, i.seqno FROM pragma_index_list(?) l, pragma_index_info(l.name) i \
             WHERE l.`unique` AND NOT l.partial AND l.origin <> 'pk' ORDER BY 1, 3",
            &table.name,
            &table.name
        );
        read_unique_indexes(connection, &query)
    }

    fn index_prefixes(
        &self,
        connection: &mut Connection,
        table: &TableName,
    ) -> Result<Vec<String>> {
        let query = sql!(
            "SELECT name FROM pragma_table_info(?) WHERE pk = 1 UNION ALL \
             SELECT CASE WHEN l.partial THEN substr(s.sql, instr(s.sql, '(')) ELSE i.name END \
             FROM pragma_index_list(?) l, pragma_index_info(l.name) i, sqlite_schema s \
             WHERE i.seqno = 0 AND s.name = l.name",
            &table.name,
            &table.name
        );
        read_texts(connection, &query)
    }

    /// SQLite keeps only the whole definition of the table, so each expression names all columns.
    fn computed_columns(
        &self,
        connection: &mut Connection,
        table: &TableName,
    ) -> Result<Vec<ComputedColumn>> {
        let query = sql!(
            "SELECT c.name, s.sql FROM pragma_table_xinfo(?) c, sqlite_schema s \
             WHERE c.hidden > 1 AND s.name = ?",
            &table.name,
            &table.name
        );
        read_computed_columns(connection, &query)
    }

    fn update_triggers(
        &self,
        connection: &mut Connection,
        table: &TableName,
    ) -> Result<Vec<String>> {
        let query = sql!(
            "SELECT sql FROM sqlite_schema WHERE type = 'trigger' AND tbl_name = ? COLLATE NOCASE \
             AND substr(sql, 1, instr(lower(sql), 'begin')) LIKE '%update%'",
            &table.name
        );
        read_texts(connection, &query)
    }

    /// SQLite gives text as it was stored, without checking it.
    fn stored_bytes(
        &self,
        _connection: &mut Connection,
        column: &Column,
    ) -> Result<Option<String>> {
        Ok(Some(column.quoted.clone()))
    }

    /// Only the rows can show how an application spells a boolean in SQLite.
    fn false_as_text(&self, db: &Database, table: &str, column: &Column) -> Result<Option<String>> {
        if column.domain != Domain::Boolean {
            return Ok(None);
        }
        let query = Sql::raw(format!(
            "SELECT flag FROM (SELECT {} AS flag FROM {table} LIMIT 10000) \
             WHERE typeof(flag) = 'text' AND lower(flag) IN ('{}') LIMIT 1",
            column.quoted,
            words_for(false).join("', '")
        ));
        db.run(|connection| connection.first(&query, |record| Ok(record.text(0))))
    }
}

fn column(name: &str, quoted: &str, type_name: &str) -> Column {
    let format = match type_name.split('(').next().unwrap_or_default().trim() {
        "json" => CellFormat::Json,
        "decimal" | "numeric" => CellFormat::Decimal,
        "char" | "character" | "nchar" => CellFormat::Padded,
        "datetime" | "timestamp" => CellFormat::SpacedTime,
        _ => CellFormat::Plain,
    };
    Column {
        format,
        takes_any_type: true,
        size_expression: Some(format!("octet_length({quoted})")),
        ..Column::plain(name, quoted, domain(type_name))
    }
}

/// Returns what a type is meant for. Its name may be any text, and SQLite ignores its arguments.
fn domain(type_name: &str) -> Domain {
    let declared = DeclaredType {
        name: type_name,
        full: "",
    };
    if let Some(domain) = Domain::of_common_type(declared) {
        domain
    } else if declared.name_contains(&["int"]) {
        Domain::signed(64)
    } else if declared.name_contains(&["real", "floa", "doub", "dec", "num"]) {
        Domain::Number { most_digits: None }
    } else if declared.name_contains(&["date", "time"]) {
        Domain::Time { takes_words: true }
    } else {
        Domain::Raw
    }
}
