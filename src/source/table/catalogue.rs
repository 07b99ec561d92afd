//! Asking a database which tables, columns and unique indexes it has.

use super::domain::Domain;
use super::schema::Column;
use crate::db::{Connection, Dialect, Sql, sql};
use crate::error::Result;

/// A unique index: its name and its columns.
pub(super) type Index = (String, Vec<String>);

/// Each table's schema and name.
pub(super) fn tables(
    connection: &mut Connection,
    schema: Option<&str>,
) -> Result<Vec<(String, String)>> {
    let query = match (connection.dialect(), schema) {
        (Dialect::Sqlite, _) => {
            sql!(
                "SELECT 'main', name FROM sqlite_schema WHERE type = 'table' AND name NOT GLOB 'sqlite_*'"
            )
        }
        (Dialect::Postgres, _) => {
            let all = sql!(
                "SELECT n.nspname::text, c.relname::text FROM pg_class c \
                 JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.relkind IN ('r', 'p') AND "
            );
            match schema {
                Some(schema) => {
                    all.and("n.nspname IN (?, lower(?))", [schema.into(), schema.into()])
                }
                None => all.and(
                    "n.nspname <> 'pg_catalog' AND pg_table_is_visible(c.oid)",
                    [],
                ),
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

pub(super) const POSTGRES_KIND: &str =
    "CASE WHEN b.typcategory = 'A' THEN 'array' ELSE b.typname::text END";
pub(super) const POSTGRES_TABLE: &str = "format('%I.%I', ?, ?)::regclass";

/// A column as the catalogue lists it.
struct Entry {
    name: String,
    kind: String,
    detail: String,
    nullable: bool,
    declared: String,
}

pub(super) fn columns(
    connection: &mut Connection,
    schema: &str,
    table: &str,
) -> Result<Vec<Column>> {
    let dialect = connection.dialect();
    // Each gives a column's name, its kind of type, its type to cast to or its collation, whether it may be NULL,
    // and its type with its length or labels.
    let query = match dialect {
        Dialect::Sqlite => sql!(
            "SELECT name, lower(type), '', NOT `notnull` AND NOT (pk = 1 AND lower(type) = 'integer'), '' \
             FROM pragma_table_xinfo(?) WHERE hidden <> 1",
            table
        ),
        Dialect::Postgres => sql!(
            format!(
                "SELECT a.attname::text, {POSTGRES_KIND}, \
                 format_type(b.oid, -1), NOT a.attnotnull, COALESCE((SELECT 'enum(' || \
                 string_agg(quote_literal(enumlabel), ',' ORDER BY enumsortorder) || ')' FROM pg_enum \
                 WHERE enumtypid = b.oid), format_type(b.oid, greatest(a.atttypmod, t.typtypmod))) \
                 FROM pg_attribute a \
                 JOIN pg_type t ON t.oid = a.atttypid \
                 JOIN pg_type b ON b.oid = COALESCE(NULLIF(t.typbasetype, 0), t.oid) \
                 WHERE a.attrelid = {POSTGRES_TABLE} AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum"
            ),
            schema,
            table
        ),
        Dialect::Mysql => sql!(
            "SELECT COLUMN_NAME, DATA_TYPE, COALESCE(COLLATION_NAME, COLUMN_TYPE), IS_NULLABLE = 'YES', COLUMN_TYPE \
             FROM information_schema.COLUMNS \
             WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ? ORDER BY ORDINAL_POSITION",
            schema,
            table
        ),
    };
    let found = connection.all(&query, |row| {
        let (name, kind, detail) = (row.text(0), row.text(1), row.text(2));
        Ok(Entry {
            name,
            kind,
            detail,
            nullable: row.int(3)? == 1,
            declared: row.text(4),
        })
    })?;
    let mut definition = String::new();
    if dialect == Dialect::Mysql && found.iter().any(|entry| entry.kind == "longtext") {
        let show = format!(
            "SHOW CREATE TABLE {}.{}",
            dialect.quote(schema),
            dialect.quote(table)
        );
        definition = connection
            .first(&Sql::raw(show), |row| Ok(row.text(1)))?
            .unwrap_or_default();
    }
    let column = |Entry {
                      name,
                      kind,
                      detail,
                      nullable,
                      declared,
                  }| {
        // MariaDB's JSON is a LONGTEXT with this check.
        let is_json = definition.contains(&format!("json_valid({})", dialect.quote(&name)));
        let kind = if is_json { "json" } else { &kind };
        Column {
            domain: Domain::of(dialect, kind, &declared),
            ..Column::new(dialect, name, kind, &detail, nullable)
        }
    };
    Ok(found.into_iter().map(column).collect())
}

/// A column whose value the database works out.
pub(super) struct Computed {
    pub column: String,
    /// What it is generated from. `None` if it takes the time of each write.
    pub expression: Option<String>,
}

pub(super) fn computed(
    connection: &mut Connection,
    schema: &str,
    table: &str,
) -> Result<Vec<Computed>> {
    let query = match connection.dialect() {
        // SQLite keeps only the whole definition of the table, which names all columns.
        Dialect::Sqlite => sql!(
            "SELECT c.name, s.sql FROM pragma_table_xinfo(?) c, sqlite_schema s WHERE c.hidden > 1 AND s.name = ?",
            table,
            table
        ),
        Dialect::Postgres => sql!(
            "SELECT column_name::text, generation_expression::text FROM information_schema.columns \
             WHERE table_schema = ? AND table_name = ? AND is_generated = 'ALWAYS'",
            schema,
            table
        ),
        Dialect::Mysql => {
            let of_table = sql!(
                " FROM information_schema.COLUMNS WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ?",
                schema,
                table
            );
            let is_generated = "UPPER(EXTRA) LIKE '% GENERATED%'";
            // A server that is too old for generated columns has no GENERATION_EXPRESSION either.
            let generated = connection.number(
                Sql::raw("SELECT COUNT(*)")
                    .append(&of_table)
                    .push(" AND ")
                    .push(is_generated),
            )?;
            let expression = if generated > 0 {
                "GENERATION_EXPRESSION"
            } else {
                "''"
            };
            let mut query = Sql::raw(format!("SELECT COLUMN_NAME, {expression}"));
            query.append(&of_table).push(&format!(
                " AND (UPPER(EXTRA) LIKE '%ON UPDATE%' OR {is_generated})"
            ));
            query
        }
    };
    // MariaDB's system versioning sets its ROW START column at each write.
    let is_expression = |text: &String| !text.is_empty() && text != "ROW START";
    connection.all(&query, |row| {
        Ok(Computed {
            column: row.text(0),
            expression: Some(row.text(1)).filter(is_expression),
        })
    })
}

/// The source of each trigger that an UPDATE fires, as far as this user may see them.
pub(super) fn update_triggers(
    connection: &mut Connection,
    schema: &str,
    table: &str,
) -> Result<Vec<String>> {
    let query = match connection.dialect() {
        Dialect::Sqlite => sql!(
            "SELECT sql FROM sqlite_schema WHERE type = 'trigger' AND tbl_name = ? COLLATE NOCASE \
             AND substr(sql, 1, instr(lower(sql), 'begin')) LIKE '%update%'",
            table
        ),
        // These bits of `tgtype` mean FOR EACH ROW, BEFORE and UPDATE.
        Dialect::Postgres => sql!(
            format!(
                "SELECT pg_get_triggerdef(t.oid) || ' ' || p.prosrc FROM pg_trigger t \
                 JOIN pg_proc p ON p.oid = t.tgfoid WHERE t.tgrelid = {POSTGRES_TABLE} AND t.tgtype & 19 = 19"
            ),
            schema,
            table
        ),
        Dialect::Mysql => sql!(
            "SELECT ACTION_STATEMENT FROM information_schema.TRIGGERS WHERE EVENT_OBJECT_SCHEMA = ? \
             AND EVENT_OBJECT_TABLE = ? AND EVENT_MANIPULATION = 'UPDATE' AND ACTION_TIMING = 'BEFORE'",
            schema,
            table
        ),
    };
    connection.all(&query, |row| Ok(row.text(0)))
}

/// The primary key first.
pub(super) fn indexes(
    connection: &mut Connection,
    schema: &str,
    table: &str,
) -> Result<Vec<Index>> {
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
        (
            parts[0].0.clone(),
            parts.iter().map(|(_, column)| column.clone()).collect(),
        )
    };
    Ok(parts.chunk_by(|a, b| a.0 == b.0).map(index).collect())
}

/// What each index can look rows up by: its first column, and its condition if it is partial.
pub(super) fn index_heads(
    connection: &mut Connection,
    schema: &str,
    table: &str,
) -> Result<Vec<String>> {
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
