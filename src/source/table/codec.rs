//! From a row's cells to its key and its JSON payload.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde::de::IgnoredAny;

use super::schema::{Column, TableSchema};
use crate::db::{Cell, Dialect, Record};
use crate::message::{Key, KeyPart, Row};

/// How a column's cells become JSON.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// As the cell is: a number, a boolean, a string, or Base64 for a blob.
    Plain,
    /// A string, even where MySQL calls it binary for its collation.
    Text,
    /// A number, even where the driver gives digits.
    Integer,
    /// A string, even where SQLite holds a number.
    Decimal,
    /// A string without its trailing spaces.
    Padded,
    /// SQLite's `2024-01-15 09:30:00`, which needs its `T`.
    SpacedTime,
    Json,
    Binary,
}

impl Kind {
    /// A column's kind, and the expression that reads it.
    pub fn of(dialect: Dialect, column: &str, name: &str) -> (Self, String) {
        let (kind, reader) = match dialect {
            Dialect::Sqlite => match name.split('(').next().unwrap_or_default().trim() {
                "json" => (Self::Json, "?"),
                "decimal" | "numeric" => (Self::Decimal, "?"),
                "char" | "character" | "nchar" => (Self::Padded, "?"),
                "datetime" | "timestamp" => (Self::SpacedTime, "?"),
                _ => (Self::Plain, "?"),
            },
            Dialect::Postgres => match name {
                "int2" | "int4" | "int8" => (Self::Integer, "?"),
                "bool" | "float4" | "float8" | "text" | "varchar" => (Self::Plain, "?"),
                "date" | "timestamp" | "timestamptz" => (Self::Plain, "?"),
                "bytea" => (Self::Binary, "?"),
                "json" | "jsonb" => (Self::Json, "?::text"),
                "array" => (Self::Json, "to_json(?)::text"),
                "money" => (Self::Plain, "?::numeric::text"),
                // This cast also trims CHAR.
                _ => (Self::Plain, "?::text"),
            },
            Dialect::Mysql => match name {
                "tinyint" | "smallint" | "mediumint" | "int" | "bigint" | "year" => {
                    (Self::Integer, "?")
                }
                "bit" => (Self::Integer, "CAST(? AS UNSIGNED)"),
                "vector" => (Self::Binary, "?"),
                "float" | "double" | "decimal" | "date" | "datetime" | "timestamp" => {
                    (Self::Plain, "?")
                }
                "char" => (Self::Padded, "?"),
                "json" => (Self::Json, "?"),
                _ if name == "varchar" || name.ends_with("text") => (Self::Text, "?"),
                // A query's column that is not text. The driver knows what it is.
                "value" => (Self::Plain, "?"),
                _ if name.ends_with("binary") || name.ends_with("blob") => (Self::Binary, "?"),
                _ if ["geom", "point", "linestring", "polygon"]
                    .iter()
                    .any(|part| name.contains(part)) =>
                {
                    (Self::Text, "ST_AsText(?)")
                }
                _ => (Self::Text, "CAST(? AS CHAR)"),
            },
        };
        (kind, reader.replace('?', column))
    }
}

impl TableSchema {
    pub fn key_of(&self, record: &Record) -> Key {
        let part = |&place: &usize| match record.cell(place) {
            Cell::Int(number) => KeyPart::Int(number),
            Cell::Real(number) => KeyPart::Real(number.to_bits()),
            Cell::Bool(flag) => KeyPart::Text(flag.to_string().into()),
            // Keys that are NULL are never read, so this is MySQL's zero date.
            Cell::Null => KeyPart::Text("0000-00-00".into()),
            Cell::Blob(bytes)
                if matches!(self.columns[place].kind, Kind::Plain | Kind::Binary)
                    || self.dialect == Dialect::Sqlite =>
            {
                KeyPart::Bytes(bytes.into())
            }
            Cell::Text(bytes) if self.columns[place].kind == Kind::Binary => {
                KeyPart::Bytes(bytes.into())
            }
            Cell::Text(bytes) | Cell::Blob(bytes) => match str::from_utf8(bytes) {
                Ok(text) => KeyPart::Text(text.into()),
                Err(_) => KeyPart::Undecoded(bytes.into()),
            },
        };
        self.key.iter().map(part).collect()
    }

