//! Reads MySQL's catalogue, and maps its types.

use super::MysqlDialect;
use crate::db::{Connection, Sql, sql};
use crate::error::Result;
use crate::source::table::column::{Cast, CellFormat, Column};
use crate::source::table::dialect::catalogue::{
    Catalogue, ComputedColumn, TableName, UniqueIndex, read_computed_columns, read_tables,
    read_texts, read_unique_indexes, select_from_null_row, shown_column,
};
use crate::source::table::dialect::statements::Statements;
use crate::source::table::domain::{DeclaredType, Domain};
use crate::source::table::key::TableKey;

/// The name that stands for the type of a query's column that is not text. MySQL cannot name that
/// type, but the driver decodes its values.
const UNNAMED_TYPE: &str = "value";

/// A column as `information_schema` lists it.
struct ListedColumn {
    name: String,
    type_name: String,
    full_type: String,
    /// The collation of a text column, and the full type of any other.
    collation_or_type: String,
    nullable: bool,
}

impl Catalogue for MysqlDialect {
    fn tables(&self, connection: &mut Connection, schema: Option<&str>) -> Result<Vec<TableName>> {
        let query = sql!(
            "SELECT TABLE_SCHEMA, TABLE_NAME FROM information_schema.TABLES \
             WHERE TABLE_SCHEMA = COALESCE(?, DATABASE()) AND TABLE_TYPE NOT IN ('VIEW', 'SEQUENCE')",
            schema
        );
        read_tables(connection, &query)
    }

    fn columns(&self, connection: &mut Connection, table: &TableName) -> Result<Vec<Column>> {
        let query = sql!(
            "SELECT COLUMN_NAME, DATA_TYPE, COLUMN_TYPE, COALESCE(COLLATION_NAME, COLUMN_TYPE), \
             IS_NULLABLE = 'YES' FROM information_schema.COLUMNS \
             WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ? ORDER BY ORDINAL_POSITION",
            &table.schema,
            &table.name
        );
        let all_listed = connection.all(&query, |record| {
            Ok(ListedColumn {
                name: record.text(0),
                type_name: record.text(1),
                full_type: record.text(2),
                collation_or_type: record.text(3),
                nullable: record.int(4)? == 1,
            })
        })?;
        // MariaDB's JSON is a LONGTEXT with a check, which only the table's definition shows.
        let mut definition = String::new();
        if all_listed
            .iter()
            .any(|listed| listed.type_name == "longtext")
        {
            let show = Sql::raw(format!("SHOW CREATE TABLE {}", self.quote_table(table)));
            definition = connection
                .first(&show, |record| Ok(record.text(1)))?
                .unwrap_or_default();
        }
        let mut columns = Vec::new();
        for listed in all_listed {
            let is_json = definition.contains(&format!("json_valid({})", self.quote(&listed.name)));
            let declared = DeclaredType {
                name: if is_json { "json" } else { &listed.type_name },
                full: &listed.full_type,
            };
            columns.push(Column {
                nullable: listed.nullable,
                ..column(&listed.name, declared, &listed.collation_or_type)
            });
        }
        Ok(columns)
    }

