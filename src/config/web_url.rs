//! An HTTP or HTTPS URL in the config.

use serde::Deserialize;
use url::Url;

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct WebUrl(pub Url);

impl TryFrom<String> for WebUrl {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        const EXPECTED: &str = "expected a URL that starts with http:// or https://";
        if text.contains("{{") {
            return Err("a URL is not a template. Put the row's values in `body`".to_owned());
        }
        match Url::parse(&text) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(Self(url)),
            Ok(_) => Err(EXPECTED.to_owned()),
            Err(cause) => Err(format!("{EXPECTED}: {cause}")),
        }
    }
}

/// Prints only the origin, since credentials also hide in paths and queries.
impl std::fmt::Debug for WebUrl {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.0.origin().ascii_serialization())
    }
}
