//! Reads PostgreSQL's catalogue, and maps its types.

use super::{PostgresDialect, TABLE_ID};
use crate::db::{Connection, Sql, sql};
use crate::error::Result;
use crate::source::table::column::{Cast, CellFormat, Column, LARGEST_ROW};
use crate::source::table::dialect::catalogue::{
    Catalogue, ComputedColumn, TableName, UniqueIndex, read_computed_columns, read_tables,
    read_texts, read_unique_indexes, select_from_null_row,
};
use crate::source::table::dialect::statements::Statements;
use crate::source::table::domain::{DeclaredType, Domain};
use crate::source::table::key::TableKey;

/// An expression for the name of the type `b`, which is `array` for every array.
const TYPE_NAME: &str = "CASE WHEN b.typcategory = 'A' THEN 'array' ELSE b.typname::text END";

/// The system column that tells which table a row is in.
const TABLE_COLUMN: &str = "tableoid";

impl Catalogue for PostgresDialect {
    fn tables(&self, connection: &mut Connection, schema: Option<&str>) -> Result<Vec<TableName>> {
        let all = sql!(
            "SELECT n.nspname::text, c.relname::text FROM pg_class c \
             JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.relkind IN ('r', 'p') AND "
        );
        let query = match schema {
            Some(schema) => all.and("n.nspname IN (?, lower(?))", [schema.into(), schema.into()]),
            None => all.and(
                "n.nspname <> 'pg_catalog' AND pg_table_is_visible(c.oid)",
                [],
            ),
        };
        read_tables(connection, &query)
    }

    fn columns(&self, connection: &mut Connection, table: &TableName) -> Result<Vec<Column>> {
        // `t` is the column's type, and `b` is its base type if `t` is a domain. An enum is spelt
        // with its labels, as MySQL spells it.
        let query = sql!(
            format!(
                "SELECT a.attname::text, {TYPE_NAME}, \
                 format_type(b.oid, -1), NOT a.attnotnull, COALESCE((SELECT 'enum(' || \
                 string_agg(quote_literal(enumlabel), ',' ORDER BY enumsortorder) || ')' FROM pg_enum \
                 WHERE enumtypid = b.oid), format_type(b.oid, greatest(a.atttypmod, t.typtypmod))) \
                 FROM pg_attribute a \
                 JOIN pg_type t ON t.oid = a.atttypid \
                 JOIN pg_type b ON b.oid = COALESCE(NULLIF(t.typbasetype, 0), t.oid) \
                 WHERE a.attrelid = {TABLE_ID} AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum"
            ),
            &table.schema,
            &table.name
        );
        connection.all(&query, |record| {
            let declared = DeclaredType {
                name: &record.text(1),
                full: &record.text(4),
            };
            Ok(Column {
                nullable: record.int(3)? == 1,
                ..column(&record.text(0), declared, &record.text(2))
            })
        })
    }

    fn system_columns(&self, key: &[String]) -> Vec<Column> {
        if !key.iter().any(|name| name == TABLE_COLUMN) {
            return Vec::new();
        }
        let declared = DeclaredType {
            name: "regclass",
            full: "",
        };
        vec![Column {
            // The table's name survives a dump and restore, and its number does not.
            read_expression: format!("{TABLE_COLUMN}::regclass::text"),
            nullable: false,
            is_system: true,
            hidden: true,
            ..column(TABLE_COLUMN, declared, "regclass")
        }]
    }

    fn query_columns(
        &self,
        connection: &mut Connection,
        query: &Sql<'_>,
        _table_columns: &[Column],
    ) -> Result<Vec<Column>> {
        let mut columns = Vec::new();
        for name in connection.column_names(&select_from_null_row("q.*", query))? {
            let type_id = format!("pg_typeof(q.{})", self.quote(&name));
            let list = format!(
                "(SELECT {TYPE_NAME} FROM pg_type b WHERE b.oid = {type_id}), format_type({type_id}, -1)"
            );
            columns.extend(
                connection.first(&select_from_null_row(&list, query), |record| {
                    let declared = DeclaredType {
                        name: &record.text(0),
                        full: "",
                    };
                    Ok(column(&name, declared, &record.text(1)))
                })?,
            );
        }
        Ok(columns)
    }

