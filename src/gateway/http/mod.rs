//! The built-in kinds of gateway, and what they share.

pub(crate) mod client;
pub(crate) mod connection;
mod fcm;
mod generic;
mod recoded;
mod reply;
mod rules;
mod solapi;
mod twilio;
mod ums;

use std::sync::Arc;

use subtle::ConstantTimeEq;
use ureq::http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, header};
use url::Url;

pub(crate) use self::client::{Client, Clients};
pub use self::reply::Reply;
use super::{BadCall, Gateway};
use crate::config::{GatewayKind, GatewaySettings};
use crate::error::Result;
use crate::message::Receipt;
use crate::template::{Fields, Template, Variables};

const JSON: &str = "application/json";
const FORM: &str = "application/x-www-form-urlencoded; charset=UTF-8";

/// The gateway that `settings` describe, or `own` in its place, under the settings' rules.
pub(crate) fn build(
    settings: &GatewaySettings,
    own: Option<Arc<dyn Gateway>>,
) -> Result<Arc<dyn Gateway>> {
    let kind = match own {
        Some(own) => own,
        None => recoded::wrap(built_in(settings)?, settings)?,
    };
    Ok(if settings.rules().next().is_some() {
        Arc::new(rules::Ruled::new(kind, settings))
    } else {
        kind
    })
}

fn built_in(settings: &GatewaySettings) -> Result<Arc<dyn Gateway>> {
    Ok(match settings.kind {
        GatewayKind::Http => Arc::new(generic::Http::new(settings)?),
        GatewayKind::Ums => Arc::new(ums::Ums::new(settings)?),
        GatewayKind::Solapi => Arc::new(solapi::Solapi::new(settings)?),
        GatewayKind::Twilio => Arc::new(twilio::Twilio::new(settings)?),
        GatewayKind::Fcm => Arc::new(fcm::Fcm::new(settings)?),
    })
}

/// The address and headers of a gateway's requests.
struct Endpoint {
    uri: Uri,
    fixed_headers: HeaderMap,
    header_templates: Vec<(HeaderName, Template)>,
    /// Those of all the gateway's templates.
    variables: Variables,
}

impl Endpoint {
    /// `path` is used if the gateway's URL has none.
    fn new(
        settings: &GatewaySettings,
        path: &str,
        content_type: Option<&'static str>,
    ) -> Result<Self> {
        let wrong =
            |key: &str, cause: &dyn std::fmt::Display| settings.location.child(key).error(cause);
        let mut url: Url = settings.url.0.clone();
        if url.path() == "/" {
            url.set_path(path);
        }
        let (uri, mut fixed_headers) =
            client::address(&url).map_err(|cause| wrong("url", &cause))?;
        fixed_headers.extend(
            content_type.map(|kind| (header::CONTENT_TYPE, HeaderValue::from_static(kind))),
        );
        let mut header_templates = Vec::new();
        for (name, template) in &settings.headers {
            let name = HeaderName::try_from(name).map_err(|cause| wrong("headers", &cause))?;
            match template.constant().map(HeaderValue::try_from) {
                Some(value) => {
                    _ = fixed_headers.insert(name, value.map_err(|cause| wrong("headers", &cause))?)
                }
                None => header_templates.push((name, template.clone())),
            }
        }
        let variables: Variables = settings
            .templates()
            .iter()
            .flat_map(|(_, template)| template.variables())
            .collect();
        Ok(Self {
            uri,
            fixed_headers,
            header_templates,
            variables: variables.in_region(settings.region),
        })
    }

    /// A batch has no `fields`, and no header templates either.
    fn post(&self, body: Vec<u8>, fields: Option<&Fields<'_>>) -> Result<Request<Vec<u8>>, String> {
        let mut request = Request::new(body);
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.uri.clone();
        *request.headers_mut() = self.fixed_headers.clone();
        for ((name, template), fields) in
            self.header_templates.iter().zip(fields.into_iter().cycle())
        {
            set_header(&mut request, name.clone(), template.render(fields)?)?;
        }
        Ok(request)
    }
}

fn set_header(
    request: &mut Request<Vec<u8>>,
    name: HeaderName,
    value: String,
) -> Result<(), String> {
    let value = HeaderValue::try_from(value)
        .map_err(|_| format!("header {name} would hold a control character"))?;
    request.headers_mut().insert(name, value);
    Ok(())
}

fn form<'a>(pairs: impl IntoIterator<Item = (&'a str, String)>) -> String {
    form_urlencoded::Serializer::new(String::new())
        .extend_pairs(pairs)
        .finish()
}

/// Drops what a template left empty, so that one `body` can serve several channels.
fn without_empty(value: &mut serde_json::Value) {
    if let Some(object) = value.as_object_mut() {
        // An empty variable is still a variable.
        object
            .iter_mut()
            .filter(|(name, _)| *name != "variables")
            .for_each(|(_, value)| without_empty(value));
        object.retain(|_, value| {
            !(value.is_null()
                || *value == ""
                || value.as_object().is_some_and(|inner| inner.is_empty()))
        });
    }
}

/// A JSON string or number as text. Services send codes as either.
fn text(value: &serde_json::Value) -> String {
    match value {
        serde_json::Value::Null => String::new(),
        serde_json::Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

fn query_value(call: &Request<Vec<u8>>, name: &str) -> Option<String> {
    let mut pairs = form_urlencoded::parse(call.uri().query()?.as_bytes());
    pairs
        .find(|(key, _)| key == name)
        .map(|(_, value)| value.into_owned())
}

fn authenticate(
    given: Option<impl AsRef<[u8]>>,
    expected: Option<impl AsRef<[u8]>>,
) -> Result<(), BadCall> {
    let same = given
        .zip(expected)
        .is_some_and(|(given, expected)| given.as_ref().ct_eq(expected.as_ref()).into());
    if same {
        Ok(())
    } else {
        Err(BadCall::NotAuthentic)
    }
}

/// `None` for an id that pitcher did not make: other programs may send through the same account.
fn receipt(id: &str, delivered: bool, code: &str, words: &str) -> Option<Receipt> {
    let detail = format!("{code} {words}")
        .trim()
        .chars()
        .filter(|character| *character != '\0')
        .take(500)
        .collect();
    Some(Receipt {
        message_id: id.parse().ok()?,
        delivered,
        detail,
    })
}
