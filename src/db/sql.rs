//! A statement whose text is known only at run time, with its values bound.

use std::borrow::Cow;
use std::io::Write;

use chrono::{DateTime, SecondsFormat};
use diesel::backend::Backend;
use diesel::mysql::Mysql;
use diesel::pg::Pg;
use diesel::query_builder::{AstPass, Query, QueryFragment, QueryId};
use diesel::serialize::{IsNull, Output, ToSql};
use diesel::sql_types::{Array, BigInt, Binary, Double, Text, Untyped};
use diesel::sqlite::Sqlite;
use diesel::{QueryResult, serialize, sql_types as types};
use uuid::Uuid;

/// PostgreSQL counts time from the year 2000.
pub(super) const POSTGRES_EPOCH_MICROS: i64 = 946_684_800_000_000;

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Value<'a> {
    Null,
    Int(i64),
    Real(f64),
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
    /// Text where the database has no such type.
    Uuid(Uuid),
    /// Microseconds since 1970. UTC where the database has no type with a zone.
    Instant(i64),
    /// A time with no zone, in microseconds since 1970 began on the same clock.
    WallClock(i64),
    /// Values of one type, for PostgreSQL.
    Array(Vec<Value<'a>>),
}

impl Value<'_> {
    fn into_owned(self) -> Value<'static> {
        match self {
            Self::Null => Value::Null,
            Self::Int(number) => Value::Int(number),
            Self::Real(number) => Value::Real(number),
            Self::Text(text) => Value::Text(text.into_owned().into()),
            Self::Bytes(bytes) => Value::Bytes(bytes.into_owned().into()),
            Self::Uuid(id) => Value::Uuid(id),
            Self::Instant(micros) => Value::Instant(micros),
            Self::WallClock(micros) => Value::WallClock(micros),
            Self::Array(items) => Value::Array(items.into_iter().map(Self::into_owned).collect()),
        }
    }

    pub fn borrowed(&self) -> Value<'_> {
        match self {
            Self::Text(text) => text.as_ref().into(),
            Self::Bytes(bytes) => bytes.as_ref().into(),
            other => other.clone(),
        }
    }
}

macro_rules! value_from {
    ($($source:ty => $convert:expr,)*) => {$(
        impl<'a> From<$source> for Value<'a> {
            fn from(source: $source) -> Self {
                $convert(source)
            }
        }
    )*};
}

value_from! {
    i64 => Value::Int,
    u32 => |number: u32| Value::Int(number.into()),
    usize => |number: usize| Value::Int(number as i64),
    &'a str => |text: &'a str| Value::Text(text.into()),
    &'a String => |text: &'a String| Value::Text(text.into()),
    String => |text: String| Value::Text(text.into()),
    &'a [u8] => |bytes: &'a [u8]| Value::Bytes(bytes.into()),
    Uuid => Value::Uuid,
}

impl<'a, T: Into<Value<'a>>> From<Option<T>> for Value<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

/// `sql!("SELECT a FROM t WHERE b = ?", b)` is a statement with a value bound to each `?`.
macro_rules! sql {
    ($text:expr $(, $value:expr)* $(,)?) => {
        $crate::db::Sql::default().and(&$text, [$($crate::db::Value::from($value)),*])
    };
}
pub(crate) use sql;

#[derive(Debug, Clone, Default)]
pub(crate) struct Sql<'a> {
    text: String,
    /// Each value with its offset in `text`.
    binds: Vec<(usize, Value<'a>)>,
    replan: bool,
    uncached: bool,
}

impl<'a> Sql<'a> {
    /// Appends pitcher's own `text`, binding a value to each `?` in it.
    pub fn and(mut self, text: &str, values: impl IntoIterator<Item = Value<'a>>) -> Self {
        let mut pieces = text.split('?');
        self.push(pieces.next().unwrap_or_default());
        for value in values {
            self.bind(value);
            self.push(pieces.next().expect("a `?` for each value"));
        }
        assert!(pieces.next().is_none(), "a value for each `?` in {text}");
        self
    }

    /// Appends `text` as it is. Names and SQL from the user come in here.
    pub fn push(&mut self, text: &str) -> &mut Self {
        self.text.push_str(text);
        self
    }

