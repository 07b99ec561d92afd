//! Filters that sign and encode. A digest is bytes, until `hex` or `base64` makes it text.

use base64::prelude::{BASE64_STANDARD, Engine};
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, State, Value};
use ring::{digest, hmac};

use super::values::{require_defined, text_of};

pub(super) fn add_to(environment: &mut Environment<'static>) {
    environment.add_filter("sha256", |state: &State, data: Value| {
        let digest = digest::digest(&digest::SHA256, &bytes_of(state, &data)?);
        Ok::<_, Error>(Value::from_bytes(digest.as_ref().to_vec()))
    });
    environment.add_filter("hmac_sha256", |state: &State, data: Value, key: Value| {
        let key = hmac::Key::new(hmac::HMAC_SHA256, &bytes_of(state, &key)?);
        let signature = hmac::sign(&key, &bytes_of(state, &data)?);
        Ok::<_, Error>(Value::from_bytes(signature.as_ref().to_vec()))
    });
    environment.add_filter("hex", |state: &State, data: Value| {
        bytes_of(state, &data).map(hex::encode)
    });
    environment.add_filter("base64", |state: &State, data: Value| {
        bytes_of(state, &data).map(|bytes| BASE64_STANDARD.encode(bytes))
    });
}

fn bytes_of(state: &State, value: &Value) -> Result<Vec<u8>, Error> {
    require_defined(state, value)?;
    Ok(match value.as_bytes() {
        Some(bytes) if value.kind() == ValueKind::Bytes => bytes.to_vec(),
        _ => text_of(value).into_bytes(),
    })
}
