//! SOLAPI: SMS, LMS and AlimTalk in batches, with a code for each message.

use std::collections::HashMap;

use chrono::{SecondsFormat, Utc};
use ring::{digest, hmac};
use serde_json::{Value, json};
use ureq::http::request::Parts;
use ureq::http::{Request, header};
use uuid::Uuid;

use super::endpoint::{Endpoint, JSON, set_header, without_empty};
use super::incoming::{authenticate, caller_with, receipt, text};
use super::reply::Reply;
use crate::config::GatewaySettings;
use crate::error::Result;
use crate::gateway::{BadCall, Caller, Gateway, Judgement, Unbuilt, Verdict};
use crate::message::{Message, Receipt};
use crate::template::Document;

/// The custom field that brings a message's id back, in replies and in reports.
const ID_FIELD: &str = "pitcherId";
const SECRET_HEADER: &str = "x-solapi-secret";

pub(crate) struct Solapi {
    endpoint: Endpoint,
    body: Document,
    api_key: String,
    signing_key: hmac::Key,
    /// SOLAPI sends the SHA-1 of the webhook's secret.
    receipt_hash: Option<String>,
}

impl Solapi {
    pub fn new(settings: &GatewaySettings) -> Result<Self> {
        let sha1 = |secret: &String| {
            hex::encode(digest::digest(
                &digest::SHA1_FOR_LEGACY_USE_ONLY,
                secret.as_bytes(),
            ))
        };
        Ok(Self {
            endpoint: Endpoint::new(settings, "/messages/v4/send-many/detail", Some(JSON))?,
            body: settings.required_body()?,
            api_key: settings.api_key.clone(),
            signing_key: hmac::Key::new(hmac::HMAC_SHA256, settings.api_secret.as_bytes()),
            receipt_hash: settings.receipt_secret.as_ref().map(sha1),
        })
    }

    fn item(&self, message: &Message) -> Result<Value, String> {
        let mut item = self.body.json(&self.endpoint.variables.of(message))?;
        without_empty(&mut item);
        // A row that names no template is a plain text message.
        if item["kakaoOptions"].get("templateId").is_none()
            && item["type"]
                .as_str()
                .is_none_or(|kind| kind.ends_with("MS"))
        {
            item.as_object_mut()
                .and_then(|item| item.shift_remove("kakaoOptions"));
        }
        if !item["customFields"].is_object() && !item["customFields"].is_null() {
            return Err(
                "customFields is not an object. End its template with `| tojson`".to_owned(),
            );
        }
        item["customFields"][ID_FIELD] = message.id.to_string().into();
        Ok(item)
    }
}

fn verdict(code: &str) -> Verdict {
    match code {
        "2000" | "3000" | "4000" => Verdict::Sent,
        "" => Verdict::Unreadable,
        "1024" | "2024" | "3024" => Verdict::Unknown,
        // An unknown or blocked account, and no balance.
        "1020" | "2063" | "1030" | "2230" => Verdict::Refused,
        // The sender's number is not registered, which is usually true of every row.
        "1062" | "2062" => Verdict::RefusedOrWrong,
        _ => Verdict::Rejected,
    }
}

impl Gateway for Solapi {
    fn request(&self, messages: &[&Message]) -> Result<Request<Vec<u8>>, Unbuilt> {
        let items = messages
            .iter()
            .map(|message| self.item(message))
            .collect::<Result<Vec<_>, _>>()?;
        // Without `allowDuplicates`, a second message to one number in a batch is refused.
        let body = json!({ "messages": items, "allowDuplicates": true, "showMessageList": true });
        let fields = self.endpoint.variables.of(messages[0]);
        let mut request = self
            .endpoint
            .post(body.to_string().into_bytes(), Some(&fields))?;
        let (date, salt) = (
            Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true),
            Uuid::new_v4().simple(),
        );
        let signature = hex::encode(hmac::sign(
            &self.signing_key,
            format!("{date}{salt}").as_bytes(),
        ));
        let authorization = format!(
            "HMAC-SHA256 apiKey={}, date={date}, salt={salt}, signature={signature}",
            self.api_key
        );
        set_header(&mut request, header::AUTHORIZATION, authorization).map_err(Unbuilt::NotNow)?;
        Ok(request)
    }

    fn judge(&self, reply: &Reply, messages: &[&Message]) -> Judgement {
        let json = reply.json();
        match Verdict::of_status(reply.status) {
            Verdict::Sent => {}
            Verdict::RefusedOrWrong => return Judgement::All(Verdict::Refused),
            _ if json["errorCode"] == "NotEnoughBalance" => {
                return Judgement::All(Verdict::Refused);
            }
            verdict => return Judgement::All(verdict),
        }
        let items = ["messageList", "failedMessageList"]
            .into_iter()
            .filter_map(|list| json[list].as_array())
            .flatten();
        let items: HashMap<String, &Value> = items
            .map(|item| (text(&item["customFields"][ID_FIELD]), item))
            .collect();
        let none_failed = json["failedMessageList"]
            .as_array()
            .is_some_and(Vec::is_empty);
        let judge = |message: &&Message| match items.get(&message.id.to_string()) {
            Some(item) => (verdict(&text(&item["statusCode"])), item.to_string()),
            None => (
                if none_failed {
                    Verdict::Sent
                } else {
                    Verdict::Unreadable
                },
                "the reply does not list it".to_owned(),
            ),
        };
        Judgement::Each(messages.iter().map(judge).collect())
    }

    fn caller(&self, head: &Parts) -> Caller {
        caller_with(head.headers.get(SECRET_HEADER), self.receipt_hash.as_ref())
    }

    fn receipts(&self, call: &Request<Vec<u8>>) -> Result<Vec<Receipt>, BadCall> {
        authenticate(
            call.headers().get(SECRET_HEADER),
            self.receipt_hash.as_ref(),
        )?;
        let reports: Vec<Value> =
            serde_json::from_slice(call.body()).map_err(|_| BadCall::Unreadable)?;
        let read = |report: &Value| {
            // The vendor's SDK wraps each report, and others have seen them bare.
            let report = report.get("data").unwrap_or(report);
            let code = Some(text(&report["statusCode"]))
                .filter(|code| !["", "2000", "3000"].contains(&code.as_str()))?;
            receipt(
                &text(&report["customFields"][ID_FIELD]),
                code == "4000",
                &code,
                &text(&report["statusMessage"]),
            )
        };
        Ok(reports.iter().filter_map(read).collect())
    }
}
