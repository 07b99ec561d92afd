//! Keeps known secrets out of text that leaves the process. Servers echo them in their errors.

use std::borrow::Cow;

use parking_lot::RwLock;

/// Masking anything shorter would garble ordinary words and numbers.
const SHORTEST: usize = 6;

static SECRETS: RwLock<Vec<String>> = RwLock::new(Vec::new());

/// Makes later calls of [`mask`] hide `secret`.
pub(crate) fn register(secret: &str) {
    if secret.len() >= SHORTEST {
        spellings(secret).iter().for_each(|spelling| add(spelling));
    }
}

/// Stops hiding a secret that has expired.
pub(crate) fn unregister(secret: &str) {
    let spellings = spellings(secret);
    SECRETS.write().retain(|known| !spellings.contains(known));
}

/// A secret may be shown or echoed as it stands in a URL, in XML, or in JSON that escapes slashes.
fn spellings(secret: &str) -> [String; 4] {
    [
        secret.to_owned(),
        minijinja::HtmlEscape(secret).to_string(),
        String::from_iter(form_urlencoded::byte_serialize(secret.as_bytes())),
        secret.replace('/', "\\/"),
    ]
}

fn add(secret: &str) {
    let mut secrets = SECRETS.write();
    if !secrets.iter().any(|known| known == secret) {
        secrets.push(secret.to_owned());
        // The longest comes first, so that a secret that contains another is hidden whole.
        secrets.sort_by_key(|known| std::cmp::Reverse(known.len()));
    }
}

/// Returns whether a header or parameter of this name is likely to carry a credential.
pub(crate) fn is_credential(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    [
        "auth",
        "key",
        "token",
        "secret",
        "pass",
        "cookie",
        "signature",
    ]
    .iter()
    .any(|word| name.contains(word))
}

/// Returns `text` with `***` in place of each registered secret.
pub(crate) fn mask(text: &str) -> Cow<'_, str> {
    let mut text = Cow::Borrowed(text);
    for secret in SECRETS.read().iter() {
        if text.contains(secret.as_str()) {
            text = text.replace(secret.as_str(), "***").into();
        }
    }
    text
}
