//! A table's columns and key, as its database describes them.

use super::codec::Kind;
use super::keys;
use crate::config::{Place, SourceSettings};
use crate::db::{Connection, Database, Dialect, Sql, sql};
use crate::error::{Error, Result, suggest};

#[derive(Debug)]
pub(super) struct Column {
    pub name: String,
    pub quoted: String,
    /// `"name":`
    pub json_name: String,
    pub kind: Kind,
    /// The expression that reads it in a type which the driver decodes.
    pub reader: String,
    /// The expression that sorts it as it compares with a bound value.
    pub sorter: String,
    /// What goes before and after a bound value to give it this column's type.
    pub cast: (String, String),
    pub nullable: bool,
}

#[derive(Debug)]
pub(super) struct Shape {
    pub dialect: Dialect,
    pub name: String,
    /// With its schema.
    pub quoted: String,
    /// The same for everyone who names this table, however they spell it.
    pub identity: String,
    pub columns: Vec<Column>,
    /// Places in `columns`.
    pub key: Vec<usize>,
    pub key_index: String,
}

/// A unique index: its name and its columns.
type Index = (String, Vec<String>);

impl Shape {
    pub fn read(db: &Database, settings: &SourceSettings, place: &Place) -> Result<Self> {
        let dialect = db.dialect();
        let unquote = |name: &str| name.trim().trim_matches(['"', '`']).to_owned();
        let (schema, table) = match settings.table.split_once('.') {
            Some((schema, table)) => (Some(unquote(schema)), unquote(table)),
            None => (None, unquote(&settings.table)),
        };
        let tables =
            db.run(|connection| tables(connection, schema.as_deref())).map_err(|error| match error {
                Error::Usage(cause) => place.child("url").error(cause),
                other => other,
            })?;
        let names = || tables.iter().map(|(_, name)| name.as_str());
        let (schema, name) = &tables[find(&table, names()).ok_or_else(|| {
            let known = suggest(&table, names());
            place.child("table").error(format!("{} has no table `{}`. {known}", settings.url, settings.table))
        })?];

        let (columns, indexes) = db
            .run(|connection| Ok((columns(connection, schema, name)?, indexes(connection, schema, name)?)))?;
        let quoted = format!("{}.{}", dialect.quote(schema), dialect.quote(name));
        let mut shape = Self {
            dialect,
            name: name.clone(),
            identity: format!("{schema}.{name}"),
            quoted,
            columns,
            key: Vec::new(),
            key_index: String::new(),
        };
        shape.choose_key(&settings.key, indexes, &place.child("key"))?;
        Ok(shape)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.columns.iter().map(|column| column.name.as_str())
    }

    pub fn key_columns(&self) -> impl Iterator<Item = &Column> + Clone {
        self.key.iter().map(|place| &self.columns[*place])
    }

    pub fn position(&self, name: &str, place: &Place) -> Result<usize> {
        find(name, self.names()).ok_or_else(|| {
            place.error(format!("`{}` has no column `{name}`. {}", self.name, suggest(name, self.names())))
        })
    }

    /// Only an index can promise that a key names one row, and so that no other row is deleted.
    fn choose_key(&mut self, wanted: &[String], mut indexes: Vec<Index>, place: &Place) -> Result<()> {
        let places = |names: &[String]| -> Result<Vec<usize>> {
            names.iter().map(|name| self.position(name, place)).collect()
        };
        let wanted = places(wanted)?;
        // An index on an expression names no column.
        indexes.retain(|(_, columns)| places(columns).is_ok());
        let mut candidates = Vec::new();
        for (name, columns) in &indexes {
            let key = places(columns)?;
            if wanted.is_empty() || key.iter().all(|column| wanted.contains(column)) {
                candidates.push((name.clone(), key));
            }
        }
        let nullable = |key: &[usize]| key.iter().any(|column| self.columns[*column].nullable);
        let Some((index, key)) = candidates.into_iter().min_by_key(|(_, key)| nullable(key)) else {
            let known: Vec<_> =
                indexes.iter().map(|(_, columns)| format!("({})", columns.join(", "))).collect();
            let fix = match known.is_empty() {
                true => "Add a primary key or a unique index".to_owned(),
                false => format!("Its unique keys are {}", known.join(", ")),
            };
            let such = if wanted.is_empty() { "" } else { " on these columns" };
            return Err(place.error(format!("`{}` has no unique key{such}. {fix}", self.name)));
        };
        (self.key_index, self.key) = (index, if wanted.is_empty() { key } else { wanted });
        Ok(())
    }
}

/// The name itself, or else the name in another case.
fn find<'a>(wanted: &str, mut names: impl Iterator<Item = &'a str> + Clone) -> Option<usize> {
    let exact = names.clone().position(|name| name == wanted);
    exact.or_else(|| names.position(|name| name.eq_ignore_ascii_case(wanted)))
}

/// Each table's schema and name.
fn tables(connection: &mut Connection, schema: Option<&str>) -> Result<Vec<(String, String)>> {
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

const POSTGRES_TABLE: &str = "format('%I.%I', ?, ?)::regclass";

fn columns(connection: &mut Connection, schema: &str, table: &str) -> Result<Vec<Column>> {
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
                "SELECT a.attname::text, CASE WHEN b.typcategory = 'A' THEN 'array' ELSE b.typname::text END, \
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
    let column = |(name, kind, full_type, nullable): (String, String, String, bool)| {
        let quoted = dialect.quote(&name);
        // MariaDB's JSON is a LONGTEXT with this check.
        let kind = if definition.contains(&format!("json_valid({quoted})")) { "json" } else { &kind };
        let cast = keys::cast(dialect, kind, &full_type);
        // MySQL sorts these by their number, and compares them as text.
        let sorter =
            if matches!(kind, "enum" | "set") { format!("CONCAT({quoted})") } else { quoted.clone() };
        let (kind, reader) = Kind::of(dialect, &quoted, kind);
        let json_name = format!("{}:", serde_json::Value::from(name.as_str()));
        Column { name, quoted, json_name, kind, reader, sorter, cast, nullable }
    };
    Ok(found.into_iter().map(column).collect())
}

/// The primary key first.
fn indexes(connection: &mut Connection, schema: &str, table: &str) -> Result<Vec<Index>> {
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
