//! The columns and the key of a table or a query, and the SELECTs that read its rows.

use std::fmt::Display;
use std::sync::Arc;

use super::column::Column;
use super::dialect::{
    self, KeyStatement, RowLimit, RowVersions, TableDialect, TableName, UniqueIndex,
};
use super::key::TableKey;
use super::payload::write_payload;
use crate::config::{ConfigLocation, SourceSettings};
use crate::db::{Connection, Database, Record, Sql};
use crate::error::{Error, Result, suggest};
use crate::message::{Key, Row};

pub(crate) struct TableSchema {
    pub dialect: Arc<dyn TableDialect>,
    pub table: TableName,
    /// What follows FROM: the table's quoted name with its schema, or a query with an alias.
    pub quoted: String,
    pub columns: Vec<Column>,
    pub key: TableKey,
}

impl TableSchema {
    /// Reads the schema of the table that `settings` name, and applies `key`, `columns` and
    /// `encoding` to it.
    pub fn read(
        db: &Database,
        settings: &SourceSettings,
        location: &ConfigLocation,
    ) -> Result<Self> {
        let dialect = dialect::for_url(&settings.url);
        let table = require_table(db, &*dialect, settings, location)?;
        let columns = db.run(|connection| dialect.columns(connection, &table))?;
        let indexes = db.run(|connection| dialect.unique_indexes(connection, &table))?;
        let mut schema = Self {
            quoted: dialect.quote_table(&table),
            dialect,
            table,
            columns,
            key: TableKey::default(),
        };
        schema
            .columns
            .extend(schema.dialect.system_columns(&settings.key));
        schema.key = schema.choose_key(&settings.key, indexes, &location.child("key"))?;
        let shared = db.run(|connection| {
            schema
                .dialect
                .why_key_is_shared(connection, &schema.table, &schema.key)
        })?;
        if let Some(cause) = shared {
            return Err(location.child("table").error(cause));
        }
        schema.hide_other_columns(&settings.columns, &location.child("columns"))?;
        if let Some(encoding) = settings.encoding {
            schema.read_text_as(db, encoding.0, &location.child("encoding"))?;
        }
        Ok(schema)
    }

    /// Returns the schema of the result of `query`, which is in brackets. It has no key yet.
    pub fn of_query(&self, connection: &mut Connection, query: &Sql<'_>) -> Result<Self> {
        Ok(Self {
            dialect: Arc::clone(&self.dialect),
            table: TableName {
                schema: String::new(),
                name: "the query".to_owned(),
            },
            quoted: String::new(),
            columns: self
                .dialect
                .query_columns(connection, query, &self.columns)?,
            key: TableKey::default(),
        })
    }

    /// Returns the key that is made of the `wanted` columns, or the best unique index if none are
    /// named. Only an index can promise that a key names one row, so that no other row is deleted.
    fn choose_key(
        &self,
        wanted: &[String],
        mut indexes: Vec<UniqueIndex>,
        location: &ConfigLocation,
    ) -> Result<TableKey> {
        let wanted = self.positions(wanted, location)?;
        // An index on an expression names no column.
        indexes.retain(|index| self.positions(&index.columns, location).is_ok());
        let mut candidates = Vec::new();
        for index in &indexes {
            let positions = self.positions(&index.columns, location)?;
            if wanted.is_empty() || positions.iter().all(|position| wanted.contains(position)) {
                candidates.push(TableKey::new(
                    &self.columns,
                    positions,
                    Some(index.name.clone()),
                ));
            }
        }
        // This is the first index with no nullable column, or else the first of all.
        match candidates.into_iter().min_by_key(TableKey::is_nullable) {
            Some(best) if wanted.is_empty() => Ok(best),
            Some(best) => Ok(TableKey::new(&self.columns, wanted, best.index)),
            None => {
                let name = &self.table.name;
                let such = if wanted.is_empty() {
                    ""
                } else {
                    " on these columns"
                };
                let fix = hint_at_keys(&indexes);
                Err(location.error(format!("`{name}` has no unique key{such}. {fix}")))
            }
        }
    }

    /// Leaves all but the `wanted` columns out of the payload, unless none are named.
    fn hide_other_columns(&mut self, wanted: &[String], location: &ConfigLocation) -> Result<()> {
        let wanted = self.positions(wanted, location)?;
        for (position, column) in self.columns.iter_mut().enumerate() {
            if !wanted.is_empty() && !wanted.contains(&position) {
                column.hidden = true;
            }
            if column.hidden && !self.key.positions.contains(&position) {
                column.read_expression = "NULL".to_owned();
            }
        }
        Ok(())
    }

