//! pitcher's whole command line with a `Gateway` of your own, for a service that takes a line of text
//! and answers `OK` or `ERR`.
//!
//! `cargo run --example own_gateway -- serve` uses it in the place of `[gateways.main]`, and so does
//! every other command. pitcher still does the concurrency, the retries and the pauses. The service
//! posts each receipt to `/receipts/main` as `SECRET MESSAGE_ID STATE`.

use std::process::ExitCode;

use pitcher::http::Request;
use pitcher::{BadCall, Gateway, Judgement, Message, Receipt, Reply, Unbuilt, Verdict};
use subtle::ConstantTimeEq;

pub struct LineProtocol {
    pub url: String,
    pub receipt_secret: Option<String>,
}

#[derive(serde::Deserialize)]
struct Sms {
    phone: String,
    msg: String,
}

impl Gateway for LineProtocol {
    fn request(&self, messages: &[&Message]) -> Result<Request<Vec<u8>>, Unbuilt> {
        let mut lines = String::new();
        for message in messages {
            let sms: Sms =
                serde_json::from_str(message.payload()).map_err(|error| error.to_string())?;
            lines += &format!("{} {:?} {:?}\n", message.id, sms.phone, sms.msg);
        }
        Request::post(&self.url)
            .body(lines.into_bytes())
            .map_err(|error| Unbuilt::NotNow(error.to_string()))
    }

    fn judge(&self, reply: &Reply, _: &[&Message]) -> Judgement {
        let verdict = match (Verdict::of_status(reply.status), reply.text().as_ref()) {
            (Verdict::Sent, "OK") => Verdict::Sent,
            (Verdict::Sent, "ERR no credit") => Verdict::Refused,
            (Verdict::Sent, text) if text.starts_with("ERR") => Verdict::Rejected,
            (Verdict::Sent, _) => Verdict::Unreadable,
            (verdict, _) => verdict,
        };
        Judgement::All(verdict)
    }

    fn receipts(&self, call: &Request<Vec<u8>>) -> Result<Vec<Receipt>, BadCall> {
        let line = String::from_utf8_lossy(call.body());
        let [secret, id, state] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err(BadCall::Unreadable);
        };
        let expected = self.receipt_secret.as_ref().ok_or(BadCall::NotAuthentic)?;
        if !bool::from(secret.as_bytes().ct_eq(expected.as_bytes())) {
            return Err(BadCall::NotAuthentic);
        }
        Ok(vec![Receipt {
            message_id: id.parse().map_err(|_| BadCall::Unreadable)?,
            delivered: state == "DELIVERED",
            detail: state.to_owned(),
        }])
    }
}

fn main() -> ExitCode {
    pitcher::cli::main_with(|pitcher| {
        let config = pitcher.gateway_config("main")?;
        let gateway = LineProtocol {
            url: config.url,
            receipt_secret: config.receipt_secret,
        };
        Ok(pitcher.with_gateway("main", gateway))
    })
}
