//! The columns and the key of a table or a query.

use super::catalogue::{Index, POSTGRES_KIND, columns, indexes, tables};
use super::children::{TABLE_COLUMN, table_column};
use super::codec::Kind;
use super::domain::Domain;
use super::keys;
use crate::config::{ConfigLocation, SourceSettings};
use crate::db::{Connection, Database, Dialect, Sql, sql};
use crate::error::{Error, Result, suggest};

#[derive(Debug, Clone)]
pub(super) struct Column {
    pub name: String,
    pub quoted: String,
    /// `"name":`
    pub json_name: String,
    pub kind: Kind,
    pub domain: Domain,
    /// The expression that reads it in a type which the driver decodes.
    pub reader: String,
    /// The expression that sorts it as it compares with a bound value.
    pub sorter: String,
    /// What goes before and after a bound value to give it this column's type.
    pub cast: (String, String),
    pub nullable: bool,
    /// Whether empty text is a value for it.
    pub is_text: bool,
    /// Whether each value that is read from it surely finds its row again.
    pub is_exact: bool,
    /// Left out of the payload by `columns`.
    pub hidden: bool,
    /// What its bytes are, where the database has that wrong.
    pub encoding: Option<&'static encoding_rs::Encoding>,
}

impl Column {
    /// `kind` is the kind of type, and `detail` the full type or, on MySQL, the collation.
    pub fn new(dialect: Dialect, name: String, kind: &str, detail: &str, nullable: bool) -> Self {
        let quoted = dialect.quote(&name);
        let cast = keys::cast(dialect, kind, detail);
        // MySQL sorts these by their number, and compares them as text.
        let sorter = if matches!(kind, "enum" | "set") {
            format!("CONCAT({quoted})")
        } else {
            quoted.clone()
        };
        let is_text = ["char", "text", "clob"]
            .iter()
            .any(|word| kind.contains(word));
        // MySQL gives a TIMESTAMP with no offset, and `?` for what a legacy charset cannot convert.
        let is_exact = dialect != Dialect::Mysql
            || kind.ends_with("int")
            || kind.ends_with("binary")
            || is_text && detail.starts_with("utf8");
        let domain = Domain::of(dialect, kind, "");
        let (kind, reader) = Kind::of(dialect, &quoted, kind);
        let json_name = format!("{}:", serde_json::Value::from(name.as_str()));
        Self {
            name,
            quoted,
            json_name,
            kind,
            domain,
            reader,
            sorter,
            cast,
            nullable,
            is_text,
            is_exact,
            hidden: false,
            encoding: None,
        }
    }
}

#[derive(Debug)]
pub(super) struct TableSchema {
    pub dialect: Dialect,
    pub name: String,
    /// With its schema.
    pub quoted: String,
    pub schema: String,
    pub columns: Vec<Column>,
    /// Places in `columns`.
    pub key: Vec<usize>,
    /// `None` for a query, which has neither an index nor row versions.
    pub key_index: Option<String>,
}

impl TableSchema {
    pub fn read(
        db: &Database,
        settings: &SourceSettings,
        location: &ConfigLocation,
    ) -> Result<Self> {
        let dialect = db.dialect();
        let located = db
            .run(|connection| locate(connection, &settings.table))
            .map_err(|error| match error {
                Error::Usage(cause) => location.child("url").error(cause),
                other => other,
            })?;
        let (schema, name) = &located.map_err(|known| {
            location.child("table").error(format!(
                "{} has no table `{}`. {known}",
                settings.url, settings.table
            ))
        })?;

        let (columns, indexes) = db.run(|connection| {
            Ok((
                columns(connection, schema, name)?,
                indexes(connection, schema, name)?,
            ))
        })?;
        let quoted = format!("{}.{}", dialect.quote(schema), dialect.quote(name));
        let mut shape = Self {
            dialect,
            name: name.clone(),
            schema: schema.clone(),
            quoted,
            columns,
            key: Vec::new(),
            key_index: None,
        };
        if dialect == Dialect::Postgres && settings.key.iter().any(|name| name == TABLE_COLUMN) {
            shape.columns.push(table_column());
        }
        shape.choose_key(&settings.key, indexes, &location.child("key"))?;
        if let Some(cause) = db.run(|connection| shape.key_is_shared(connection))? {
            return Err(location.child("table").error(cause));
        }
        shape.choose_columns(&settings.columns, &location.child("columns"))?;
        if let Some(encoding) = settings.encoding {
            shape.reinterpret(db, encoding.0, &location.child("encoding"))?;
        }
        Ok(shape)
    }

