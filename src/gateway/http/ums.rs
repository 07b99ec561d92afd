//! Uracle Morpheus UMS: push, RCS, AlimTalk and SMS through one form. It reports errors inside a
//! 200.

use serde_json::{Value, json};
use ureq::http::Request;
use ureq::http::request::Parts;

use super::endpoint::{Endpoint, FORM, form};
use super::incoming::{authenticate, caller_with, query_value, receipt, text};
use super::reply::Reply;
use crate::config::GatewaySettings;
use crate::error::Result;
use crate::gateway::{BadCall, Caller, Gateway, Judgement, Unbuilt, Verdict};
use crate::message::{Message, Receipt};
use crate::template::{Document, Template};

/// "potal" is the server's own spelling.
const PATH: &str = "/api/send/potalSendApi.ums";

pub(crate) struct Ums {
    endpoint: Endpoint,
    body: Document,
    settings: GatewaySettings,
}

impl Ums {
    pub fn new(settings: &GatewaySettings) -> Result<Self> {
        let body = settings.required_body()?;
        if body.entries().iter().all(|(name, _)| name != "SENDERID") {
            return Err(settings
                .location
                .child("body")
                .error("UMS needs SENDERID. Add it"));
        }
        Ok(Self {
            endpoint: Endpoint::new(settings, PATH, Some(FORM))?,
            body,
            settings: settings.clone(),
        })
    }
}

impl Gateway for Ums {
    fn request(&self, messages: &[&Message]) -> Result<Request<Vec<u8>>, Unbuilt> {
        let fields = self.endpoint.variables.of(messages[0]);
        let render = |template: &Option<Template>| {
            template
                .as_ref()
                .map_or(Ok(String::new()), |template| template.render(&fields))
        };
        let (to, user, name) = (
            render(&self.settings.to)?,
            render(&self.settings.user)?,
            render(&self.settings.recipient_name)?,
        );
        let user = if user.is_empty() { &to } else { &user };
        if user.is_empty() {
            return Err(Unbuilt::Wrong("`to` and `user` are both empty".to_owned()));
        }
        let mut pairs = self.body.pairs(&fields)?;
        pairs.retain(|(_, value)| !matches!(value.as_str(), "" | "{}"));
        for (name, value) in [
            ("TARGET_USER_TYPE", "NM".to_owned()),
            ("REQ_TRAN_TYPE", "REAL".to_owned()),
            ("CUIDS", json!({ user: [&to, name] }).to_string()),
            ("CUST_TRANSKEY", messages[0].id.to_string()),
        ] {
            if pairs.iter().all(|(given, _)| *given != name) {
                pairs.push((name, value));
            }
        }
        Ok(self
            .endpoint
            .post(form(pairs).into_bytes(), Some(&fields))?)
    }

    fn judge(&self, reply: &Reply, _: &[&Message]) -> Judgement {
        let json = reply.json();
        let code = text(&json["HEADER"]["RESULTCODE"]) + &text(&json["HEADER"]["RESULT_CODE"]);
        let total = |name: &str| {
            let channels = json["BODY"].as_array().into_iter().flatten();
            channels
                .filter_map(|channel| text(&channel[name]).parse::<u64>().ok())
                .sum::<u64>()
        };
        Judgement::All(match (Verdict::of_status(reply.status), code.as_str()) {
            (Verdict::Sent, "0000") if total("SEND_CNT") == 0 && total("FAIL_CNT") > 0 => {
                Verdict::Rejected
            }
            (Verdict::Sent, "0000") => Verdict::Sent,
            // A missing field, a wrong value, no usable channel, an unknown user.
            (Verdict::Sent, "1001" | "1002" | "1200" | "4400") => Verdict::Rejected,
            // The licence, and an address that is not on the allow-list.
            (Verdict::Sent, "1100" | "9404") | (Verdict::RefusedOrWrong, _) => Verdict::Refused,
            // One channel may have been queued before another failed.
            (Verdict::Sent, "500") => Verdict::Unknown,
            (Verdict::Sent, _) => Verdict::Unreadable,
            (verdict, _) => verdict,
        })
    }

    /// UMS signs nothing, so the secret is in the URL.
    fn caller(&self, head: &Parts) -> Caller {
        caller_with(
            query_value(&head.uri, "secret"),
            self.settings.receipt_secret.as_ref(),
        )
    }

    fn receipts(&self, call: &Request<Vec<u8>>) -> Result<Vec<Receipt>, BadCall> {
        authenticate(
            query_value(call.uri(), "secret"),
            self.settings.receipt_secret.as_ref(),
        )?;
        let report: Value = serde_json::from_slice(call.body()).map_err(|_| BadCall::Unreadable)?;
        let delivered = text(report.get("UMS_SUCC_STATUS").ok_or(BadCall::Unreadable)?) == "1";
        let [id, code, words] =
            ["CUST_TRANSKEY", "ERRCODE", "RESULT_MSG"].map(|name| text(&report[name]));
        Ok(receipt(&id, delivered, &code, &words).into_iter().collect())
    }
}
