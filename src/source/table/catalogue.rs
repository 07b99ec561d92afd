//! Asking a database which tables, columns and unique indexes it has.

use super::shape::Column;
use crate::db::{Connection, Dialect, Sql, sql};
use crate::error::Result;

/// A unique index: its name and its columns.
pub(super) type Index = (String, Vec<String>);

/// Each table's schema and name.
pub(super) fn tables(connection: &mut Connection, schema: Option<&str>) -> Result<Vec<(String, String)>> {
    let query = match (connection.dialect(), schema) {
        (Dialect::Sqlite, _) => {
            sql!("SELECT 'main', name FROM sqlite_schema WHERE type = 'table' AND name NOT GLOB 'sqlite_*'")
        }
        (Dialect::Postgres, _) => {
            let all = sql!(
                "SELECT n.nspname::text, c.relname::text FROM pg_class c \
                 JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.relkind IN ('r', 'p') AND "
            );
            match schema {
                Some(schema) => all.and("n.nspname IN (?, lower(?))", [schema.into(), schema.into()]),
                None => all.and("n.nspname <> 'pg_catalog' AND pg_table_is_visible(c.oid)", []),
            }
        }
        (Dialect::Mysql, _) => sql!(
            "SELECT TABLE_SCHEMA, TABLE_NAME FROM information_schema.TABLES \
             WHERE TABLE_SCHEMA = COALESCE(?, DATABASE()) AND TABLE_TYPE NOT IN ('VIEW', 'SEQUENCE')",
            schema
        ),
    };
    let mut tables = connection.all(&query, |row| Ok((row.text(0), row.text(1))))?;
    tables.sort();
    Ok(tables)
}

pub(super) const POSTGRES_KIND: &str = "CASE WHEN b.typcategory = 'A' THEN 'array' ELSE b.typname::text END";
const POSTGRES_TABLE: &str = "format('%I.%I', ?, ?)::regclass";

pub(super) fn columns(connection: &mut Connection, schema: &str, table: &str) -> Result<Vec<Column>> {
    let dialect = connection.dialect();
    // Each gives a column's name, its kind of type, its full type or collation, and whether it may be NULL.
    let query = match dialect {
        Dialect::Sqlite => sql!(
            "SELECT name, lower(type), '', NOT `notnull` AND NOT (pk = 1 AND lower(type) = 'integer') \
             FROM pragma_table_xinfo(?) WHERE hidden <> 1",
            table
        ),
        Dialect::Postgres => sql!(
            format!(
                "SELECT a.attname::text, {POSTGRES_KIND}, \
                 format_type(b.oid, -1), NOT a.attnotnull FROM pg_attribute a \
                 JOIN pg_type t ON t.oid = a.atttypid \
                 JOIN pg_type b ON b.oid = COALESCE(NULLIF(t.typbasetype, 0), t.oid) \
                 WHERE a.attrelid = {POSTGRES_TABLE} AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum"
            ),
            schema,
            table
        ),
        Dialect::Mysql => sql!(
            "SELECT COLUMN_NAME, DATA_TYPE, COALESCE(COLLATION_NAME, COLUMN_TYPE), IS_NULLABLE = 'YES' \
             FROM information_schema.COLUMNS \
             WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ? ORDER BY ORDINAL_POSITION",
            schema,
            table
        ),
    };
    let found =
        connection.all(&query, |row| Ok((row.text(0), row.text(1), row.text(2), row.int(3)? == 1)))?;
    let mut definition = String::new();
    if dialect == Dialect::Mysql && found.iter().any(|(_, kind, ..)| kind == "longtext") {
        let show = format!("SHOW CREATE TABLE {}.{}", dialect.quote(schema), dialect.quote(table));
        definition = connection.first(&Sql::raw(show), |row| Ok(row.text(1)))?.unwrap_or_default();
    }
    let column = |(name, kind, detail, nullable): (String, String, String, bool)| {
        // MariaDB's JSON is a LONGTEXT with this check.
        let is_json = definition.contains(&format!("json_valid({})", dialect.quote(&name)));
        Column::new(dialect, name, if is_json { "json" } else { &kind }, &detail, nullable)
    };
    Ok(found.into_iter().map(column).collect())
}

/// The primary key first.
pub(super) fn indexes(connection: &mut Connection, schema: &str, table: &str) -> Result<Vec<Index>> {
    let query = match connection.dialect() {
        Dialect::Sqlite => sql!(
            "SELECT '', name, pk FROM pragma_table_info(?) WHERE pk > 0 UNION ALL \
             SELECT l.name, i.name, i.seqno FROM pragma_index_list(?) l, pragma_index_info(l.name) i \
             WHERE l.`unique` AND NOT l.partial AND l.origin <> 'pk' ORDER BY 1, 3",
            table,
            table
        ),
        Dialect::Postgres => sql!(
            format!(
                "SELECT i.indexrelid::text, a.attname::text FROM pg_index i \
                 CROSS JOIN unnest(i.indkey) WITH ORDINALITY k (attnum, place) \
                 LEFT JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = k.attnum \
                 WHERE i.indrelid = {POSTGRES_TABLE} AND i.indisunique AND i.indisvalid \
                 AND i.indpred IS NULL AND k.place <= i.indnkeyatts \
                 ORDER BY i.indisprimary DESC, i.indexrelid, k.place"
            ),
            schema,
            table
        ),
        Dialect::Mysql => sql!(
            "SELECT INDEX_NAME, COLUMN_NAME FROM information_schema.STATISTICS \
             WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ? AND NON_UNIQUE = 0 \
             ORDER BY INDEX_NAME <> 'PRIMARY', INDEX_NAME, SEQ_IN_INDEX",
            schema,
            table
        ),
    };
    let parts = connection.all(&query, |row| Ok((row.text(0), row.text(1))))?;
    let index = |parts: &[(String, String)]| {
        (parts[0].0.clone(), parts.iter().map(|(_, column)| column.clone()).collect())
    };
    Ok(parts.chunk_by(|a, b| a.0 == b.0).map(index).collect())
}

/// What each index can look rows up by: its first column, and its condition if it is partial.
pub(super) fn index_heads(connection: &mut Connection, schema: &str, table: &str) -> Result<Vec<String>> {
    let query = match connection.dialect() {
        Dialect::Sqlite => sql!(
            "SELECT name FROM pragma_table_info(?) WHERE pk = 1 UNION ALL \
             SELECT CASE WHEN l.partial THEN substr(s.sql, instr(s.sql, '(')) ELSE i.name END \
             FROM pragma_index_list(?) l, pragma_index_info(l.name) i, sqlite_schema s \
             WHERE i.seqno = 0 AND s.name = l.name",
            table,
            table
        ),
        Dialect::Postgres => sql!(
            format!(
                "SELECT concat_ws(' ', pg_get_indexdef(indexrelid, 1, true), pg_get_expr(indpred, indrelid)) \
                 FROM pg_index WHERE indrelid = {POSTGRES_TABLE} AND indisvalid"
            ),
            schema,
            table
        ),
        Dialect::Mysql => sql!(
            "SELECT COLUMN_NAME FROM information_schema.STATISTICS \
             WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ? AND SEQ_IN_INDEX = 1",
            schema,
            table
        ),
    };
    connection.all(&query, |row| Ok(row.text(0)))
}
