//! A column of a table or a query: how to read it, and how to bind a value for it.

use super::domain::{Domain, parse_boolean, words_for};
use crate::db::{Sql, Value};
use crate::message::KeyPart;

/// A larger row stays where it is, because it could not be stored within MySQL's default packet
/// size.
pub(crate) const LARGEST_ROW: usize = 8 << 20;

/// How a column's cells become JSON.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum CellFormat {
    /// Whatever the cell is: a number, a boolean, a string, or Base64 for a blob.
    Plain,
    /// A string, even where MySQL calls the cell binary because of its collation.
    Text,
    /// A number, even where the driver gives digits.
    Integer,
    /// A string, even where SQLite stores a number.
    Decimal,
    /// A string without its trailing spaces.
    Padded,
    /// An ISO 8601 string, made from SQLite's `2024-01-15 09:30:00` by adding the `T`.
    SpacedTime,
    /// The JSON that the cell contains.
    Json,
    /// A Base64 string.
    Binary,
}

/// The SQL around a bound value that gives it a column's type.
///
/// The value is cast and never the column, because a cast column cannot use its index.
#[derive(Debug, Clone, Default)]
pub(crate) struct Cast {
    pub before: String,
    pub after: String,
}

#[derive(Debug, Clone)]
pub(crate) struct Column {
    pub name: String,
    pub quoted: String,
    /// The name as a JSON key with its colon, so that it is escaped only once.
    pub json_name: String,
    pub format: CellFormat,
    pub domain: Domain,
    /// The expression that reads the column in a type which the driver decodes.
    pub read_expression: String,
    /// An expression for about how many bytes a cell has, which is cheaper than reading the cell.
    /// It is `None` if the column's type keeps every cell small.
    pub size_expression: Option<String>,
    /// The expression that sorts the column in the same order as it compares with a bound value.
    pub sort_expression: String,
    pub cast: Cast,
    pub nullable: bool,
    /// Whether each value that is read from the column is sure to find its row again.
    pub is_exact: bool,
    /// Whether each cell has a type of its own, whatever type the column declares, as in SQLite.
    pub takes_any_type: bool,
    /// Whether the database provides the column, which is not part of the table's definition.
    pub is_system: bool,
    /// Whether the column is left out of the payload.
    pub hidden: bool,
    /// The encoding of the column's bytes, if the database is wrong about it.
    pub encoding: Option<&'static encoding_rs::Encoding>,
}

impl Column {
    /// Returns a column that is read, sorted and bound as it is. A dialect changes what differs.
    pub fn plain(name: &str, quoted: &str, domain: Domain) -> Self {
        Self {
            name: name.to_owned(),
            quoted: quoted.to_owned(),
            json_name: format!("{}:", serde_json::Value::from(name)),
            format: CellFormat::Plain,
            domain,
            read_expression: quoted.to_owned(),
            size_expression: None,
            sort_expression: quoted.to_owned(),
            cast: Cast::default(),
            nullable: true,
            is_exact: true,
            takes_any_type: false,
            is_system: false,
            hidden: false,
            encoding: None,
        }
    }

    pub fn is_text(&self) -> bool {
        matches!(self.domain, Domain::Text { .. })
    }

    pub fn is_time(&self) -> bool {
        matches!(self.domain, Domain::Time { .. })
    }

    /// Returns whether rendered `text` means NULL in this column.
    pub fn takes_as_null(&self, text: &str) -> bool {
        self.domain.value_of(text, self.nullable).is_none()
    }

    /// Returns a description of what this column takes, if it cannot store rendered `text`. The
    /// description never quotes `text`, which may be private.
    pub fn expected_instead_of(&self, text: &str) -> Option<String> {
        match self.domain.value_of(text, self.nullable) {
            None if self.nullable => None,
            None => Some("no NULL, which is what empty text means for it".to_owned()),
            Some(_) if self.takes_any_type => None,
            Some(value) => self.domain.expected_instead_of(&value),
        }
    }

    /// Binds a part of a key as a value of this column.
    pub fn bind_key_part<'a>(&self, sql: &mut Sql<'a>, part: &'a KeyPart) {
        let value = key_part_value(part);
        if matches!(part, KeyPart::Undecoded(_)) && self.cast.before.is_empty() {
            // Text that is not UTF-8 can only be bound as bytes, which never equal text.
            sql.push("CAST(").bind(value).push(" AS TEXT)");
        } else {
            sql.push(&self.cast.before)
                .bind(value)
                .push(&self.cast.after);
        }
    }

    /// Binds rendered text as a value of this column.
    pub fn bind_text(&self, sql: &mut Sql<'_>, text: &str) {
        let Some(value) = self.domain.value_of(text, self.nullable) else {
            sql.bind(Value::Null);
            return;
        };
        // A SQLite column with no type would keep the text "1", which is not equal to true.
        let is_uncast_boolean = parse_boolean(text).is_some() && self.cast.after.is_empty();
        let is_number = self.format == CellFormat::Integer || is_uncast_boolean;
        match value.parse::<i64>() {
            Ok(number) if is_number => sql.bind(number),
            _ => sql
                .push(&self.cast.before)
                .bind(value)
                .push(&self.cast.after),
        };
    }

    /// Appends the condition that this column equals what rendered `text` means.
    pub fn push_equals_text(&self, sql: &mut Sql<'_>, text: &str) {
        sql.push("(").push(&self.quoted).push(" = ");
        self.bind_text(sql, text);
        if let Some(flag) = parse_boolean(text)
            && let Some(spellings) = self.spellings_of(flag)
        {
            let spellings = spellings.join("', '");
            sql.push(&format!(" OR lower({}) IN ('{spellings}')", self.quoted));
        }
        sql.push(")");
    }

    /// Returns the texts that an application may have stored for `flag`, if the column takes text.
    fn spellings_of(&self, flag: bool) -> Option<Vec<&'static str>> {
        if self.takes_any_type && self.domain == Domain::Boolean {
            Some(words_for(flag).to_vec())
        } else if self.takes_any_type || self.is_text() {
            Some(vec![if flag { "true" } else { "false" }])
        } else {
            None
        }
    }
}

/// Returns a part of a key as a value to bind, in the type that it was read in.
pub(crate) fn key_part_value(part: &KeyPart) -> Value<'_> {
    match part {
        KeyPart::Int(number) => Value::Int(*number),
        KeyPart::Text(text) => text.as_ref().into(),
        KeyPart::Bytes(bytes) | KeyPart::Undecoded(bytes) => bytes.as_ref().into(),
        KeyPart::Real(bits) => Value::Real(f64::from_bits(*bits)),
    }
}
