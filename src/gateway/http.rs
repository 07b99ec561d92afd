//! The `http` kind: any service that takes a message in a request, described by the config.

use std::collections::BTreeSet;

use minijinja::Value;
use ureq::http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, header};

use super::{Gateway, Judgement, Reply, Verdict};
use crate::config::GatewaySettings;
use crate::error::Result;
use crate::message::Message;
use crate::template::{Fields, Rule, Template, Variables};

const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

pub(super) struct Http {
    settings: GatewaySettings,
    uri: Uri,
    fixed_headers: HeaderMap,
    header_templates: Vec<(HeaderName, Template)>,
    variables: Variables,
    /// What the rules look at. Nothing else is decoded.
    rule_variables: BTreeSet<String>,
}

impl Http {
    pub fn new(settings: &GatewaySettings) -> Result<Self> {
        let wrong = |key: &str, cause: &dyn std::fmt::Display| settings.place.child(key).error(cause);
        let (uri, mut fixed_headers) =
            super::client::address(&settings.url.0).map_err(|cause| wrong("url", &cause))?;
        fixed_headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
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
        let templates = settings.templates();
        Ok(Self {
            uri,
            fixed_headers,
            header_templates,
            variables: templates.iter().flat_map(|(_, template)| template.variables()).collect(),
            rule_variables: settings.rules().flat_map(|(_, rule)| rule.variables()).cloned().collect(),
            settings: settings.clone(),
        })
    }

    fn write_body(&self, message: &Message, fields: &Fields<'_>, out: &mut Vec<u8>) -> Result<(), String> {
        match &self.settings.body {
            Some(body) => body.write_json(fields, out),
            None => {
                out.extend_from_slice(message.row.payload.as_bytes());
                Ok(())
            }
        }
    }

    fn single(&self, message: &Message, request: &mut Request<Vec<u8>>) -> Result<(), String> {
        let fields = self.variables.of(message);
        self.write_body(message, &fields, request.body_mut())?;
        let id = HeaderValue::from_str(message.id.hyphenated().encode_lower(&mut [0; 36]));
        request.headers_mut().insert(IDEMPOTENCY_KEY, id.expect("a UUID is ASCII"));
        for (name, template) in &self.header_templates {
            let value = HeaderValue::try_from(template.render(&fields)?)
                .map_err(|_| format!("header {name} would hold a control character"))?;
            request.headers_mut().insert(name, value);
        }
        Ok(())
    }

    fn batch(&self, messages: &[&Message], out: &mut Vec<u8>) -> Result<(), String> {
        out.push(b'[');
        for message in messages {
            self.write_body(message, &self.variables.of(message), out)?;
            if self.settings.body.is_none() {
                out.pop();
                out.extend_from_slice(b",\"message_id\":\"");
                out.extend_from_slice(message.id.hyphenated().encode_lower(&mut [0; 36]).as_bytes());
                out.extend_from_slice(b"\"}");
            }
            out.push(b',');
        }
        out.pop();
        out.push(b']');
        Ok(())
    }

    fn uses(&self, variable: &str) -> bool {
        self.rule_variables.contains(variable)
    }

    fn apply_rules(&self, status: u16, context: &Value) -> Verdict {
        let holds = |rule: &Option<Rule>| rule.as_ref().and_then(|rule| rule.holds(context)) == Some(true);
        let settings = &self.settings;
        match (Verdict::of_status(status), &settings.success) {
            _ if holds(&settings.pause) => Verdict::Refused,
            _ if holds(&settings.retry) => Verdict::Unknown,
            _ if holds(&settings.reject) => Verdict::Rejected,
            (Verdict::Sent, Some(success)) => match success.holds(context) {
                Some(true) => Verdict::Sent,
                Some(false) => Verdict::Rejected,
                None => Verdict::Unknown,
            },
            (verdict, _) => verdict,
        }
    }
}

impl Gateway for Http {
    fn request(&self, messages: &[&Message]) -> Result<Request<Vec<u8>>, String> {
        let size = messages.iter().map(|message| message.row.payload.len() + 64).sum();
        let mut request = Request::new(Vec::with_capacity(size));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.uri.clone();
        *request.headers_mut() = self.fixed_headers.clone();
        match self.settings.batch {
            1 => self.single(messages[0], &mut request)?,
            _ => self.batch(messages, request.body_mut())?,
        }
        Ok(request)
    }

    fn judge(&self, reply: &Reply, messages: &[&Message]) -> Judgement {
        if self.settings.rules().next().is_none() {
            return Judgement::All(Verdict::of_status(reply.status));
        }
        let body = if self.uses("body") { body_value(reply) } else { Value::UNDEFINED };
        let headers = if self.uses("headers") {
            Value::from_object(Headers(reply.headers.clone()))
        } else {
            Value::UNDEFINED
        };
        let verdict = |index: usize| {
            let (status, id) = (reply.status, messages[index].id);
            let context = Context { status, body: body.clone(), headers: headers.clone(), index, id };
            self.apply_rules(status, &Value::from_object(context))
        };
        let each = self.uses("index") || self.uses("message_id");
        if !each || self.settings.batch == 1 || Verdict::of_status(reply.status) != Verdict::Sent {
            return Judgement::All(verdict(0));
        }
        let parts = parts_of(&body, messages.len());
        let part = |index| match parts.as_ref().and_then(|parts| parts.get_item_by_index(index).ok()) {
            Some(part) => serde_json::to_string(&part).unwrap_or_default(),
            None => reply.text().chars().take(200).collect(),
        };
        Judgement::Each((0..messages.len()).map(|index| (verdict(index), part(index))).collect())
    }
}

/// A JSON object or array, or else text. No body is undefined, which no rule can read.
fn body_value(reply: &Reply) -> Value {
    let text = reply.text();
    match text.as_bytes().first() {
        None => Value::UNDEFINED,
        Some(b'{' | b'[') => serde_json::from_str(&text).unwrap_or_else(|_| text.as_ref().into()),
        Some(_) => text.as_ref().into(),
    }
}

/// The list in `body` that has an item for each message.
fn parts_of(body: &Value, count: usize) -> Option<Value> {
    let fields = body.try_iter().ok()?.filter_map(|name| body.get_item(&name).ok());
    let is_list =
        |value: &Value| value.kind() == minijinja::value::ValueKind::Seq && value.len() == Some(count);
    std::iter::once(body.clone()).chain(fields).find(is_list)
}

#[derive(Debug)]
struct Context {
    status: u16,
    body: Value,
    headers: Value,
    index: usize,
    id: uuid::Uuid,
}

impl minijinja::value::Object for Context {
    fn get_value(self: &std::sync::Arc<Self>, name: &Value) -> Option<Value> {
        Some(match name.as_str()? {
            "status" => self.status.into(),
            "body" => self.body.clone(),
            "headers" => self.headers.clone(),
            "index" => self.index.into(),
            "message_id" => self.id.to_string().into(),
            _ => return None,
        })
    }
}

/// Looks names up in any case.
#[derive(Debug)]
struct Headers(HeaderMap);

impl minijinja::value::Object for Headers {
    fn get_value(self: &std::sync::Arc<Self>, name: &Value) -> Option<Value> {
        Some(String::from_utf8_lossy(self.0.get(name.as_str()?)?.as_bytes()).into())
    }
}
