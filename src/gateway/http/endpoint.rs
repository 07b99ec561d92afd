//! The parts of a request that every kind of gateway builds in the same way.

use ureq::http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, header};
use url::Url;

use super::client;
use crate::config::GatewaySettings;
use crate::error::Result;
use crate::template::{Fields, Template, Variables};

pub(super) const JSON: &str = "application/json";
pub(super) const FORM: &str = "application/x-www-form-urlencoded; charset=UTF-8";
pub(super) const LONGEST_URL: usize = 8000;
pub(super) const URL_TOO_LONG: &str = "its URL would be over 8,000 bytes";

/// The address and headers of a gateway's requests.
pub(super) struct Endpoint {
    uri: Uri,
    path_template: Option<Template>,
    fixed_headers: HeaderMap,
    header_templates: Vec<(HeaderName, Template)>,
    /// The names that any of the gateway's templates use.
    pub variables: Variables,
}

impl Endpoint {
    /// `path` is used if the gateway's URL has none.
    pub fn new(settings: &GatewaySettings, path: &str, content_type: Option<&str>) -> Result<Self> {
        let wrong =
            |key: &str, cause: &dyn std::fmt::Display| settings.location.child(key).error(cause);
        let mut url: Url = settings.url.fixed.clone();
        if url.path() == "/" {
            url.set_path(path);
        }
        let (uri, mut fixed_headers) =
            client::address(&url).map_err(|cause| wrong("url", &cause))?;
        if let Some(content_type) = content_type {
            let value =
                HeaderValue::try_from(content_type).map_err(|cause| wrong("charset", &cause))?;
            fixed_headers.insert(header::CONTENT_TYPE, value);
        }
        let mut header_templates = Vec::new();
        for (name, template) in &settings.headers {
            let name = HeaderName::try_from(name).map_err(|cause| wrong("headers", &cause))?;
            match template.constant().map(HeaderValue::try_from) {
                Some(value) => {
                    _ = fixed_headers.insert(name, value.map_err(|cause| wrong("headers", &cause))?)
                }
                None if settings.signs_with(template) => {}
                None => header_templates.push((name, template.clone())),
            }
        }
        let templates = settings.templates().into_iter();
        Ok(Self {
            uri,
            path_template: settings.url.template.clone(),
            fixed_headers,
            header_templates,
            variables: settings.variables_of(templates.map(|(_, template)| template)),
        })
    }

    /// Returns a POST with the gateway's headers. A batch has no `fields`, and the config allows it
    /// no header templates.
    pub fn post(
        &self,
        body: Vec<u8>,
        fields: Option<&Fields<'_>>,
    ) -> Result<Request<Vec<u8>>, String> {
        let mut request = Request::new(body);
        *request.method_mut() = Method::POST;
        *request.uri_mut() = match self.path_template.as_ref().zip(fields) {
            Some((template, fields)) => with_path(&self.uri, &template.render_url(fields)?)?,
            None => self.uri.clone(),
        };
        *request.headers_mut() = self.fixed_headers.clone();
        for ((name, template), fields) in
            self.header_templates.iter().zip(fields.into_iter().cycle())
        {
            set_header(&mut request, name.clone(), template.render(fields)?)?;
        }
        Ok(request)
    }
}

fn with_path(uri: &Uri, path_and_query: &str) -> Result<Uri, String> {
    let path = path_and_query.split('?').next().unwrap_or_default();
    // A server would take such a part as a step to another path.
    if path.split('/').any(|part| matches!(part, "." | "..")) {
        return Err("a part of its URL's path would be `.` or `..`".to_owned());
    }
    if path_and_query.len() > LONGEST_URL {
        return Err(URL_TOO_LONG.to_owned());
    }
    let mut parts = uri.clone().into_parts();
    let unusable = "its URL would have a character that must be percent-encoded";
    parts.path_and_query = Some(path_and_query.parse().map_err(|_| unusable)?);
    Uri::from_parts(parts).map_err(|error| error.to_string())
}

pub(super) fn set_header(
    request: &mut Request<Vec<u8>>,
    name: HeaderName,
    value: String,
) -> Result<(), String> {
    let value = HeaderValue::try_from(value)
        .map_err(|_| format!("header {name} would hold a control character"))?;
    request.headers_mut().insert(name, value);
    Ok(())
}

pub(super) fn form<'a>(pairs: impl IntoIterator<Item = (&'a str, String)>) -> String {
    form_urlencoded::Serializer::new(String::new())
        .extend_pairs(pairs)
        .finish()
}

/// Drops what a template left empty, so that one `body` can serve several channels.
pub(super) fn without_empty(value: &mut serde_json::Value) {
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