    pub fn bind(&mut self, value: impl Into<Value<'a>>) -> &mut Self {
        self.binds.push((self.text.len(), value.into()));
        self
    }

    pub fn append(&mut self, other: &Self) -> &mut Self {
        let start = self.text.len();
        self.binds.extend(
            other
                .binds
                .iter()
                .map(|(offset, value)| (start + offset, value.clone())),
        );
        self.push(&other.text)
    }

    /// Appends `(a, b, …)`.
    pub fn list<T: Into<Value<'a>>>(&mut self, values: impl IntoIterator<Item = T>) -> &mut Self {
        for (position, value) in values.into_iter().enumerate() {
            self.push(if position == 0 { "(" } else { ", " })
                .bind(value);
        }
        self.push(")")
    }

    /// A statement of `text` as it is.
    pub fn raw(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            ..Self::default()
        }
    }

    /// Has PostgreSQL plan each run. A plan kept from an empty table would scan a full one.
    pub fn replanned(mut self) -> Self {
        self.replan = true;
        self
    }

    pub fn binds_null(&self) -> bool {
        self.binds.iter().any(|(_, value)| *value == Value::Null)
    }

    /// The texts that are bound, which an error message must not repeat.
    pub(super) fn bound_texts(&self) -> impl Iterator<Item = String> {
        let values = self.binds.iter().flat_map(|(_, value)| match value {
            Value::Array(items) => items.as_slice(),
            single => std::slice::from_ref(single),
        });
        values.filter_map(|value| match value {
            Value::Text(text) => Some(text.to_string()),
            Value::Bytes(bytes) => str::from_utf8(bytes).ok().map(str::to_owned),
            _ => None,
        })
    }

    /// This statement with `prefix` in front of it.
    pub(super) fn behind(&self, prefix: &str) -> Sql<'_> {
        let binds = self
            .binds
            .iter()
            .map(|(offset, value)| (prefix.len() + offset, value.borrowed()));
        Sql {
            text: format!("{prefix}{}", self.text),
            binds: binds.collect(),
            ..*self
        }
    }

    /// Has the database compile the statement anew, and not use a prepared one.
    pub(super) fn uncached(mut self) -> Self {
        self.uncached = true;
        self
    }

    pub fn into_owned(self) -> Sql<'static> {
        let binds = self
            .binds
            .into_iter()
            .map(|(offset, value)| (offset, value.into_owned()))
            .collect();
        Sql {
            text: self.text,
            binds,
            replan: self.replan,
            uncached: self.uncached,
        }
    }

    fn walk<'b, DB: Backend>(
        &'b self,
        mut out: AstPass<'_, 'b, DB>,
        bind: impl Fn(&mut AstPass<'_, 'b, DB>, &'b Value<'a>) -> QueryResult<()>,
    ) -> QueryResult<()> {
        if self.uncached {
            out.unsafe_to_cache_prepared();
        }
        let mut written = 0;
        for (offset, value) in &self.binds {
            out.push_sql(&self.text[written..*offset]);
            bind(&mut out, value)?;
            written = *offset;
        }
        out.push_sql(&self.text[written..]);
        Ok(())
    }
}

impl QueryId for Sql<'_> {
    type QueryId = ();
    // diesel then caches the prepared statement by its text.
    const HAS_STATIC_QUERY_ID: bool = false;
}

impl Query for Sql<'_> {
    type SqlType = Untyped;
}