    fn unique_indexes(
        &self,
        connection: &mut Connection,
        table: &TableName,
    ) -> Result<Vec<UniqueIndex>> {
        let query = sql!(
            format!(
                "SELECT i.indexrelid::text, a.attname::text FROM pg_index i \
                 CROSS JOIN unnest(i.indkey) WITH ORDINALITY k (attnum, place) \
                 LEFT JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = k.attnum \
                 WHERE i.indrelid = {TABLE_ID} AND i.indisunique AND i.indisvalid \
                 AND i.indpred IS NULL AND k.place <= i.indnkeyatts \
                 ORDER BY i.indisprimary DESC, i.indexrelid, k.place"
            ),
            &table.schema,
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
            format!(
                "SELECT concat_ws(' ', pg_get_indexdef(indexrelid, 1, true), pg_get_expr(indpred, indrelid)) \
                 FROM pg_index WHERE indrelid = {TABLE_ID} AND indisvalid"
            ),
            &table.schema,
            &table.name
        );
        read_texts(connection, &query)
    }

    fn computed_columns(
        &self,
        connection: &mut Connection,
        table: &TableName,
    ) -> Result<Vec<ComputedColumn>> {
        let query = sql!(
            "SELECT column_name::text, generation_expression::text FROM information_schema.columns \
             WHERE table_schema = ? AND table_name = ? AND is_generated = 'ALWAYS'",
            &table.schema,
            &table.name
        );
        read_computed_columns(connection, &query)
    }

    fn update_triggers(
        &self,
        connection: &mut Connection,
        table: &TableName,
    ) -> Result<Vec<String>> {
        // These bits of `tgtype` mean FOR EACH ROW, BEFORE and UPDATE.
        let query = sql!(
            format!(
                "SELECT pg_get_triggerdef(t.oid) || ' ' || p.prosrc FROM pg_trigger t \
                 JOIN pg_proc p ON p.oid = t.tgfoid WHERE t.tgrelid = {TABLE_ID} AND t.tgtype & 19 = 19"
            ),
            &table.schema,
            &table.name
        );
        read_texts(connection, &query)
    }

    /// A parent under INHERITS shows its children's rows, which its indexes do not cover.
    /// Partitions are no such children, because a unique index covers all of them.
    fn why_key_is_shared(
        &self,
        connection: &mut Connection,
        table: &TableName,
        key: &TableKey,
    ) -> Result<Option<String>> {
        let descendants = sql!(
            format!(
                "WITH RECURSIVE family (id) AS (SELECT inhrelid FROM pg_inherits WHERE inhparent = {TABLE_ID} \
                 UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = id) \
                 SELECT n.nspname::text, c.relname::text FROM family JOIN pg_class c ON c.oid = id \
                 JOIN pg_namespace n ON n.oid = c.relnamespace WHERE NOT c.relispartition ORDER BY 1, 2"
            ),
            &table.schema,
            &table.name
        );
        let key = key.names();
        let is_within_key = |index: &UniqueIndex| {
            index
                .columns
                .iter()
                .all(|name| key.contains(&name.as_str()))
        };
        for child in read_tables(connection, &descendants)? {
            if !key.contains(&TABLE_COLUMN) {
                return Ok(Some(format!(
                    "`{}` inherits from `{}`, so one key may name a row in each. \
                     Set key = [\"{}\", \"{TABLE_COLUMN}\"], which tells the tables apart",
                    child.name,
                    table.name,
                    key.join("\", \"")
                )));
            }
            if !self
                .unique_indexes(connection, &child)?
                .iter()
                .any(is_within_key)
            {
                return Ok(Some(format!(
                    "`{}` inherits from `{}` but has no unique index on its key, since indexes are \
                     not inherited. Give it the same primary key",
                    child.name, table.name
                )));
            }
        }
        Ok(None)
    }

