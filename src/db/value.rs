//! A value that is bound to a statement.

use std::borrow::Cow;

use chrono::{DateTime, SecondsFormat};
use uuid::Uuid;

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Value<'a> {
    Null,
    Int(i64),
    Real(f64),
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
    /// It is bound as text if the database has no such type.
    Uuid(Uuid),
    /// A time in microseconds since 1970. It is bound in UTC if the database has no type with a
    /// zone.
    Instant(i64),
    /// A time with no zone, in microseconds since 1970 began on the same clock.
    WallClock(i64),
    /// The values have one type. Only a database that binds arrays takes this.
    Array(Vec<Value<'a>>),
}

impl Value<'_> {
    pub(super) fn into_owned(self) -> Value<'static> {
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

/// Returns a time in microseconds since 1970 as RFC 3339 text in UTC.
pub(super) fn utc_text(micros: i64) -> String {
    let time = DateTime::from_timestamp_micros(micros).unwrap_or_default();
    time.to_rfc3339_opts(SecondsFormat::Micros, true)
}
