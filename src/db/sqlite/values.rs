//! Converts values to and from SQLite.

use diesel::QueryResult;
use diesel::query_builder::{AstPass, QueryFragment};
use diesel::row::{Field, Row};
use diesel::serialize::{self, IsNull, Output, ToSql};
use diesel::sql_types::{BigInt, Binary, Double, Text};
use diesel::sqlite::{Sqlite, SqliteType};

use crate::db::record::{Cell, Record};
use crate::db::sql::Sql;
use crate::db::value::{Value, utc_text};

impl QueryFragment<Sqlite> for Sql<'_> {
    fn walk_ast<'b>(&'b self, out: AstPass<'_, 'b, Sqlite>) -> QueryResult<()> {
        self.walk(out, |out, value| match value {
            Value::Int(number) => out.push_bind_param::<BigInt, _>(number),
            Value::Real(number) => out.push_bind_param::<Double, _>(number),
            Value::Bytes(bytes) => out.push_bind_param::<Binary, [u8]>(bytes),
            _ => out.push_bind_param::<Text, _>(value),
        })
    }
}

impl ToSql<Text, Sqlite> for Value<'_> {
    fn to_sql<'b>(&'b self, out: &mut Output<'b, '_, Sqlite>) -> serialize::Result {
        match self {
            Self::Null => return Ok(IsNull::Yes),
            Self::Text(text) => out.set_value(text.as_ref()),
            Self::Uuid(id) => out.set_value(id.to_string()),
            Self::Instant(micros) => out.set_value(utc_text(*micros)),
            _ => return Err("not a text value".into()),
        }
        Ok(IsNull::No)
    }
}

pub(super) fn decode<'a>(row: &impl Row<'a, Sqlite>, record: &mut Record) {
    for field in (0..row.field_count()).filter_map(|column| row.get(column)) {
        record.note_name(|| field.field_name());
        let Some(mut value) = field.value() else {
            record.push(Cell::Null);
            continue;
        };
        record.push(match value.value_type() {
            None => Cell::Null,
            Some(SqliteType::Long) => Cell::Int(value.read_long()),
            Some(SqliteType::Double) => Cell::Real(value.read_double()),
            // `read_text` would hide bad UTF-8, and `read_blob` would give UTF-16 as it is.
            Some(SqliteType::Text) if value.read_text().contains('\u{FFFD}') => {
                Cell::Text(value.read_blob())
            }
            Some(SqliteType::Text) => Cell::Text(value.read_text().as_bytes()),
            Some(_) => Cell::Blob(value.read_blob()),
        });
    }
}