    /// Has the text that the database would convert wrongly read as bytes in `encoding`.
    fn read_text_as(
        &mut self,
        db: &Database,
        encoding: &'static encoding_rs::Encoding,
        location: &ConfigLocation,
    ) -> Result<()> {
        for (position, column) in self.columns.iter_mut().enumerate() {
            if !column.is_text() || column.hidden || self.key.positions.contains(&position) {
                continue;
            }
            let stored_bytes =
                db.run(|connection| self.dialect.stored_bytes(connection, column))?;
            if let Some(expression) = stored_bytes {
                column.read_expression = expression;
                column.encoding = Some(encoding);
            }
        }
        if self.columns.iter().all(|column| column.encoding.is_none()) {
            return Err(location.error(
                "no text column is latin1 or SQL_ASCII, so the server converts them all. Remove it",
            ));
        }
        Ok(())
    }

    pub fn column_names(&self) -> impl Iterator<Item = &str> + Clone {
        self.columns.iter().map(|column| column.name.as_str())
    }

    /// Returns the column that has this name, in any case.
    pub fn find(&self, name: &str) -> Option<&Column> {
        let position = find_name(name.trim(), self.column_names())?;
        Some(&self.columns[position])
    }

    /// Returns the position of the column `name`, or blames the setting at `location`.
    pub fn position(&self, name: &str, location: &ConfigLocation) -> Result<usize> {
        find_name(name, self.column_names()).ok_or_else(|| {
            let hint = suggest(name, self.column_names());
            location.error(format!(
                "`{}` has no column `{name}`. {hint}",
                self.table.name
            ))
        })
    }

    fn positions(&self, names: &[String], location: &ConfigLocation) -> Result<Vec<usize>> {
        names
            .iter()
            .map(|name| self.position(name, location))
            .collect()
    }

    /// Returns the hint that goes with an error about the user's SQL.
    pub fn hint_at_columns(&self) -> String {
        let names: Vec<&str> = self.column_names().collect();
        format!("The columns are {}", names.join(", "))
    }

    /// Returns the database's row versions, if it has them and this is a table and not a query.
    pub fn row_versions(&self) -> Option<&dyn RowVersions> {
        match self.key.index {
            Some(_) => self.dialect.row_versions(),
            None => None,
        }
    }

    /// Returns how many cells come before the `extras` of a select.
    pub fn width(&self) -> usize {
        self.columns.len() + usize::from(self.row_versions().is_some())
    }

    /// Returns a SELECT up to its FROM. It has every column, then the row's version if there is
    /// one, and then `extras`, which has a comma before each expression.
    pub fn select_list(&self, extras: &str) -> String {
        self.select_list_of(
            self.columns.iter().map(|column| &column.read_expression),
            extras,
        )
    }

    /// Works like [`Self::select_list`], with NULL in the place of each column outside the key.
    pub fn select_list_of_key(&self) -> String {
        let cells = self.columns.iter().enumerate().map(|(position, column)| {
            if self.key.positions.contains(&position) {
                &column.read_expression
            } else {
                "NULL"
            }
        });
        self.select_list_of(cells, "")
    }

    /// Works like [`Self::select_list`], with one of `cells` in the place of each column.
    pub fn select_list_of(
        &self,
        cells: impl IntoIterator<Item = impl Display>,
        extras: &str,
    ) -> String {
        let mut items = Vec::new();
        for (position, cell) in cells.into_iter().enumerate() {
            // Without the alias, ORDER BY could mean the column's cast and not the column.
            items.push(format!("{cell} AS pitcher_{position}"));
        }
        if let Some(versions) = self.row_versions() {
            items.push(versions.version_column().to_owned());
        }
        format!("SELECT {}{extras}", items.join(", "))
    }

    /// Returns a SELECT of all rows, for the caller to add a WHERE to.
    pub fn select<'a>(&self, extras: &str) -> Sql<'a> {
        Sql::raw(format!("{} FROM {}", self.select_list(extras), self.quoted))
    }

