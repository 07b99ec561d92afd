//! `[gateways.NAME]`

use std::path::{Path, PathBuf};
use std::time::Duration;

use indexmap::IndexMap;
use serde::Deserialize;
use ureq::http::{HeaderName, HeaderValue};
use url::Url;

use super::location::ConfigLocation;
use super::values;
use crate::error::{Result, suggest};
use crate::phone::Region;
use crate::template::{Document, Rule, Template};

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct GatewaySettings {
    #[serde(default)]
    pub kind: GatewayKind,
    #[serde(default)]
    pub url: WebUrl,
    #[serde(
        default = "default_concurrency",
        deserialize_with = "values::count::<10_000, _>"
    )]
    pub concurrency: usize,
    #[serde(
        default = "default_timeout",
        deserialize_with = "values::duration::<10, _>"
    )]
    pub timeout: Duration,
    #[serde(
        default = "default_keep_alive",
        deserialize_with = "values::duration::<0, _>"
    )]
    pub keep_alive: Duration,
    #[serde(
        default = "default_batch",
        deserialize_with = "values::count::<10_000, _>"
    )]
    pub batch: usize,
    #[serde(default)]
    pub headers: IndexMap<String, Template>,
    pub body: Option<Document>,
    pub success: Option<Rule>,
    pub reject: Option<Rule>,
    pub pause: Option<Rule>,
    pub retry: Option<Rule>,
    #[serde(
        default = "default_attempts",
        deserialize_with = "values::count::<1000, _>"
    )]
    pub max_attempts: usize,
    #[serde(default)]
    pub on_unknown: OnUnknown,
    #[serde(default, deserialize_with = "values::rate")]
    pub rate: Option<f64>,
    pub ca: Option<PathBuf>,
    pub client_cert: Option<PathBuf>,
    pub client_key: Option<PathBuf>,
    pub proxy: Option<WebUrl>,
    pub receipt_secret: Option<String>,
    #[serde(default)]
    pub format: Format,
    pub method: Option<Method>,
    pub to: Option<Template>,
    pub user: Option<Template>,
    #[serde(rename = "name")]
    pub recipient_name: Option<Template>,
    #[serde(default)]
    pub api_key: String,
    #[serde(default)]
    pub api_secret: String,
    #[serde(default)]
    pub account_sid: String,
    #[serde(default)]
    pub auth_token: String,
    pub credentials: Option<PathBuf>,
    /// Where the outside world reaches this gateway's receipts.
    #[serde(skip)]
    pub receipt_url: Option<String>,
    /// That of the job which is using the gateway.
    #[serde(skip)]
    pub region: Region,
    #[serde(skip)]
    pub name: String,
    #[serde(skip)]
    pub location: ConfigLocation,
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
pub(crate) enum GatewayKind {
    #[default]
    Http,
    Ums,
    Solapi,
    Twilio,
    Fcm,
}

impl GatewayKind {
    /// The settings that only some kinds take.
    const PARTICULAR: [&str; 12] = [
        "format",
        "method",
        "batch",
        "receipt_secret",
        "to",
        "user",
        "name",
        "api_key",
        "api_secret",
        "account_sid",
        "auth_token",
        "credentials",
    ];

    pub fn sends_forms(self) -> bool {
        matches!(self, Self::Ums | Self::Twilio)
    }

    /// The settings that this kind needs, those of `PARTICULAR` that it may have, and its vendor's URL.
    fn settings(
        self,
    ) -> (
        &'static [&'static str],
        &'static [&'static str],
        Option<&'static str>,
    ) {
        match self {
            Self::Http => (
                &["url"],
                &["format", "method", "batch", "receipt_secret"],
                None,
            ),
            Self::Ums => (&["url", "to"], &["user", "name", "receipt_secret"], None),
            Self::Solapi => (
                &["api_key", "api_secret"],
                &["batch", "receipt_secret"],
                Some("https://api.solapi.com"),
            ),
            Self::Twilio => (
                &["account_sid", "auth_token"],
                &[],
                Some("https://api.twilio.com"),
            ),
            Self::Fcm => (&["credentials"], &[], Some("https://fcm.googleapis.com")),
        }
    }
}

/// How `body` is sent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Format {
    #[default]
    Json,
    Form,
    Query,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub(crate) enum Method {
    Get,
    Post,
    Put,
    Patch,
}

/// What becomes of a message that may or may not have been sent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum OnUnknown {
    /// It is sent once more.
    #[default]
    Resend,
    /// It is not sent again.
    Hold,
    /// It is sent until the gateway accepts it, which is safe where the gateway drops repeats.
    Retry,
}

impl OnUnknown {
    /// How many requests for one message may leave doubt before it ends as `UNKNOWN`.
    pub fn most_in_doubt(self) -> u32 {
        match self {
            Self::Hold => 1,
            Self::Resend => 2,
            Self::Retry => u32::MAX,
        }
    }
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct WebUrl(pub Url);

/// Stands in until `settle` has found the real one.
impl Default for WebUrl {
    fn default() -> Self {
        Self(Url::parse("http://unset.invalid").expect("a valid URL"))
    }
}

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

