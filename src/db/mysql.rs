//! MySQL and MariaDB, through diesel-async.

use std::path::PathBuf;

use diesel::data_types::MysqlTime;
use diesel::deserialize::FromSql;
use diesel::mysql::{Mysql, MysqlType, MysqlValue};
use diesel::row::{Field, Row};
use diesel::sql_types::Datetime;
use diesel_async::{AsyncMysqlConnection, SimpleAsyncConnection};
use mysql_async::{Conn, Opts, OptsBuilder, SslOpts};
use url::Url;

use super::connection::Role;
use super::errors::{classify, refused_login};
use super::url::take_parameter;
use super::{Cell, Record};
use crate::error::{Error, Result, with_causes};
use crate::tls;

/// These pass, although they have the SQLSTATE of a refused login.
const TOO_MANY_CONNECTIONS: [u16; 2] = [1203, 1226];

pub(super) async fn connect(url: &Url, role: Role) -> Result<AsyncMysqlConnection> {
    let connection = Conn::new(configure(url.clone())?).await.map_err(|error| match &error {
        mysql_async::Error::Server(server)
            if refused_login(&server.state) && !TOO_MANY_CONNECTIONS.contains(&server.code) =>
        {
            Error::Failed(server.message.clone())
        }
        _ if error.to_string().contains("certificate") => Error::Failed(with_causes(&error)),
        _ => Error::Unavailable(with_causes(&error).replace("Input/output error: ", "")),
    })?;
    let mut connection = AsyncMysqlConnection::try_from(connection)
        .await
        .map_err(|error| Error::Unavailable(with_causes(&error)))?;
    let setup = match role {
        // Gap locks would make cycles that share no row wait for each other.
        Role::Repository => "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
        // diesel sets UTC, but filters and triggers on a legacy table expect the server's own zone.
        Role::Source(_) => "SET time_zone = DEFAULT",
    };
    // A server may have other defaults, under which a poll would keep one snapshot for ever.
    connection
        .batch_execute(&format!("SET autocommit = 1, sql_safe_updates = 0; {setup}"))
        .await
        .map_err(classify)?;
    Ok(connection)
}

/// Reads `ssl-mode` and `ssl-ca` as the `mysql` client does, except that a CA always checks the name too.
fn configure(mut url: Url) -> Result<OptsBuilder> {
    let ca = take_parameter(&mut url, "ssl-ca").map(PathBuf::from);
    let mode = take_parameter(&mut url, "ssl-mode").map(|mode| mode.to_ascii_lowercase());
    let verified = || -> Result<SslOpts> {
        let roots = tls::roots(ca.as_deref())?.iter().map(|root| root.to_vec().into()).collect();
        Ok(SslOpts::default().with_disable_built_in_roots(true).with_root_certs(roots))
    };
    let ssl = match (mode.as_deref(), &ca) {
        (None, None) | (Some("disabled"), _) => None,
        (Some("required"), None) => Some(SslOpts::default().with_danger_accept_invalid_certs(true)),
        (None | Some("required" | "verify_ca" | "verify_identity"), _) => Some(verified()?),
        (Some(other), _) => {
            let known = "disabled, required, verify_ca or verify_identity";
            return Err(Error::Usage(format!("ssl-mode is `{other}`; expected {known}")));
        }
    };
    let options = Opts::from_url(url.as_str()).map_err(|error| Error::Usage(error.to_string()))?;
    if options.db_name().is_none() {
        return Err(Error::Usage("the URL names no database. End it with /NAME".to_owned()));
    }
    let ssl = ssl.or(options.ssl_opts().cloned());
    Ok(OptsBuilder::from_opts(options)
        .ssl_opts(ssl)
        .prefer_socket(false)
        .stmt_cache_size(0)
        .client_found_rows(true))
}

pub(super) fn decode<'a>(row: &impl Row<'a, Mysql>, record: &mut Record) {
    for field in (0..row.field_count()).filter_map(|column| row.get(column)) {
        record.note_name(field.field_name());
        match field.value() {
            Some(value) => decode_value(value, record),
            None => record.push(Cell::Null),
        }
    }
}

/// Queries cast exotic types to text, since the driver panics on some of them.
fn decode_value(value: MysqlValue<'_>, record: &mut Record) {
    use MysqlType as T;
    let bytes = value.as_bytes();
    // The driver widens every integer to eight bytes.
    let bits = bytes.try_into().map(u64::from_le_bytes);
    match (value.value_type(), bits) {
        (T::Tiny | T::Short | T::Long | T::LongLong, Ok(bits)) => record.push(Cell::Int(bits as i64)),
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
            Ok(MysqlTime { neg, day, hour, minute, second, .. }) => {
                let (sign, hours) = (if neg { "-" } else { "" }, day * 24 + hour);
                record.push_text(format_args!("{sign}{hours:02}:{minute:02}:{second:02}"));
            }
            Err(_) => record.push(Cell::Null),
        },
        (T::Blob | T::Bit, _) => record.push(Cell::Blob(bytes)),
        _ => record.push(Cell::Text(bytes)),
    }
}

/// Written by hand, because a date such as 2024-00-00 is legal here and in no calendar library.
fn decode_time(time: &MysqlTime, date_only: bool, record: &mut Record) {
    let MysqlTime { year, month, day, hour, minute, second, second_part, .. } = *time;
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
