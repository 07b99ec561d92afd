//! Fills in the headers that use `request` or `secrets`, once the rest of the request is complete.

use std::sync::Arc;

use serde_json::json;
use ureq::http::request::Parts;
use ureq::http::uri::PathAndQuery;
use ureq::http::{HeaderName, Request};
use uuid::Uuid;

use super::endpoint::set_header;
use super::reply::Reply;
use crate::config::GatewaySettings;
use crate::error::Result;
use crate::gateway::{BadCall, Caller, Gateway, Judgement, Unbuilt};
use crate::message::{Message, Receipt};
use crate::template::{Template, Variables};

struct SignedGateway {
    kind: Arc<dyn Gateway>,
    headers: Vec<(HeaderName, Template)>,
    variables: Variables,
    signs_body: bool,
}

/// Returns `kind` as it is, unless the settings have such a header.
pub(super) fn wrap(kind: Arc<dyn Gateway>, settings: &GatewaySettings) -> Result<Arc<dyn Gateway>> {
    let mut headers = Vec::new();
    for (name, template) in &settings.headers {
        if settings.signs_with(template) {
            let name = HeaderName::try_from(name)
                .map_err(|cause| settings.location.child("headers").error(cause))?;
            headers.push((name, template.clone()));
        }
    }
    if headers.is_empty() {
        return Ok(kind);
    }
    let templates = || headers.iter().map(|(_, template)| template);
    Ok(Arc::new(SignedGateway {
        kind,
        variables: settings.variables_of(templates()),
        signs_body: templates().any(|template| template.fields_of("request").contains("body")),
        headers,
    }))
}

impl Gateway for SignedGateway {
    fn request(&self, messages: &[&Message]) -> Result<Request<Vec<u8>>, Unbuilt> {
        let mut request = self.kind.request(messages)?;
        let body = str::from_utf8(request.body()).ok();
        if self.signs_body && body.is_none() {
            // A `Content-Type` header named the charset. That is no row's fault, so the rows wait.
            let cause = "`request.body` is text, so a body that is signed must be in UTF-8";
            return Err(Unbuilt::NotNow(cause.to_owned()));
        }
        // All headers see the same time and nonce, since one signs what another one states.
        let described = json!({ "request": {
            "method": request.method().as_str(),
            "path": request.uri().path_and_query().map(PathAndQuery::as_str),
            "body": body,
            "time_ms": chrono::Utc::now().timestamp_millis(),
            "nonce": Uuid::new_v4().simple().to_string(),
        }})
        .to_string();
        let fields = self.variables.of(messages[0]).with(&described);
        for (name, template) in &self.headers {
            set_header(&mut request, name.clone(), template.render(&fields)?)?;
            // A value that is made from a secret may show it in any encoding.
            if let Some(value) = request.headers_mut().get_mut(name) {
                value.set_sensitive(template.variables().contains("secrets"));
            }
        }
        Ok(request)
    }

    fn judge(&self, reply: &Reply, messages: &[&Message]) -> Judgement {
        self.kind.judge(reply, messages)
    }

    fn caller(&self, head: &Parts) -> Caller {
        self.kind.caller(head)
    }

    fn receipts(&self, call: &Request<Vec<u8>>) -> Result<Vec<Receipt>, BadCall> {
        self.kind.receipts(call)
    }
}
