//! PostgreSQL, through diesel-async.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, NaiveDateTime};
use diesel::connection::CacheSize;
use diesel::pg::{Pg, PgValue};
use diesel::row::{Field, Row};
use diesel_async::{AsyncConnection, AsyncPgConnection, SimpleAsyncConnection};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme, crypto};
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Config, SimpleQueryMessage};
use tokio_postgres_rustls::MakeRustlsConnect;
use url::Url;

use super::errors::{classify, refused_login};
use super::sql::POSTGRES_EPOCH_MICROS;
use super::url::take_parameter;
use super::{Cell, Record};
use crate::error::{Error, Result, with_causes};
use crate::tls;

/// Returns the connection, and whether a pooler may stand between it and the server.
pub(super) async fn connect(url: &Url) -> Result<(AsyncPgConnection, bool)> {
    let (config, tls) = configure(url.clone())?;
    let (client, mut driver) = config.connect(tls).await.map_err(failure)?;
    let pooled = tokio::select! {
        direct = begin(&client, &config) => !direct?,
        _ = &mut driver => return Err(Error::Unavailable("the server closed the connection".into())),
    };
    let mut connection = AsyncPgConnection::try_from_client_and_connection(client, driver)
        .await
        .map_err(|error| Error::Unavailable(with_causes(&error)))?;
    if pooled {
        connection.set_prepared_statement_cache_size(CacheSize::Disabled);
    }
    // diesel sets UTC, but filters and triggers on a legacy table expect the server's own zone.
    connection.batch_execute("SET TIME ZONE DEFAULT; COMMIT").await.map_err(classify)?;
    Ok((connection, pooled))
}

/// Opens a transaction, which keeps diesel's set-up on one server connection behind a pooler.
/// Returns whether the server itself listens where we dialled, which rules a pooler out.
async fn begin(client: &Client, config: &Config) -> Result<bool> {
    let query = "BEGIN; SELECT host(inet_server_addr()), current_setting('port')";
    let replies = client.simple_query(query).await.map_err(failure)?;
    let Some(SimpleQueryMessage::Row(row)) =
        replies.iter().find(|reply| matches!(reply, SimpleQueryMessage::Row(_)))
    else {
        return Ok(false);
    };
    let address: Option<IpAddr> = row.get(0).and_then(|text| text.parse().ok());
    let port = config.get_ports().first().copied().unwrap_or(5432);
    if row.get(1) != Some(&port.to_string()) {
        return Ok(false);
    }
    Ok(match config.get_hosts() {
        [Host::Tcp(host)] => tokio::net::lookup_host((host.as_str(), port))
            .await
            .is_ok_and(|mut dialled| dialled.any(|one| Some(one.ip()) == address)),
        _ => false,
    })
}

fn failure(error: tokio_postgres::Error) -> Error {
    let text = with_causes(&error);
    let untrusted = text.contains("certificate");
    if untrusted || error.code().is_some_and(|state| refused_login(state.code())) {
        Error::Failed(text)
    } else {
        Error::Unavailable(text)
    }
}

/// Reads `sslmode` and `sslrootcert` as libpq does, except that `verify-ca` checks the name too.
fn configure(mut url: Url) -> Result<(Config, MakeRustlsConnect)> {
    let ca = take_parameter(&mut url, "sslrootcert");
    let (mode, verify) = match take_parameter(&mut url, "sslmode").as_deref() {
        Some("disable") => (SslMode::Disable, false),
        None | Some("prefer" | "allow") if ca.is_none() => (SslMode::Prefer, false),
        None | Some("prefer" | "allow" | "require") => (SslMode::Require, ca.is_some()),
        Some("verify-ca" | "verify-full") => (SslMode::Require, true),
        Some(other) => {
            let known = "disable, prefer, require or verify-full";
            return Err(Error::Usage(format!("sslmode is `{other}`; expected {known}")));
        }
    };
    let mut config: Config = url.as_str().parse().map_err(|e| Error::Usage(with_causes(&e)))?;
    config.ssl_mode(mode).keepalives_idle(Duration::from_secs(30));
    if config.get_application_name().is_none() {
        config.application_name("pitcher");
    }
    let builder = ClientConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| Error::Failed(error.to_string()))?;
    let builder = if verify {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(tls::roots(ca.as_deref().map(Path::new))?);
        builder.with_root_certificates(roots)
    } else {
        let algorithms = tls::provider().signature_verification_algorithms;
        builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyServer(algorithms)))
    };
    Ok((config, MakeRustlsConnect::new(builder.with_no_client_auth())))
}

/// Enough for a request to cancel, which carries no data.
pub(super) fn unverified_tls() -> Result<MakeRustlsConnect> {
    Ok(configure(Url::parse("postgres://localhost").expect("a valid URL"))?.1)
}

/// Encrypts without asking who the server is, as `sslmode=prefer` and `require` are defined.
#[derive(Debug)]
struct AnyServer(crypto::WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    // Checking a signature means parsing the certificate, which fails on the common X.509 v1 kind.
    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}

pub(super) fn decode<'a>(row: &impl Row<'a, Pg>, record: &mut Record) {
    for field in (0..row.field_count()).filter_map(|column| row.get(column)) {
        record.note_name(field.field_name());
        match field.value() {
            Some(value) => decode_value(&value, record),
            None => record.push(Cell::Null),
        }
    }
}

/// Values arrive in binary. Queries cast every type that is not named here to text.
fn decode_value(value: &PgValue<'_>, record: &mut Record) {
    const MICROS_A_DAY: i64 = 86_400_000_000;
    let bytes = value.as_bytes();
    let integer = || {
        let sign = i64::from(bytes[0] as i8);
        bytes[1..].iter().fold(sign, |high, byte| high << 8 | i64::from(*byte))
    };
    let time = |micros: i64| -> Option<NaiveDateTime> {
        Some(DateTime::from_timestamp_micros(micros.checked_add(POSTGRES_EPOCH_MICROS)?)?.naive_utc())
    };
    let infinity = || Cell::Text(if integer() < 0 { b"-infinity" } else { b"infinity" });
    match Type::from_oid(value.get_oid().get()).unwrap_or(Type::TEXT) {
        Type::BOOL => record.push(Cell::Bool(integer() != 0)),
        Type::INT2 | Type::INT4 | Type::INT8 => record.push(Cell::Int(integer())),
        Type::OID | Type::XID => record.push(Cell::Int((integer() as u32).into())),
        Type::FLOAT4 => record.push_single(f32::from_bits(integer() as u32)),
        Type::FLOAT8 => record.push(Cell::Real(f64::from_bits(integer() as u64))),
        Type::BYTEA => record.push(Cell::Blob(bytes)),
        Type::TIMESTAMP => match time(integer()) {
            Some(time) => record.push_text(format_args!("{time:?}")),
            None => record.push(infinity()),
        },
        Type::TIMESTAMPTZ => match time(integer()) {
            Some(time) => record.push_text(format_args!("{time:?}Z")),
            None => record.push(infinity()),
        },
        Type::DATE => match time(integer().saturating_mul(MICROS_A_DAY)) {
            Some(time) => record.push_text(format_args!("{}", time.date())),
            None => record.push(infinity()),
        },
        _ => record.push(Cell::Text(bytes)),
    }
}
