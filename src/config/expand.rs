//! Fills in `${NAME}` and `${file:PATH}` in the config's strings, and registers the secrets among
//! them so that they are masked.

use std::path::Path;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use toml::de::{DeTable, DeValue};
use url::Url;

use super::location::ConfigLocation;
use crate::error::Result;
use crate::secret;

/// These characters would end the password in a URL early, so they are escaped. `%` is not, so that
/// a password that is already encoded works too.
const USER_INFO: &AsciiSet = &CONTROLS.add(b'/').add(b'?').add(b'#').add(b'@').add(b'\\');

pub(super) fn expand(
    table: &mut DeTable<'_>,
    folder: &Path,
    location: &ConfigLocation,
) -> Result<()> {
    for (key, value) in table.iter_mut() {
        let key = key.get_ref();
        expand_value(key, value.get_mut(), folder, &location.child(key))?;
    }
    Ok(())
}

fn expand_value(
    key: &str,
    value: &mut DeValue<'_>,
    folder: &Path,
    location: &ConfigLocation,
) -> Result<()> {
    match value {
        DeValue::Table(table) => expand(table, folder, location)?,
        DeValue::Array(items) => {
            for item in items.iter_mut() {
                expand_value(key, item.get_mut(), folder, location)?;
            }
        }
        DeValue::String(text) => {
            *text = expand_text(text, folder)
                .map_err(|cause| location.error(cause))?
                .into();
            register_secrets(key, text);
        }
        _ => {}
    }
    Ok(())
}

fn expand_text(mut rest: &str, folder: &Path) -> Result<String, String> {
    let mut out = String::new();
    while let Some((before, after)) = rest.split_once("${") {
        out += before;
        // `$${` stands for the text `${`.
        if before.ends_with('$') {
            out.push('{');
            rest = after;
            continue;
        }
        let (name, after) = after
            .split_once('}')
            .ok_or("`${` has no closing `}`. Write `$${` for the text itself")?;
        let value = look_up(name, folder)?;
        let in_authority = out
            .split_once("://")
            .is_some_and(|(_, tail)| !tail.contains(['/', '@']));
        if in_authority && after.contains('@') {
            out.extend(utf8_percent_encode(&value, USER_INFO));
        } else {
            out += &value;
        }
        rest = after;
    }
    Ok(out + rest)
}

fn look_up(name: &str, folder: &Path) -> Result<String, String> {
    let value = match name.strip_prefix("file:") {
        Some(file) => {
            let file = folder.join(file);
            let bytes = std::fs::read(&file)
                .map_err(|error| format!("cannot read {}: {error}", file.display()))?;
            encoding_rs::UTF_8
                .decode(&bytes)
                .0
                .trim_end_matches(['\r', '\n'])
                .to_owned()
        }
        None => std::env::var(name)
            .map_err(|_| format!("the environment variable {name} is not set. Export it"))?,
    };
    if name.starts_with("file:") || secret::is_credential(name) {
        secret::register(&value);
    }
    Ok(value)
}

fn register_secrets(key: &str, text: &str) {
    if let Ok(url) = Url::parse(text.strip_prefix("jdbc:").unwrap_or(text)) {
        let password = url.password().unwrap_or_default();
        // Masking a password that is also the user's name would hide that name, and no secret.
        if password != url.username() {
            secret::register(password);
            secret::register(&percent_decode_str(password).decode_utf8_lossy());
        }
        for (name, value) in url.query_pairs() {
            if secret::is_credential(&name) {
                secret::register(&value);
            }
        }
        if url.scheme().starts_with("http") {
            url.path()
                .split('/')
                .filter(|segment| is_token(segment))
                .for_each(secret::register);
        }
    }
    // `key` names columns and `client_key` names a file, so neither is a secret.
    if !["key", "client_key"].contains(&key) && secret::is_credential(key) && !text.contains("{{") {
        secret::register(text.split_once(' ').map_or(text, |(_scheme, token)| token));
    }
}

/// Returns whether a segment of a URL's path looks random, as the tokens in Slack's and Telegram's
/// URLs do.
fn is_token(segment: &str) -> bool {
    let has_digit = segment.contains(|character: char| character.is_ascii_digit());
    segment.len() >= 16 && has_digit || segment.len() >= 24 && !segment.contains(['.', '-', '_'])
}