    /// The shape of a query's result. `query` is in brackets.
    pub fn of_query(&self, connection: &mut Connection, query: &Sql<'_>) -> Result<Self> {
        let dialect = self.dialect;
        // One row of NULLs, since drivers tell names and types only along with a row.
        let one_row = |list: &str| {
            let mut sql = Sql::raw(format!(
                "SELECT {list} FROM (SELECT 1) pitcher_one LEFT JOIN (SELECT * FROM "
            ));
            sql.append(query).push(" pitcher_query LIMIT 0) q ON 1 = 0");
            sql
        };
        let mut columns = Vec::new();
        for name in connection.column_names(&one_row("q.*"))? {
            let quoted = format!("q.{}", dialect.quote(&name));
            let list = match dialect {
                Dialect::Sqlite => "'', ''".to_owned(),
                Dialect::Postgres => format!(
                    "(SELECT {POSTGRES_KIND} FROM pg_type b WHERE b.oid = pg_typeof({quoted})), format_type(pg_typeof({quoted}), -1)"
                ),
                Dialect::Mysql => {
                    format!(
                        "IF(CHARSET({quoted}) = 'binary', 'value', 'varchar'), COLLATION({quoted})"
                    )
                }
            };
            let (kind, detail) = connection
                .first(&one_row(&list), |row| Ok((row.text(0), row.text(1))))?
                .unwrap_or_default();
            // These two tell little of a result's types, so the table's column of that name stands in.
            let namesake = self
                .columns
                .iter()
                .find(|column| column.name == name && !column.hidden);
            let namesake = namesake.filter(|column| {
                dialect == Dialect::Sqlite
                    || dialect == Dialect::Mysql
                        && (column.kind == Kind::Json || column.is_text == (kind == "varchar"))
            });
            columns.push(
                namesake
                    .cloned()
                    .unwrap_or_else(|| Column::new(dialect, name, &kind, &detail, true)),
            );
        }
        let (name, quoted, schema) = ("the query".to_owned(), String::new(), String::new());
        Ok(Self {
            dialect,
            name,
            quoted,
            schema,
            columns,
            key: Vec::new(),
            key_index: None,
        })
    }

    fn choose_columns(&mut self, wanted: &[String], location: &ConfigLocation) -> Result<()> {
        let wanted = wanted
            .iter()
            .map(|name| self.position(name, location))
            .collect::<Result<Vec<_>>>()?;
        for (position, column) in self.columns.iter_mut().enumerate() {
            column.hidden |= !wanted.is_empty() && !wanted.contains(&position);
            if column.hidden && !self.key.contains(&position) {
                column.reader = "NULL".to_owned();
            }
        }
        Ok(())
    }