    /// MySQL tells only whether a result's column is text, and its collation.
    fn query_columns(
        &self,
        connection: &mut Connection,
        query: &Sql<'_>,
        table_columns: &[Column],
    ) -> Result<Vec<Column>> {
        let mut columns = Vec::new();
        for name in connection.column_names(&select_from_null_row("q.*", query))? {
            let value = format!("q.{}", self.quote(&name));
            let list = format!(
                "IF(CHARSET({value}) = 'binary', '{UNNAMED_TYPE}', 'varchar'), COLLATION({value})"
            );
            columns.extend(
                connection.first(&select_from_null_row(&list, query), |record| {
                    let declared = DeclaredType {
                        name: &record.text(0),
                        full: "",
                    };
                    let described = column(&name, declared, &record.text(1));
                    if let Some(of_table) = shown_column(table_columns, &name)
                        && (of_table.format == CellFormat::Json
                            || of_table.is_text() == described.is_text())
                    {
                        return Ok(of_table.clone());
                    }
                    Ok(described)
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
            "SELECT INDEX_NAME, COLUMN_NAME FROM information_schema.STATISTICS \
             WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ? AND NON_UNIQUE = 0 \
             ORDER BY INDEX_NAME <> 'PRIMARY', INDEX_NAME, SEQ_IN_INDEX",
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
            "SELECT COLUMN_NAME FROM information_schema.STATISTICS \
             WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ? AND SEQ_IN_INDEX = 1",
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
        let select = |list: &str, condition: &str| {
            sql!(
                format!(
                    "SELECT {list} FROM information_schema.COLUMNS \
                     WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ? AND {condition}"
                ),
                &table.schema,
                &table.name
            )
        };
        let is_generated = "UPPER(EXTRA) LIKE '% GENERATED%'";
        let is_computed = format!("(UPPER(EXTRA) LIKE '%ON UPDATE%' OR {is_generated})");
        // A server that is too old for generated columns has no GENERATION_EXPRESSION either.
        let list = if connection.number(&select("COUNT(*)", is_generated))? > 0 {
            "COLUMN_NAME, GENERATION_EXPRESSION"
        } else {
            "COLUMN_NAME, ''"
        };
        let mut columns = read_computed_columns(connection, &select(list, &is_computed))?;
        for column in &mut columns {
            // MariaDB's system versioning sets its ROW START column at each write.
            if column.expression.as_deref() == Some("ROW START") {
                column.expression = None;
            }
        }
        Ok(columns)
    }

    fn update_triggers(
        &self,
        connection: &mut Connection,
        table: &TableName,
    ) -> Result<Vec<String>> {
        let query = sql!(
            "SELECT ACTION_STATEMENT FROM information_schema.TRIGGERS WHERE EVENT_OBJECT_SCHEMA = ? \
             AND EVENT_OBJECT_TABLE = ? AND EVENT_MANIPULATION = 'UPDATE' AND ACTION_TIMING = 'BEFORE'",
            &table.schema,
            &table.name
        );
        read_texts(connection, &query)
    }

    fn why_key_is_shared(
        &self,
        connection: &mut Connection,
        table: &TableName,
        _key: &TableKey,
    ) -> Result<Option<String>> {
        let is_merge = sql!(
            "SELECT UPPER(ENGINE) = 'MRG_MYISAM' FROM information_schema.TABLES \
             WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ?",
            &table.schema,
            &table.name
        );
        if connection.number(&is_merge)? != 1 {
            return Ok(None);
        }
        Ok(Some(format!(
            "`{}` is a MERGE table, so one key may name a row in each of its tables. \
             Give each of those a job of its own",
            table.name
        )))
    }

    fn stored_bytes(
        &self,
        _connection: &mut Connection,
        column: &Column,
    ) -> Result<Option<String>> {
        // The cast of a text column names its character set.
        if !column.cast.after.contains("latin1") {
            return Ok(None);
        }
        Ok(Some(format!("CAST({} AS BINARY)", column.quoted)))
    }
}

fn column(name: &str, declared: DeclaredType<'_>, collation_or_type: &str) -> Column {
    let quoted = MysqlDialect.quote(name);
    let mut column = Column::plain(name, &quoted, domain(declared));
    (column.format, column.read_expression) = how_to_read(&quoted, declared);
    column.cast = cast(declared.name, collation_or_type);
    let is_large =
        ["mediumtext", "longtext", "mediumblob", "longblob", "json"].contains(&declared.name);
    if is_large || is_geometry(declared) {
        column.size_expression = Some(format!("LENGTH({quoted})"));
    }
    // MySQL sorts these by their number, but compares them as text.
    if matches!(declared.name, "enum" | "set") {
        column.sort_expression = format!("CONCAT({quoted})");
    }
    // Other types may lose something when they are read. For example, a TIMESTAMP comes with no
    // offset, and text in a legacy character set has `?` for what cannot be converted.
    column.is_exact = declared.name.ends_with("int")
        || declared.name.ends_with("binary")
        || (column.is_text() && collation_or_type.starts_with("utf8"));
    column
}

/// Returns the format of a column's cells, and the expression that reads them.
fn how_to_read(quoted: &str, declared: DeclaredType<'_>) -> (CellFormat, String) {
    let as_it_is = |format| (format, quoted.to_owned());
    match declared.name {
        "tinyint" | "smallint" | "mediumint" | "int" | "bigint" | "year" => {
            as_it_is(CellFormat::Integer)
        }
        "bit" => (CellFormat::Integer, format!("CAST({quoted} AS UNSIGNED)")),
        "float" | "double" | "decimal" | "date" | "datetime" | "timestamp" | UNNAMED_TYPE => {
            as_it_is(CellFormat::Plain)
        }
        "char" => as_it_is(CellFormat::Padded),
        "json" => as_it_is(CellFormat::Json),
        name if name == "varchar" || name.ends_with("text") => as_it_is(CellFormat::Text),
        name if name == "vector" || is_bytes(name) => as_it_is(CellFormat::Binary),
        _ if is_geometry(declared) => (CellFormat::Text, format!("ST_AsText({quoted})")),
        _ => (CellFormat::Text, format!("CAST({quoted} AS CHAR)")),
    }
}

fn is_geometry(declared: DeclaredType<'_>) -> bool {
    declared.name_contains(&["geom", "point", "linestring", "polygon"])
}

fn is_bytes(type_name: &str) -> bool {
    type_name.ends_with("binary") || type_name.ends_with("blob")
}

fn cast(type_name: &str, collation_or_type: &str) -> Cast {
    let to = |target: &str| Cast {
        before: "CAST(".to_owned(),
        after: format!(" AS {target})"),
    };
    // Without the DECIMAL, MySQL would cut bound text down to 2^63 on the way to UNSIGNED.
    let to_unsigned = || Cast {
        before: "CAST(CAST(".to_owned(),
        after: " AS DECIMAL(20)) AS UNSIGNED)".to_owned(),
    };
    match type_name {
        // MySQL would compare a number with text as two floats.
        "decimal" => to(collation_or_type.split(' ').next().unwrap_or_default()),
        "float" => to("FLOAT"),
        "bit" => to_unsigned(),
        "bigint" if collation_or_type.contains("unsigned") => to_unsigned(),
        name if is_bytes(name) => to("BINARY"),
        // A collation's name begins with that of its character set.
        _ => match collation_or_type.split_once('_') {
            Some((charset, _)) => Cast {
                before: "CONVERT(".to_owned(),
                after: format!(" USING {charset}) COLLATE {collation_or_type}"),
            },
            None => Cast::default(),
        },
    }
}

fn domain(declared: DeclaredType<'_>) -> Domain {
    if let Some(domain) = Domain::of_common_type(declared) {
        return domain;
    }
    let integer = if declared.full.contains("unsigned") {
        Domain::unsigned
    } else {
        Domain::signed
    };
    match declared.name {
        "tinyint" => integer(8),
        "smallint" => integer(16),
        "mediumint" => integer(24),
        "int" => integer(32),
        "bigint" => integer(64),
        "bit" => Domain::unsigned(declared.argument(0).unwrap_or(64)),
        "decimal" => Domain::decimal(declared),
        "float" | "double" => Domain::Number { most_digits: None },
        "date" | "datetime" | "timestamp" => Domain::Time { takes_words: false },
        name if is_bytes(name) => Domain::Raw,
        _ => Domain::Other,
    }
}
