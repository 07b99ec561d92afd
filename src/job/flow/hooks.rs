//! Telling others that a step or a job has ended. A listener that fails changes nothing.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::{SecondsFormat, Utc};
use ring::hmac;
use serde::Serialize;
use serde_json::json;
use ureq::http::Request;
use uuid::Uuid;

use super::FlowRun;
use crate::backoff::Backoff;
use crate::config::{GatewaySettings, Hook, StepSettings};
use crate::error::{Error, Result};
use crate::gateway;
use crate::logs::Traffic;
use crate::repository::{BatchStatus, JobExecution, Parameters, Run, StepExecution};
use crate::step::task::run_command;
use crate::stop::Stop;

const TIMEOUT: Duration = Duration::from_secs(30);
const WEBHOOK_TRIES: u32 = 3;
const BETWEEN_TRIES: Backoff = Backoff { first: Duration::from_millis(500), most: Duration::from_secs(5) };

/// A step or a job that has ended.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Finish<'a> {
    /// The job's name.
    pub job: &'a str,
    /// The job execution's id.
    pub execution_id: i64,
    /// The step's name, or `None` for the job itself.
    pub step: Option<&'a str>,
    /// How it ended.
    pub status: BatchStatus,
    /// Why it did not complete.
    pub exit_message: &'a str,
    /// The job's parameters.
    pub parameters: &'a Parameters,
}

impl FlowRun<'_> {
    pub(super) fn job_ended(&self, execution: &JobExecution) {
        self.tell([&self.flow.on_finish, &self.flow.on_failure], execution, None, &execution.run);
    }

    pub(super) fn step_ended(&self, settings: &StepSettings, execution: &JobExecution, step: &StepExecution) {
        self.tell([&settings.on_finish, &settings.on_failure], execution, Some(&step.name), &step.run);
    }

    fn tell(
        &self,
        [on_finish, on_failure]: [&Option<Hook>; 2],
        execution: &JobExecution,
        step: Option<&str>,
        run: &Run,
    ) {
        let JobExecution { job, id, parameters, .. } = execution;
        let finish = Finish {
            job,
            execution_id: *id,
            step,
            status: run.status,
            exit_message: &run.exit_message,
            parameters,
        };
        let failed = run.status == BatchStatus::Failed;
        let subject =
            format!("{job} {parameters}{}", step.map(|step| format!(" step {step}")).unwrap_or_default());
        let level = if failed { log::Level::Warn } else { log::Level::Info };
        log::log!(level, "{subject} {} (execution {id}) {}", run.status.name(), run.exit_message);
        for listener in self.pitcher.code.get(job).iter().flat_map(|code| &code.listeners) {
            // The panic has been printed.
            let _ = catch_unwind(AssertUnwindSafe(|| listener(&finish)));
        }
        for hook in on_finish.iter().chain(on_failure.iter().filter(|_| failed)) {
            if let Err(error) = self.call(hook, &finish) {
                log::error!("{subject}: its listener failed: {error}");
            }
        }
    }

    fn call(&self, hook: &Hook, finish: &Finish<'_>) -> Result<()> {
        let kind = format!(
            "{}.{}",
            if finish.step.is_some() { "step" } else { "job" },
            finish.status.name().to_lowercase()
        );
        let event = json!({ "type": kind, "timestamp": Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true), "data": finish }).to_string();
        let (Some(url), Some(key)) = (&hook.webhook, hook.signing_key()) else {
            let environment = [
                ("PITCHER_JOB", finish.job.to_owned()),
                ("PITCHER_STEP", finish.step.unwrap_or_default().to_owned()),
                ("PITCHER_STATUS", finish.status.name().to_owned()),
                ("PITCHER_EXECUTION", finish.execution_id.to_string()),
                ("PITCHER_EVENT", event),
            ];
            let deadline = Instant::now() + TIMEOUT;
            return run_command(&hook.command, &self.flow.folder, &environment, &Stop::default(), || {
                Some(deadline)
            })
            .0;
        };
        let (settings, key) = (
            GatewaySettings::for_call(url, TIMEOUT, &self.flow.place),
            hmac::Key::new(hmac::HMAC_SHA256, &key),
        );
        let (id, traffic) =
            (format!("msg_{}", Uuid::new_v4().simple()), Traffic::open(&self.pitcher.config.logs)?);
        let post = || {
            let now = Utc::now().timestamp();
            let signature =
                BASE64_STANDARD.encode(hmac::sign(&key, format!("{id}.{now}.{event}").as_bytes()));
            let request = Request::post(url.0.as_str())
                .header("content-type", "application/json")
                .header("webhook-id", &id)
                .header("webhook-timestamp", now)
                .header("webhook-signature", format!("v1,{signature}"))
                .body(event.clone().into_bytes());
            let request = request.map_err(|error| Error::Failed(error.to_string()))?;
            let status =
                gateway::send_once(&settings, request, Instant::now() + TIMEOUT).map(|reply| reply.status);
            traffic
                .iter()
                .for_each(|traffic| traffic.listener(finish.job, &kind, status.as_ref().ok().copied()));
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
}
