//! `success`, `reject`, `pause` and `retry`: the user's word on a reply, over that of any kind.

use std::collections::BTreeSet;
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::ValueKind;
use ureq::http::{HeaderMap, Request};

use super::reply::Reply;
use crate::config::GatewaySettings;
use crate::gateway::{BadCall, Gateway, Judgement, Unbuilt, Verdict};
use crate::message::{Message, Receipt};
use crate::template::{Missing, Rule};

pub(crate) struct Ruled {
    kind: Arc<dyn Gateway>,
    settings: GatewaySettings,
    /// What the rules look at. Nothing else is decoded.
    variables: BTreeSet<String>,
}

impl Ruled {
    pub fn new(kind: Arc<dyn Gateway>, settings: &GatewaySettings) -> Self {
        let variables = settings
            .rules()
            .flat_map(|(_, rule)| rule.variables())
            .cloned()
            .collect();
        Self {
            kind,
            settings: settings.clone(),
            variables,
        }
    }

    fn apply(&self, usual: Verdict, reply: &Reply, context: Context) -> Verdict {
        let is_2xx = Verdict::of_status(reply.status) == Verdict::Sent;
        let is_json = matches!(context.body.kind(), ValueKind::Map | ValueKind::Seq);
        // An error page lacks every field, and that must not make a rule such as `not body.id` hold.
        let missing = if is_2xx && is_json {
            Missing::False
        } else {
            Missing::Unreadable
        };
        let context = Value::from_object(context);
        // A rule that says "not accepted" only because a field is missing may have that field's name misspelt.
        // To believe it would send an accepted message again, so the reply has to report a failure as well.
        let is_trusted = |rule: &Rule| {
            rule.holds(&context, Missing::Unreadable).is_some() || reply.reports_failure()
        };
        let settings = &self.settings;
        let refusals = [
            (&settings.pause, Verdict::Refused),
            (&settings.retry, Verdict::Retry),
            (&settings.reject, Verdict::Rejected),
        ];
        for (rule, verdict) in refusals {
            if let Some(rule) = rule
                && rule.holds(&context, missing) == Some(true)
            {
                return if is_trusted(rule) {
                    verdict
                } else {
                    Verdict::Unreadable
                };
            }
        }
        let Some(success) = &settings.success else {
            return usual;
        };
        if !is_2xx {
            let says_yes = success.variables().contains("status")
                && success.holds(&context, missing) == Some(true);
            return if says_yes { Verdict::Sent } else { usual };
        }
        // `body.code != 'E'` holds where there is no code. But `body.code == '0'` then says nothing: the name
        // may be misspelt, and rejecting a message that was accepted would have a fallback send it again.
        let answer = success.holds(&context, missing).or_else(|| {
            success
                .holds(&context, Missing::Empty)
                .filter(|holds| *holds && is_json)
        });
        // Text has no fields, and `body.error is undefined` must not take a login page for a success.
        let answer = answer.filter(|_| {
            is_json || !success.reads_json() || reply.body.is_empty() && reply.is_whole()
        });
        match (answer, usual) {
            (Some(true), _) => Verdict::Sent,
            (Some(false), Verdict::Sent | Verdict::Unreadable)
                if reply.is_whole() && is_trusted(success) =>
            {
                Verdict::Rejected
            }
            (_, Verdict::Sent) => Verdict::Unreadable,
            _ => usual,
        }
    }
}

impl Gateway for Ruled {
    fn request(&self, messages: &[&Message]) -> Result<Request<Vec<u8>>, Unbuilt> {
        self.kind.request(messages)
    }

    fn judge(&self, reply: &Reply, messages: &[&Message]) -> Judgement {
        let uses = |variable: &str| self.variables.contains(variable);
        let body = if uses("body") {
            body_value(reply)
        } else {
            Value::UNDEFINED
        };
        let headers = if uses("headers") {
            Value::from_object(Headers(reply.headers.clone()))
        } else {
            Value::UNDEFINED
        };
        let verdict = |usual, index: usize| {
            let (status, id) = (reply.status, messages[index].id);
            self.apply(
                usual,
                reply,
                Context {
                    status,
                    body: body.clone(),
                    headers: headers.clone(),
                    index,
                    id,
                },
            )
        };
        let for_each = (uses("index") || uses("message_id")) && self.settings.batch > 1;
        match self.kind.judge(reply, messages) {
            Judgement::Each(each) => Judgement::Each(
                each.into_iter()
                    .enumerate()
                    .map(|(index, (usual, text))| (verdict(usual, index), text))
                    .collect(),
            ),
            Judgement::All(usual @ (Verdict::Sent | Verdict::Unreadable)) if for_each => {
                // A reply may report a failure because of one message. If a rule names that one, the others passed.
                let is_explained =
                    || (0..messages.len()).any(|index| verdict(usual, index) != usual);
                let usual = if usual == Verdict::Unreadable && is_explained() {
                    Verdict::Sent
                } else {
                    usual
                };
                let parts = parts_of(&body, messages.len());
                let part = |index| match parts
                    .as_ref()
                    .and_then(|parts| parts.get_item_by_index(index).ok())
                {
                    Some(part) => serde_json::to_string(&part).unwrap_or_default(),
                    None => reply.text().chars().take(200).collect(),
                };
                Judgement::Each(
                    (0..messages.len())
                        .map(|index| (verdict(usual, index), part(index)))
                        .collect(),
                )
            }
            Judgement::All(usual) => Judgement::All(verdict(usual, 0)),
        }
    }

    fn receipts(&self, call: &Request<Vec<u8>>) -> Result<Vec<Receipt>, BadCall> {
        self.kind.receipts(call)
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
    let fields = body
        .try_iter()
        .ok()?
        .filter_map(|name| body.get_item(&name).ok());
    let is_list = |value: &Value| value.kind() == ValueKind::Seq && value.len() == Some(count);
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
    fn get_value(self: &Arc<Self>, name: &Value) -> Option<Value> {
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
    fn get_value(self: &Arc<Self>, name: &Value) -> Option<Value> {
        Some(String::from_utf8_lossy(self.0.get(name.as_str()?)?.as_bytes()).into())
    }
}
