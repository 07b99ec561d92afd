//! A gateway's `url`, which is that of a web service or of a mail server.

use std::fmt;

use serde::Deserialize;
use url::{Position, Url};

use super::web_url::WebUrl;

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct GatewayUrl(pub Url);

impl GatewayUrl {
    pub(super) fn is_smtp(&self) -> bool {
        is_smtp(&self.0)
    }
}

fn is_smtp(url: &Url) -> bool {
    matches!(url.scheme(), "smtp" | "smtps")
}

/// A gateway with no `url` has this placeholder until it is given its vendor's URL.
impl Default for GatewayUrl {
    fn default() -> Self {
        Self(Url::parse("http://unset.invalid").expect("a valid URL"))
    }
}

impl TryFrom<String> for GatewayUrl {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if !text.to_ascii_lowercase().starts_with("smtp") {
            return WebUrl::try_from(text).map(|url| Self(url.0));
        }
        let has_only_a_server =
            |url: &Url| url.has_host() && matches!(&url[Position::BeforePath..], "" | "/");
        let url = Url::parse(&text).ok();
        let url = url.filter(|url| is_smtp(url) && has_only_a_server(url));
        url.map(Self).ok_or_else(|| {
            "expected smtp://USER:PASSWORD@HOST:PORT or the same with smtps://, and nothing after \
             the port. In a password, write / as %2F, ? as %3F and # as %23"
                .to_owned()
        })
    }
}

/// Prints only the scheme, the host and the port, since credentials also hide in paths and queries.
impl fmt::Debug for GatewayUrl {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let server = &self.0[Position::BeforeHost..Position::AfterPort];
        write!(out, "{}://{server}", self.0.scheme())
    }
}