    fn stored_bytes(&self, connection: &mut Connection, column: &Column) -> Result<Option<String>> {
        let query = sql!("SELECT current_setting('server_encoding')");
        let encoding = connection.first(&query, |record| Ok(record.text(0)))?;
        Ok(match encoding.as_deref() {
            Some(encoding @ ("LATIN1" | "SQL_ASCII")) => {
                Some(format!("convert_to({}, '{encoding}')", column.quoted))
            }
            _ => None,
        })
    }
}

/// Returns a column whose bound values are cast to `cast_to`, which is its type without a length.
fn column(name: &str, declared: DeclaredType<'_>, cast_to: &str) -> Column {
    let quoted = PostgresDialect.quote(name);
    let (format, read_expression) = match declared.name {
        "int2" | "int4" | "int8" => (CellFormat::Integer, quoted.clone()),
        "bool" | "float4" | "float8" | "text" | "varchar" => (CellFormat::Plain, quoted.clone()),
        "date" | "timestamp" | "timestamptz" => (CellFormat::Plain, quoted.clone()),
        "bytea" => (CellFormat::Binary, quoted.clone()),
        "json" | "jsonb" => (CellFormat::Json, format!("{quoted}::text")),
        "array" => (CellFormat::Json, format!("to_json({quoted})::text")),
        "money" => (CellFormat::Plain, format!("{quoted}::numeric::text")),
        // This cast also trims a CHAR.
        _ => (CellFormat::Plain, format!("{quoted}::text")),
    };
    let mut cast = Cast::default();
    // Integers of any width compare as they are.
    if format != CellFormat::Integer {
        cast.after = format!("::{cast_to}");
    }
    Column {
        format,
        size_expression: size_expression(&quoted, &read_expression, declared),
        read_expression,
        cast,
        ..Column::plain(name, &quoted, domain(declared))
    }
}

fn size_expression(
    quoted: &str,
    read_expression: &str,
    declared: DeclaredType<'_>,
) -> Option<String> {
    /// A value that is stored in fewer bytes than this is taken to fit a row, even if compressed.
    const SURELY_SMALL: usize = 16 << 10;
    let is_short = declared
        .argument(0)
        .is_some_and(|length| length <= SURELY_SMALL);
    match declared.name {
        "varchar" | "bpchar" if is_short => None,
        // These have their length in a header, so the server does not read or unpack them.
        "text" | "varchar" | "bpchar" | "bytea" => Some(format!("octet_length({quoted})::int8")),
        "uuid" | "regclass" => None,
        // For other types, only the stored size is cheap to get, and it may be compressed. So the
        // text is measured only if that size does not settle whether the row is too large.
        _ => matches!(
            domain(declared),
            Domain::Text { .. } | Domain::Raw | Domain::Other
        )
        .then(|| {
            format!(
                "(CASE WHEN pg_column_size({quoted}) BETWEEN {SURELY_SMALL} AND {LARGEST_ROW} \
                 THEN octet_length({read_expression}) ELSE pg_column_size({quoted}) END)::int8"
            )
        }),
    }
}

fn domain(declared: DeclaredType<'_>) -> Domain {
    if let Some(domain) = Domain::of_common_type(declared) {
        return domain;
    }
    match declared.name {
        "bit" if declared.argument(0) == Some(1) => Domain::SingleBit,
        "int2" => Domain::signed(16),
        "int4" => Domain::signed(32),
        "int8" => Domain::signed(64),
        "numeric" => Domain::decimal(declared),
        "float4" | "float8" => Domain::Number { most_digits: None },
        "date" | "timestamp" | "timestamptz" => Domain::Time { takes_words: true },
        _ if declared.name_contains(&["bit", "binary", "blob"]) => Domain::Raw,
        _ => Domain::Other,
    }
}