    pub(super) fn settle(
        &mut self,
        name: &str,
        location: ConfigLocation,
        folder: &Path,
    ) -> Result<()> {
        if name.chars().count() > 100 {
            return Err(location.error("a gateway's name has at most 100 characters"));
        }
        self.check_kind(&location)?;
        for (name, value) in &self.headers {
            let location = location.child("headers").child(name);
            let header =
                HeaderName::try_from(name).map_err(|_| location.error("not a header name"))?;
            if matches!(header.as_str(), "content-length" | "transfer-encoding") {
                return Err(location.error("pitcher sets this header itself. Remove it"));
            }
            match value.constant() {
                Some(text) if HeaderValue::try_from(text).is_err() => {
                    return Err(location.error("a header cannot hold a line break"));
                }
                None if self.batch > 1 => {
                    return Err(
                        location.error("a batch has no single row to fill this template from")
                    );
                }
                _ => {}
            }
        }
        for (setting, rule) in self.rules() {
            let known = Self::RULE_VARIABLES;
            if let Some(wrong) = rule
                .variables()
                .iter()
                .find(|name| !known.contains(&name.as_str()))
            {
                let hint = format!("{} Put text in quotes", suggest(wrong, known));
                return Err(location
                    .child(setting)
                    .error(format!("unknown name `{wrong}`. {hint}")));
            }
        }
        values::require_table(self.body.as_ref(), &location.child("body"))?;
        for file in [
            &mut self.ca,
            &mut self.client_cert,
            &mut self.client_key,
            &mut self.credentials,
        ]
        .into_iter()
        .flatten()
        {
            *file = folder.join(&*file);
        }
        (self.name, self.location) = (name.to_owned(), location);
        Ok(())
    }

    fn check_kind(&mut self, location: &ConfigLocation) -> Result<()> {
        let (needed, allowed, vendor_url) = self.kind.settings();
        let kind = format!("{:?}", self.kind).to_lowercase();
        if let Some(missing) = needed.iter().find(|key| !location.has(key)) {
            return Err(location.error(format!(
                "`{missing}` is missing. A gateway of kind `{kind}` needs it"
            )));
        }
        for key in GatewayKind::PARTICULAR
            .iter()
            .filter(|key| !needed.contains(key) && !allowed.contains(key))
        {
            location.refuse(
                key,
                &format!("a gateway of kind `{kind}` has no use for it"),
            )?;
        }
        if let (Some(url), false) = (vendor_url, location.has("url")) {
            self.url = WebUrl::try_from(url.to_owned()).map_err(|cause| location.error(cause))?;
        }
        if self.format != Format::Json {
            location.refuse("batch", "only JSON can carry a batch")?;
        }
        if self.format != Format::Query && self.method == Some(Method::Get) {
            return Err(location
                .child("method")
                .error("a GET has no body. Add format = \"query\""));
        }
        if self.client_cert.is_none() {
            location.refuse("client_key", "it goes with `client_cert`")?;
        }
        if self
            .receipt_secret
            .as_ref()
            .is_some_and(|secret| secret.len() < 8)
        {
            return Err(location
                .child("receipt_secret")
                .error("it needs at least 8 characters"));
        }
        Ok(())
    }

    /// The defaults, for a single call that is not a job's gateway.
    pub fn for_call(url: &WebUrl, timeout: Duration, location: &ConfigLocation) -> Self {
        let defaults: Self = toml::from_str("").expect("every key has a default");
        Self {
            url: url.clone(),
            timeout,
            location: location.clone(),
            ..defaults
        }
    }

    /// The body, for a kind or format that cannot do without.
    pub fn required_body(&self) -> Result<Document> {
        self.body.clone().ok_or_else(|| {
            self.location
                .error("`body` is missing. Add it here or to the job")
        })
    }

    pub fn rules(&self) -> impl Iterator<Item = (&'static str, &Rule)> {
        let rules = [&self.success, &self.reject, &self.pause, &self.retry];
        let names = ["success", "reject", "pause", "retry"];
        names
            .into_iter()
            .zip(rules)
            .filter_map(|(name, rule)| Some((name, rule.as_ref()?)))
    }

    /// Every template that is filled from a row, with its place.
    pub fn templates(&self) -> Vec<(ConfigLocation, &Template)> {
        let headers = self.headers.values().map(|template| ("headers", template));
        let body = self
            .body
            .iter()
            .flat_map(Document::templates)
            .map(|template| ("body", template));
        let people = [
            ("to", &self.to),
            ("user", &self.user),
            ("name", &self.recipient_name),
        ];
        let people = people
            .into_iter()
            .filter_map(|(key, template)| Some((key, template.as_ref()?)));
        headers
            .chain(body)
            .chain(people)
            .map(|(key, template)| (self.location.child(key), template))
            .collect()
    }
}
