//! The settings `on_finish` and `on_failure`, which name a command to run or a webhook to call.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use super::location::ConfigLocation;
use super::web_url::WebUrl;
use crate::error::Result;

#[derive(Debug, Clone, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "{ command = […] } or { webhook = \"https://…\", secret = \"whsec_…\" }"
)]
pub(crate) struct Hook {
    #[serde(default)]
    pub command: Vec<String>,
    pub webhook: Option<WebUrl>,
    pub secret: Option<String>,
}

impl Hook {
    /// Returns the key that signs the webhook's calls, or `None` if `secret` is missing or not
    /// valid.
    pub fn signing_key(&self) -> Option<Vec<u8>> {
        let secret = self.secret.as_deref()?;
        BASE64_STANDARD
            .decode(secret.strip_prefix("whsec_").unwrap_or(secret))
            .ok()
            .filter(|key| (24..=64).contains(&key.len()))
    }

    pub(super) fn check(&self, location: &ConfigLocation) -> Result<()> {
        match (self.command.is_empty(), &self.webhook) {
            (false, None) if self.secret.is_none() => Ok(()),
            (true, Some(_)) if self.signing_key().is_some() => Ok(()),
            (true, Some(_)) => {
                Err(location
                    .error("a webhook needs a `secret`: whsec_ and 24 to 64 bytes in Base64"))
            }
            _ => Err(location.error("give it either `command`, or `webhook` and `secret`")),
        }
    }
}
