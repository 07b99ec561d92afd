//! Calling an `on_finish` or an `on_failure`: a command, or a webhook signed as Standard Webhooks.

use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::{SecondsFormat, Utc};
use ring::hmac;
use serde_json::json;
use ureq::http::Request;
use uuid::Uuid;

use crate::backoff::Backoff;
use crate::config::{Config, ConfigLocation, GatewaySettings, Hook};
use crate::error::{Error, Result};
use crate::gateway;
use crate::logs::TrafficLog;
use crate::step::task::run_command;
use crate::stop::Stop;

const TIMEOUT: Duration = Duration::from_secs(30);
const WEBHOOK_TRIES: u32 = 3;
const BETWEEN_TRIES: Backoff = Backoff {
    first: Duration::from_millis(500),
    most: Duration::from_secs(5),
};

pub(crate) struct HookEvent<'a> {
    /// As in `job.failed`.
    pub kind: &'a str,
    pub job: &'a str,
    pub step: Option<&'a str>,
    pub status: &'a str,
    pub execution_id: Option<i64>,
    pub data: serde_json::Value,
}

pub(crate) fn call(config: &Config, hook: &Hook, event: &HookEvent<'_>) -> Result<()> {
    let timestamp = Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true);
    let body =
        json!({ "type": event.kind, "timestamp": timestamp, "data": event.data }).to_string();
    let (Some(url), Some(key)) = (&hook.webhook, hook.signing_key()) else {
        let environment = [
            ("PITCHER_JOB", event.job.to_owned()),
            ("PITCHER_STEP", event.step.unwrap_or_default().to_owned()),
            ("PITCHER_STATUS", event.status.to_owned()),
            (
                "PITCHER_EXECUTION",
                event
                    .execution_id
                    .map(|id| id.to_string())
                    .unwrap_or_default(),
            ),
            ("PITCHER_EVENT", body),
        ];
        let deadline = Instant::now() + TIMEOUT;
        return run_command(
            &hook.command,
            &config.folder,
            &environment,
            &Stop::default(),
            || Some(deadline),
        )
        .0;
    };
    let (settings, key) = (
        GatewaySettings::for_call(url, TIMEOUT, &ConfigLocation::default()),
        hmac::Key::new(hmac::HMAC_SHA256, &key),
    );
    let (id, traffic) = (
        format!("msg_{}", Uuid::new_v4().simple()),
        TrafficLog::open(&config.logs)?,
    );
    let post = || {
        let now = Utc::now().timestamp();
        let signature =
            BASE64_STANDARD.encode(hmac::sign(&key, format!("{id}.{now}.{body}").as_bytes()));
        let request = Request::post(url.0.as_str())
            .header("content-type", "application/json")
            .header("webhook-id", &id)
            .header("webhook-timestamp", now)
            .header("webhook-signature", format!("v1,{signature}"))
            .body(body.clone().into_bytes());
        let request = request.map_err(|error| Error::Failed(error.to_string()))?;
        let status = gateway::http::send_once(&settings, request, Instant::now() + TIMEOUT)
            .map(|reply| reply.status);
        traffic.iter().for_each(|traffic| {
            traffic.listener(event.job, event.kind, status.as_ref().ok().copied())
        });
        match status? {
            200..300 => Ok(()),
            status => Err(Error::Failed(format!("{url:?} answered HTTP {status}"))),
        }
    };
    (1..WEBHOOK_TRIES).fold(post(), |result, failures| {
        result.or_else(|_| {
            std::thread::sleep(BETWEEN_TRIES.after(failures));
            post()
        })
    })
}