impl QueryFragment<Pg> for Sql<'_> {
    fn walk_ast<'b>(&'b self, mut out: AstPass<'_, 'b, Pg>) -> QueryResult<()> {
        if self.replan {
            out.unsafe_to_cache_prepared();
        }
        self.walk(out, |out, value| match value {
            // A bound NULL has a type, which would have to match the column's.
            Value::Null => {
                out.push_sql("NULL");
                Ok(())
            }
            Value::Int(_) => out.push_bind_param::<BigInt, _>(value),
            Value::Real(_) => out.push_bind_param::<Double, _>(value),
            Value::Text(_) => out.push_bind_param::<Text, _>(value),
            Value::Bytes(_) => out.push_bind_param::<Binary, _>(value),
            Value::Uuid(_) => out.push_bind_param::<PgUuid, _>(value),
            Value::Instant(_) => out.push_bind_param::<types::Timestamptz, _>(value),
            Value::WallClock(_) => out.push_bind_param::<types::Timestamp, _>(value),
            Value::Array(items) => match items.iter().find(|item| **item != Value::Null) {
                Some(Value::Int(_)) => out.push_bind_param::<Array<BigInt>, _>(items),
                Some(Value::Real(_)) => out.push_bind_param::<Array<Double>, _>(items),
                Some(Value::Bytes(_)) => out.push_bind_param::<Array<Binary>, _>(items),
                Some(Value::Uuid(_)) => out.push_bind_param::<Array<PgUuid>, _>(items),
                Some(Value::Instant(_)) => {
                    out.push_bind_param::<Array<types::Timestamptz>, _>(items)
                }
                _ => out.push_bind_param::<Array<Text>, _>(items),
            },
        })
    }
}

type PgUuid = diesel::pg::sql_types::Uuid;

impl<SqlType> ToSql<SqlType, Pg> for Value<'_> {
    fn to_sql<'b>(&'b self, out: &mut Output<'b, '_, Pg>) -> serialize::Result {
        match self {
            Self::Null => return Ok(IsNull::Yes),
            Self::Int(number) => out.write_all(&number.to_be_bytes()),
            Self::Real(number) => out.write_all(&number.to_be_bytes()),
            Self::Text(text) => out.write_all(text.as_bytes()),
            Self::Bytes(bytes) => out.write_all(bytes),
            Self::Uuid(id) => out.write_all(id.as_bytes()),
            Self::Instant(micros) | Self::WallClock(micros) => {
                out.write_all(&(micros - POSTGRES_EPOCH_MICROS).to_be_bytes())
            }
            Self::Array(_) => return Err("arrays do not nest".into()),
        }?;
        Ok(IsNull::No)
    }
}

/// MySQL and SQLite take the same four types.
macro_rules! plain_binds {
    ($($backend:ty),*) => {$(
        impl QueryFragment<$backend> for Sql<'_> {
            fn walk_ast<'b>(&'b self, out: AstPass<'_, 'b, $backend>) -> QueryResult<()> {
                self.walk(out, |out, value| match value {
                    Value::Int(number) => out.push_bind_param::<BigInt, _>(number),
                    Value::Real(number) => out.push_bind_param::<Double, _>(number),
                    Value::Bytes(bytes) => out.push_bind_param::<Binary, [u8]>(bytes),
                    _ => out.push_bind_param::<Text, _>(value),
                })
            }
        }
    )*};
}
plain_binds!(Mysql, Sqlite);

fn utc(micros: i64) -> String {
    let time = DateTime::from_timestamp_micros(micros).unwrap_or_default();
    time.to_rfc3339_opts(SecondsFormat::Micros, true)
}

impl ToSql<Text, Mysql> for Value<'_> {
    fn to_sql<'b>(&'b self, out: &mut Output<'b, '_, Mysql>) -> serialize::Result {
        match self {
            Self::Null => return Ok(IsNull::Yes),
            Self::Text(text) => out.write_all(text.as_bytes()),
            Self::Uuid(id) => out.write_all(id.hyphenated().encode_lower(&mut [0; 36]).as_bytes()),
            Self::Instant(micros) | Self::WallClock(micros) => {
                out.write_all(utc(*micros).trim_end_matches('Z').as_bytes())
            }
            _ => return Err("not a text value".into()),
        }?;
        Ok(IsNull::No)
    }
}

impl ToSql<Text, Sqlite> for Value<'_> {
    fn to_sql<'b>(&'b self, out: &mut Output<'b, '_, Sqlite>) -> serialize::Result {
        match self {
            Self::Null => return Ok(IsNull::Yes),
            Self::Text(text) => out.set_value(text.as_ref()),
            Self::Uuid(id) => out.set_value(id.to_string()),
            Self::Instant(micros) => out.set_value(utc(*micros)),
            _ => return Err("not a text value".into()),
        }
        Ok(IsNull::No)
    }
}
