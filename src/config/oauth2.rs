//! A gateway's `oauth2` setting, for the grant of client credentials.

use serde::Deserialize;

use super::web_url::WebUrl;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct OAuth2Settings {
    pub token_url: WebUrl,
    pub client_id: String,
    pub client_secret: String,
    pub scope: Option<String>,
}