    /// Returns the queries for the rows that have one of `keys` and meet `condition`.
    pub fn select_by_keys<'a>(&self, keys: &[&'a Key], condition: &Sql<'a>) -> Vec<Sql<'a>> {
        let mut queries = self.by_keys(&KeyStatement::Select(self.select_list("")), keys);
        for query in &mut queries {
            query.push(" AND ").append(condition);
        }
        queries
    }

    /// Returns `statement` for the rows that have `keys`, as often as it takes to cover them all.
    pub fn by_keys<'a>(&self, statement: &KeyStatement<'a>, keys: &[&'a Key]) -> Vec<Sql<'a>> {
        self.dialect
            .by_keys(statement, &self.quoted, &self.key, keys)
    }

    /// Returns the row in a `record` of [`Self::select`]. `buffer` is scratch space that the caller
    /// reuses between rows.
    pub fn read_row(&self, record: &Record, buffer: &mut Vec<u8>) -> Row {
        self.read_row_with_key(self.key.read(record), record, buffer)
    }

    /// Does what [`Self::read_row`] does, for a caller that has read the key already.
    pub fn read_row_with_key(&self, key: Key, record: &Record, buffer: &mut Vec<u8>) -> Row {
        let defect = write_payload(&self.columns, record, buffer);
        let version = match self.row_versions() {
            Some(_) => record.int(self.columns.len()).unwrap_or_default() as u32,
            None => 0,
        };
        Row {
            version,
            defect,
            ..Row::new(key, str::from_utf8(buffer).expect("JSON is UTF-8"))
        }
    }

    /// Returns whether any row meets `condition`.
    pub fn any_row(&self, connection: &mut Connection, condition: &Sql<'_>) -> Result<bool> {
        let mut query = Sql::raw(format!("SELECT 1 FROM {} WHERE ", self.quoted));
        query.append(condition);
        Ok(connection.number(&self.dialect.limit(query, RowLimit::Fixed(1)))? == 1)
    }

    /// Has the database check `condition`, and blames the setting at `location` if it is wrong.
    pub fn check_condition(
        &self,
        db: &Database,
        condition: &Sql<'_>,
        location: &ConfigLocation,
    ) -> Result<()> {
        let mut query = self.select("");
        query.push(" WHERE 1 = 0 AND ").append(condition);
        db.run(|connection| connection.each(&query, |_| ()))
            .map_err(|error| error.caused_by_setting(location, &self.hint_at_columns()))
    }
}

fn hint_at_keys(indexes: &[UniqueIndex]) -> String {
    if indexes.is_empty() {
        return "Add a primary key or a unique index".to_owned();
    }
    let keys: Vec<String> = indexes
        .iter()
        .map(|index| format!("({})", index.columns.join(", ")))
        .collect();
    format!("Its unique keys are {}", keys.join(", "))
}

/// The result of looking for the table that a setting names.
pub(crate) enum TableLookup {
    Found(TableName),
    /// There is no such table. The hint lists those that exist.
    Missing {
        hint: String,
    },
}

/// Looks for the table that `setting` names, as `table` or `schema.table`.
pub(crate) fn find_table(
    connection: &mut Connection,
    dialect: &dyn TableDialect,
    setting: &str,
) -> Result<TableLookup> {
    let unquote = |name: &str| name.trim().trim_matches(['"', '`']).to_owned();
    let (schema, name) = match setting.split_once('.') {
        Some((schema, name)) => (Some(unquote(schema)), unquote(name)),
        None => (None, unquote(setting)),
    };
    let mut tables = dialect.tables(connection, schema.as_deref())?;
    tables.sort();
    let names = tables.iter().map(|table| table.name.as_str());
    Ok(match find_name(&name, names.clone()) {
        Some(position) => TableLookup::Found(tables[position].clone()),
        None => TableLookup::Missing {
            hint: suggest(&name, names),
        },
    })
}

fn require_table(
    db: &Database,
    dialect: &dyn TableDialect,
    settings: &SourceSettings,
    location: &ConfigLocation,
) -> Result<TableName> {
    match db.run(|connection| find_table(connection, dialect, &settings.table)) {
        Ok(TableLookup::Found(table)) => Ok(table),
        Ok(TableLookup::Missing { hint }) => Err(location.child("table").error(format!(
            "{} has no table `{}`. {hint}",
            settings.url, settings.table
        ))),
        // This is the first use of the connection, so a refused login shows here.
        Err(Error::Usage(cause)) => Err(location.child("url").error(cause)),
        Err(other) => Err(other),
    }
}

/// Returns the position of `wanted` among `names`, or else of the same name in another case.
fn find_name<'a>(wanted: &str, mut names: impl Iterator<Item = &'a str> + Clone) -> Option<usize> {
    let exact = names.clone().position(|name| name == wanted);
    exact.or_else(|| names.position(|name| name.eq_ignore_ascii_case(wanted)))
}
