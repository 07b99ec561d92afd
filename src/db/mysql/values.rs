//! Converts values to and from MySQL.

use std::io::Write;

use diesel::QueryResult;
use diesel::data_types::MysqlTime;
use diesel::deserialize::FromSql;
use diesel::mysql::{Mysql, MysqlType, MysqlValue};
use diesel::query_builder::{AstPass, QueryFragment};
use diesel::row::{Field, Row};
use diesel::serialize::{self, IsNull, Output, ToSql};
use diesel::sql_types::{BigInt, Binary, Datetime, Double, Text};

use crate::db::record::{Cell, Record};
use crate::db::sql::Sql;
use crate::db::value::{Value, utc_text};

impl QueryFragment<Mysql> for Sql<'_> {
    fn walk_ast<'b>(&'b self, out: AstPass<'_, 'b, Mysql>) -> QueryResult<()> {
        self.walk(out, |out, value| match value {
            Value::Int(number) => out.push_bind_param::<BigInt, _>(number),
            Value::Real(number) => out.push_bind_param::<Double, _>(number),
            Value::Bytes(bytes) => out.push_bind_param::<Binary, [u8]>(bytes),
            _ => out.push_bind_param::<Text, _>(value),
        })
    }
}

impl ToSql<Text, Mysql> for Value<'_> {
    fn to_sql<'b>(&'b self, out: &mut Output<'b, '_, Mysql>) -> serialize::Result {
        match self {
            Self::Null => return Ok(IsNull::Yes),
            Self::Text(text) => out.write_all(text.as_bytes()),
            Self::Uuid(id) => out.write_all(id.hyphenated().encode_lower(&mut [0; 36]).as_bytes()),
            Self::Instant(micros) | Self::WallClock(micros) => {
                out.write_all(utc_text(*micros).trim_end_matches('Z').as_bytes())
            }
            _ => return Err("not a text value".into()),
        }?;
        Ok(IsNull::No)
    }
}

pub(super) fn decode<'a>(row: &impl Row<'a, Mysql>, record: &mut Record) -> QueryResult<()> {
    for field in (0..row.field_count()).filter_map(|column| row.get(column)) {
        record.note_name(|| field.field_name());
        match field.value() {
            Some(value) => decode_value(value, record),
            None => record.push(Cell::Null),
        }
    }
    Ok(())
}

/// Decodes one value. A query must cast unusual types to text, because the driver panics on some of
/// them.
fn decode_value(value: MysqlValue<'_>, record: &mut Record) {
    use MysqlType as T;
    let bytes = value.as_bytes();
    // The driver widens every integer to eight bytes.
    let bits = bytes.try_into().map(u64::from_le_bytes);
    match (value.value_type(), bits) {
        (T::Tiny | T::Short | T::Long | T::LongLong, Ok(bits)) => {
            record.push(Cell::Int(bits as i64))
        }
        (T::UnsignedTiny | T::UnsignedShort | T::UnsignedLong | T::UnsignedLongLong, Ok(bits)) => {
            match i64::try_from(bits) {
                Ok(number) => record.push(Cell::Int(number)),
                Err(_) => record.push_text(format_args!("{bits}")),
            }
        }
        (T::Double, Ok(bits)) => record.push(Cell::Real(f64::from_bits(bits))),
        (T::Float, _) => record.push_single(bytes.try_into().map_or(f32::NAN, f32::from_le_bytes)),
        (kind @ (T::Date | T::DateTime | T::Timestamp), _) => {
            match FromSql::<Datetime, Mysql>::from_sql(value) {
                Ok(time) => decode_time(&time, kind == T::Date, record),
                Err(_) => record.push(Cell::Null),
            }
        }
        (T::Time, _) => match FromSql::<Datetime, Mysql>::from_sql(value) {
            Ok(MysqlTime {
                neg,
                day,
                hour,
                minute,
                second,
                ..
            }) => {
                let (sign, hours) = (if neg { "-" } else { "" }, day * 24 + hour);
                record.push_text(format_args!("{sign}{hours:02}:{minute:02}:{second:02}"));
            }
            Err(_) => record.push(Cell::Null),
        },
        (T::Blob | T::Bit, _) => record.push(Cell::Blob(bytes)),
        _ => record.push(Cell::Text(bytes)),
    }
}

/// Pushes a time as ISO 8601 text. It is formatted by hand, because MySQL allows a date such as
/// 2024-00-00, and no calendar library does.
fn decode_time(time: &MysqlTime, date_only: bool, record: &mut Record) {
    let MysqlTime {
        year,
        month,
        day,
        hour,
        minute,
        second,
        second_part,
        ..
    } = *time;
    let date = format_args!("{year:04}-{month:02}-{day:02}");
    let clock = format_args!("{hour:02}:{minute:02}:{second:02}");
    match second_part {
        _ if (year, month, day) == (0, 0, 0) => record.push(Cell::Null),
        _ if date_only => record.push_text(date),
        0 => record.push_text(format_args!("{date}T{clock}")),
        _ if second_part % 1000 == 0 => {
            record.push_text(format_args!("{date}T{clock}.{:03}", second_part / 1000));
        }
        _ => record.push_text(format_args!("{date}T{clock}.{second_part:06}")),
    }
}
