//! A request as text, for `run-job --dry-run`.

use ureq::http::{Request, header};

use crate::secret;

/// Returns the request line, the headers and the body, with each credential masked.
pub(super) fn lines_of(request: &Request<Vec<u8>>) -> Vec<String> {
    let uri = request.uri();
    let scheme = uri.scheme_str().unwrap_or_default();
    let host = uri.authority().map_or("", |authority| {
        // A user and a password would stand before the `@`.
        authority.as_str().rsplit('@').next().unwrap_or_default()
    });
    let query = match uri.query() {
        Some(query) => format!("?{}", masked_form(query.as_bytes())),
        None => String::new(),
    };
    let mut lines = vec![format!(
        "{} {scheme}://{host}{}{query}",
        request.method(),
        uri.path()
    )];
    for (name, value) in request.headers() {
        let value = if value.is_sensitive() {
            "***".into()
        } else {
            String::from_utf8_lossy(value.as_bytes())
        };
        lines.push(format!("{name}: {}", masked(name.as_str(), &value)));
    }
    let is_form = request
        .headers()
        .get(header::CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(b"application/x-www-form"));
    lines.push(if is_form {
        masked_form(request.body())
    } else {
        String::from_utf8_lossy(request.body()).into_owned()
    });
    lines
}

pub(super) fn is_credential(name: &str) -> bool {
    secret::is_credential(name) && name != "idempotency-key"
}

/// A credential may be encoded or signed by now, so it is found by its name as well as by its text.
fn masked(name: &str, value: &str) -> String {
    if is_credential(name) {
        "***".to_owned()
    } else {
        secret::mask(value).into_owned()
    }
}

fn masked_form(form: &[u8]) -> String {
    let pairs: Vec<_> = form_urlencoded::parse(form)
        .map(|(name, value)| format!("{name}={}", masked(&name, &value)))
        .collect();
    pairs.join("&")
}