    /// Reads the bytes of the text that the database would convert wrongly.
    fn reinterpret(
        &mut self,
        db: &Database,
        encoding: &'static encoding_rs::Encoding,
        location: &ConfigLocation,
    ) -> Result<()> {
        let mut stored = String::new();
        if self.dialect == Dialect::Postgres {
            let query = sql!("SELECT current_setting('server_encoding')");
            stored = db
                .run(|connection| connection.first(&query, |row| Ok(row.text(0))))?
                .unwrap_or_default();
        }
        let texts = self.columns.iter_mut().enumerate();
        for (_, column) in texts.filter(|(position, column)| {
            column.is_text && !column.hidden && !self.key.contains(position)
        }) {
            column.reader = match self.dialect {
                Dialect::Sqlite => column.quoted.clone(),
                Dialect::Mysql if column.cast.1.contains("latin1") => {
                    format!("CAST({} AS BINARY)", column.quoted)
                }
                Dialect::Postgres if ["LATIN1", "SQL_ASCII"].contains(&stored.as_str()) => {
                    format!("convert_to({}, '{stored}')", column.quoted)
                }
                _ => continue,
            };
            column.encoding = Some(encoding);
        }
        match self.columns.iter().any(|column| column.encoding.is_some()) {
            true => Ok(()),
            false => Err(location.error(
                "no text column is latin1 or SQL_ASCII, so the server converts them all. Remove it",
            )),
        }
    }

    pub fn find(&self, name: &str) -> Option<&Column> {
        Some(&self.columns[find(name.trim(), self.names())?])
    }

    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.columns.iter().map(|column| column.name.as_str())
    }

    /// The hint for SQL that the server refused.
    pub fn list_of_columns(&self) -> String {
        format!(
            "The columns are {}",
            self.names().collect::<Vec<_>>().join(", ")
        )
    }

    pub fn key_columns(&self) -> impl Iterator<Item = &Column> + Clone {
        self.key.iter().map(|location| &self.columns[*location])
    }

    pub fn has_exact_key(&self) -> bool {
        self.key_columns().all(|column| column.is_exact)
    }

    pub fn position(&self, name: &str, location: &ConfigLocation) -> Result<usize> {
        find(name, self.names()).ok_or_else(|| {
            location.error(format!(
                "`{}` has no column `{name}`. {}",
                self.name,
                suggest(name, self.names())
            ))
        })
    }

    /// Only an index can promise that a key names one row, and so that no other row is deleted.
    fn choose_key(
        &mut self,
        wanted: &[String],
        mut indexes: Vec<Index>,
        location: &ConfigLocation,
    ) -> Result<()> {
        let places = |names: &[String]| -> Result<Vec<usize>> {
            names
                .iter()
                .map(|name| self.position(name, location))
                .collect()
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
            let known: Vec<_> = indexes
                .iter()
                .map(|(_, columns)| format!("({})", columns.join(", ")))
                .collect();
            let fix = match known.is_empty() {
                true => "Add a primary key or a unique index".to_owned(),
                false => format!("Its unique keys are {}", known.join(", ")),
            };
            let such = if wanted.is_empty() {
                ""
            } else {
                " on these columns"
            };
            return Err(location.error(format!("`{}` has no unique key{such}. {fix}", self.name)));
        };
        (self.key_index, self.key) = (Some(index), if wanted.is_empty() { key } else { wanted });
        Ok(())
    }
}

/// The schema and the name of the table that a setting names, or else a hint at the tables that exist.
pub(super) fn locate(
    connection: &mut Connection,
    setting: &str,
) -> Result<Result<(String, String), String>> {
    let unquote = |name: &str| name.trim().trim_matches(['"', '`']).to_owned();
    let (schema, table) = match setting.split_once('.') {
        Some((schema, table)) => (Some(unquote(schema)), unquote(table)),
        None => (None, unquote(setting)),
    };
    let tables = tables(connection, schema.as_deref())?;
    let names = || tables.iter().map(|(_, name)| name.as_str());
    Ok(find(&table, names())
        .map(|found| tables[found].clone())
        .ok_or_else(|| suggest(&table, names())))
}

/// The name itself, or else the name in another case.
fn find<'a>(wanted: &str, mut names: impl Iterator<Item = &'a str> + Clone) -> Option<usize> {
    let exact = names.clone().position(|name| name == wanted);
    exact.or_else(|| names.position(|name| name.eq_ignore_ascii_case(wanted)))
}
