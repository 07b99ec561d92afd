//! A JSON line for each message that ends, and for each webhook call. Recipients are masked, and text is left out.

use chrono::{DateTime, Local, SecondsFormat};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;

use super::daily::DailyFile;
use crate::config::{JobSettings, LogSettings};
use crate::error::Result;
use crate::message::{Ended, Receipt, Status};
use crate::privacy::mask;

pub(crate) struct Traffic {
    sent: Mutex<DailyFile>,
    failed: Mutex<DailyFile>,
    webhook: Mutex<DailyFile>,
}

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    job: &'a str,
    instance: i64,
    message_id: uuid::Uuid,
    key: String,
    gateway: &'a str,
    status: Status,
    attempts: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    to: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'a str>,
}

impl Traffic {
    pub fn open(settings: &LogSettings) -> Result<Option<Self>> {
        let open = |stem| DailyFile::open(settings, stem, "jsonl").map(|file| file.map(Mutex::new));
        let files = open("sent")?.zip(open("failed")?).zip(open("webhook")?);
        Ok(files.map(|((sent, failed), webhook)| Self {
            sent,
            failed,
            webhook,
        }))
    }

    pub fn webhook(&self, gateway: &str, answer: u16, receipts: &[Receipt]) {
        let receipt = |receipt: &Receipt| json!({ "message_id": receipt.message_id, "status": receipt.status() });
        let receipts: Vec<_> = receipts.iter().map(receipt).collect();
        self.call(json!({ "gateway": gateway, "answer": answer, "receipts": receipts }));
    }

    pub fn listener(&self, job: &str, event: &str, answer: Option<u16>) {
        self.call(json!({ "job": job, "event": event, "answer": answer }));
    }

    fn call(&self, mut line: serde_json::Value) {
        line["time"] = Local::now()
            .to_rfc3339_opts(SecondsFormat::Millis, false)
            .into();
        self.webhook.lock().append(format!("{line}\n").as_bytes());
    }

    pub fn messages<'a>(
        &self,
        job: &JobSettings,
        instance: i64,
        ended: impl Iterator<Item = Ended<'a>>,
    ) {
        let offset = *Local::now().offset();
        let (mut sent, mut failed) = (Vec::new(), Vec::new());
        for Ended {
            message,
            outcome,
            gateway,
        } in ended
        {
            let time = DateTime::from_timestamp_micros(outcome.at)
                .unwrap_or_default()
                .with_timezone(&offset);
            let to = job.privacy.recipient_of(message.payload());
            let key = job.privacy.key_of(message);
            let line = Line {
                time: time.to_rfc3339_opts(SecondsFormat::Millis, false),
                job: &job.name,
                instance,
                message_id: message.id,
                key,
                gateway,
                status: outcome.status,
                attempts: outcome.attempts,
                to: to.as_deref().map(mask),
                reason: (outcome.status != Status::Sent).then(|| outcome.reason()),
            };
            let lines = if outcome.status == Status::Sent {
                &mut sent
            } else {
                &mut failed
            };
            serde_json::to_writer(&mut *lines, &line).expect("writing to memory");
            lines.push(b'\n');
        }
        for (file, lines) in [(&self.sent, sent), (&self.failed, failed)] {
            if !lines.is_empty() {
                file.lock().append(&lines);
            }
        }
    }
}
