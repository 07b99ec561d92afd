//! `[gateways.NAME]`

use std::path::{Path, PathBuf};
use std::time::Duration;

use indexmap::IndexMap;
use serde::Deserialize;
use ureq::http::{HeaderName, HeaderValue};
use url::Url;

use super::{Place, values};
use crate::error::{Result, suggest};
use crate::template::{Document, Rule, Template};

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct GatewaySettings {
    #[serde(default)]
    pub kind: Kind,
    pub url: WebUrl,
    #[serde(default = "default_concurrency", deserialize_with = "values::count::<10_000, _>")]
    pub concurrency: usize,
    #[serde(default = "default_timeout", deserialize_with = "values::duration::<10, _>")]
    pub timeout: Duration,
    #[serde(default = "default_keep_alive", deserialize_with = "values::duration::<0, _>")]
    pub keep_alive: Duration,
    #[serde(default = "default_batch", deserialize_with = "values::count::<10_000, _>")]
    pub batch: usize,
    #[serde(default)]
    pub headers: IndexMap<String, Template>,
    pub body: Option<Document>,
    pub success: Option<Rule>,
    pub reject: Option<Rule>,
    pub pause: Option<Rule>,
    pub retry: Option<Rule>,
    #[serde(default = "default_attempts", deserialize_with = "values::count::<1000, _>")]
    pub max_attempts: usize,
    #[serde(default)]
    pub on_unknown: OnUnknown,
    pub ca: Option<PathBuf>,
    #[serde(skip)]
    pub name: String,
    #[serde(skip)]
    pub place: Place,
}

fn default_concurrency() -> usize {
    64
}

fn default_timeout() -> Duration {
    Duration::from_secs(10)
}

/// Below the five seconds after which Node.js and Apache close an idle connection.
fn default_keep_alive() -> Duration {
    Duration::from_secs(4)
}

fn default_batch() -> usize {
    1
}

fn default_attempts() -> usize {
    5
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    #[default]
    Http,
}

/// What becomes of a message that may or may not have been sent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum OnUnknown {
    #[default]
    Resend,
    Hold,
}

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

impl GatewaySettings {
    /// What a rule can see.
    const RULE_VARIABLES: [&str; 5] = ["status", "headers", "body", "index", "message_id"];

    pub(super) fn settle(&mut self, name: &str, place: Place, folder: &Path) -> Result<()> {
        if name.chars().count() > 100 {
            return Err(place.error("a gateway's name has at most 100 characters"));
        }
        for (name, value) in &self.headers {
            let place = place.child("headers").child(name);
            let header = HeaderName::try_from(name).map_err(|_| place.error("not a header name"))?;
            if matches!(header.as_str(), "content-length" | "transfer-encoding") {
                return Err(place.error("pitcher sets this header itself. Remove it"));
            }
            match value.constant() {
                Some(text) if HeaderValue::try_from(text).is_err() => {
                    return Err(place.error("a header cannot hold a line break"));
                }
                None if self.batch > 1 => {
                    return Err(place.error("a batch has no single row to fill this template from"));
                }
                _ => {}
            }
        }
        for (setting, rule) in self.rules() {
            let known = Self::RULE_VARIABLES;
            if let Some(wrong) = rule.variables().iter().find(|name| !known.contains(&name.as_str())) {
                let hint = format!("{} Put text in quotes", suggest(wrong, known));
                return Err(place.child(setting).error(format!("unknown name `{wrong}`. {hint}")));
            }
        }
        if self.body.as_ref().is_some_and(|body| !matches!(body, Document::Table(_))) {
            let example = "{ to = \"{{ phone }}\" }";
            return Err(place.child("body").error(format!("expected a table, such as {example}")));
        }
        self.ca = self.ca.take().map(|file| folder.join(file));
        (self.name, self.place) = (name.to_owned(), place);
        Ok(())
    }

    pub fn rules(&self) -> impl Iterator<Item = (&'static str, &Rule)> {
        let rules = [&self.success, &self.reject, &self.pause, &self.retry];
        let names = ["success", "reject", "pause", "retry"];
        names.into_iter().zip(rules).filter_map(|(name, rule)| Some((name, rule.as_ref()?)))
    }

    /// Every template that is filled from a row, with its place.
    pub fn templates(&self) -> Vec<(Place, &Template)> {
        let headers = self.headers.values().map(|template| ("headers", template));
        let body = self.body.iter().flat_map(Document::templates).map(|template| ("body", template));
        headers.chain(body).map(|(key, template)| (self.place.child(key), template)).collect()
    }
}
