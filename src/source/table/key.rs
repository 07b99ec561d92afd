//! The columns that identify a row, and the pieces of SQL that are made of them.

use super::column::{CellFormat, Column};
use crate::db::{Cell, Record, Sql};
use crate::message::{Key, KeyPart};

/// The error for a row whose key another row has too, as in a child table that was made after
/// start-up.
pub(crate) const SHARED_KEY: &str =
    "its key names more than one row now. Run `pitcher check`, which says why";

#[derive(Clone, Copy)]
pub(crate) enum SortDirection {
    Ascending,
    Descending,
}

#[derive(Debug, Default)]
pub(crate) struct TableKey {
    pub columns: Vec<Column>,
    /// Where each of `columns` is among all columns, and so in a record.
    pub positions: Vec<usize>,
    /// The unique index that the key covers. A query has none.
    pub index: Option<String>,
}

impl TableKey {
    /// Returns the key that is made of those of `all_columns` that are at `positions`.
    pub fn new(all_columns: &[Column], positions: Vec<usize>, index: Option<String>) -> Self {
        let columns = positions
            .iter()
            .map(|position| all_columns[*position].clone());
        Self {
            columns: columns.collect(),
            positions,
            index,
        }
    }

    pub fn names(&self) -> Vec<&str> {
        self.columns
            .iter()
            .map(|column| column.name.as_str())
            .collect()
    }

    /// Returns whether each key that is read is sure to find its row again.
    pub fn is_exact(&self) -> bool {
        self.columns.iter().all(|column| column.is_exact)
    }

    pub fn is_nullable(&self) -> bool {
        self.columns.iter().any(|column| column.nullable)
    }

    /// Returns the key of the row in `record`.
    pub fn read(&self, record: &Record) -> Key {
        let columns = self.columns.iter().zip(&self.positions);
        columns
            .map(|(column, position)| key_part(column, record.cell(*position)))
            .collect()
    }

    /// Returns the quoted names, with commas between.
    pub fn column_list(&self) -> String {
        let quoted: Vec<&str> = self
            .columns
            .iter()
            .map(|column| column.quoted.as_str())
            .collect();
        quoted.join(", ")
    }

    /// Returns the condition that no part of a row's key is NULL.
    pub fn is_not_null(&self) -> String {
        let mut condition = "1 = 1".to_owned();
        for column in self.columns.iter().filter(|column| column.nullable) {
            condition += &format!(" AND {} IS NOT NULL", column.quoted);
        }
        condition
    }

    /// Returns the ORDER BY clause that sorts rows by their key, with a space in front.
    pub fn order_by(&self, direction: SortDirection) -> String {
        let suffix = match direction {
            SortDirection::Ascending => "",
            SortDirection::Descending => " DESC",
        };
        let terms: Vec<String> = self
            .columns
            .iter()
            .map(|column| format!("{}{suffix}", column.sort_expression))
            .collect();
        format!(" ORDER BY {}", terms.join(", "))
    }

    /// Appends the condition for the row that has `key`.
    pub fn push_equals<'a>(&self, sql: &mut Sql<'a>, key: &'a Key) {
        for (position, (column, part)) in self.columns.iter().zip(key.parts()).enumerate() {
            if position > 0 {
                sql.push(" AND ");
            }
            sql.push(&column.quoted).push(" = ");
            column.bind_key_part(sql, part);
        }
    }

    /// Appends the parts of `key` as `(a, b)`.
    pub fn push_tuple<'a>(&self, sql: &mut Sql<'a>, key: &'a Key) {
        for (position, (column, part)) in self.columns.iter().zip(key.parts()).enumerate() {
            sql.push(if position == 0 { "(" } else { ", " });
            column.bind_key_part(sql, part);
        }
        sql.push(")");
    }
}

fn key_part(column: &Column, cell: Cell<'_>) -> KeyPart {
    match cell {
        Cell::Int(number) => KeyPart::Int(number),
        Cell::Real(number) => KeyPart::Real(number.to_bits()),
        Cell::Bool(flag) => KeyPart::Text(flag.to_string().into()),
        // Rows whose key is NULL are never read, so this is MySQL's zero date.
        Cell::Null => KeyPart::Text("0000-00-00".into()),
        Cell::Blob(bytes) if column.format == CellFormat::Plain || column.takes_any_type => {
            KeyPart::Bytes(bytes.into())
        }
        Cell::Text(bytes) | Cell::Blob(bytes) if column.format == CellFormat::Binary => {
            KeyPart::Bytes(bytes.into())
        }
        Cell::Text(bytes) | Cell::Blob(bytes) => match str::from_utf8(bytes) {
            Ok(text) => KeyPart::Text(text.into()),
            Err(_) => KeyPart::Undecoded(bytes.into()),
        },
    }
}