    pub fn row_of(&self, key: Key, record: &Record, buffer: &mut Vec<u8>) -> Row {
        let mut defect = None;
        buffer.clear();
        for (place, column) in self
            .columns
            .iter()
            .enumerate()
            .filter(|(_, column)| !column.hidden)
        {
            buffer.push(if buffer.is_empty() { b'{' } else { b',' });
            buffer.extend_from_slice(column.json_name.as_bytes());
            if write_cell(record.cell(place), column, buffer).is_none() {
                write(&BASE64_STANDARD.encode(record.bytes(place)), buffer);
                let name = &column.name;
                defect = Some(
                    format!(
                        "column `{name}` is not valid text; the payload has its bytes in Base64"
                    )
                    .into(),
                );
            }
        }
        buffer.push(b'}');
        let version = if self.has_versions() {
            record.int(self.columns.len()).unwrap_or_default() as u32
        } else {
            0
        };
        Row {
            version,
            defect,
            ..Row::new(key, str::from_utf8(buffer).expect("JSON is UTF-8"))
        }
    }
}

fn write(value: &(impl Serialize + ?Sized), out: &mut Vec<u8>) {
    serde_json::to_writer(out, value).expect("writing to memory");
}

/// `None`, with nothing written, for text that cannot be decoded.
fn write_cell(cell: Cell<'_>, column: &Column, out: &mut Vec<u8>) -> Option<()> {
    let kind = column.kind;
    if let (Cell::Text(bytes) | Cell::Blob(bytes), Some(encoding)) = (cell, column.encoding) {
        write_text(
            &encoding.decode_without_bom_handling_and_without_replacement(bytes)?,
            kind,
            out,
        );
        return Some(());
    }
    match (cell, kind) {
        (Cell::Null, _) => write(&(), out),
        (Cell::Bool(flag), _) => write(&flag, out),
        (Cell::Int(number), Kind::Decimal) => write(&number.to_string(), out),
        (Cell::Int(number), _) => write(&number, out),
        (Cell::Real(number), _) if kind == Kind::Decimal || !number.is_finite() => {
            write(&number.to_string().replace("inf", "Infinity"), out);
        }
        (Cell::Real(number), _) => write(&number, out),
        (Cell::Blob(bytes), Kind::Plain | Kind::Binary) | (Cell::Text(bytes), Kind::Binary) => {
            write(&BASE64_STANDARD.encode(bytes), out);
        }
        (Cell::Text(bytes) | Cell::Blob(bytes), _) => {
            write_text(str::from_utf8(bytes).ok()?, kind, out)
        }
    }
    Some(())
}

fn write_text(text: &str, kind: Kind, out: &mut Vec<u8>) {
    match kind {
        Kind::Integer | Kind::Json if serde_json::from_str::<IgnoredAny>(text).is_ok() => {
            compact(text, out)
        }
        Kind::Padded => write(text.trim_end_matches(' '), out),
        Kind::SpacedTime if text.starts_with("0000-00-00") => write(&(), out),
        Kind::SpacedTime if text.find(' ') == Some(10) => write(&text.replacen(' ', "T", 1), out),
        _ => write(text, out),
    }
}

/// Drops the spaces from valid JSON. Parsing and printing it would round long numbers.
fn compact(json: &str, out: &mut Vec<u8>) {
    let (mut in_string, mut escaped) = (false, false);
    out.extend(json.bytes().filter(|&byte| {
        in_string ^= byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        in_string || !byte.is_ascii_whitespace()
    }));
}
