//! `check`. It goes on after a fault, so that one run shows them all.

use chrono::Utc;

use super::terminal::{age, say};
use crate::admin::Admin;
use crate::config::{FlowSettings, JobSettings};
use crate::error::{Error, Result};
use crate::gateway;
use crate::job::Finding;
use crate::logs::one_line;
use crate::repository::preflight;

#[derive(Default)]
struct Checklist {
    first_error: Option<Error>,
}

fn line(mark: &str, subject: &str, note: &str) {
    say(&one_line(&format!("{mark:<5} {subject}: {note}")));
}

impl Checklist {
    fn tick<T>(
        &mut self,
        subject: &str,
        result: Result<T>,
        note: impl FnOnce(&T) -> String,
    ) -> Option<T> {
        match &result {
            Ok(value) => line("ok", subject, &note(value)),
            Err(error) => line("FAIL", subject, &error.to_string()),
        }
        result
            .map_err(|error| _ = self.first_error.get_or_insert(error))
            .ok()
    }

    fn report(&mut self, job: &str, findings: Vec<Finding>) {
        for finding in findings {
            match finding {
                Finding::Failure(error) => _ = self.tick(job, Err(error), |()| String::new()),
                Finding::Warning(warning) => line("warn", job, &warning),
            }
        }
    }

    fn steps(&mut self, admin: &Admin, job: &FlowSettings) {
        let findings = admin.check_steps(job);
        if findings.is_empty() {
            line(
                "ok",
                &job.name,
                &format!("its {} step(s) can start", job.steps.len()),
            );
        }
        self.report(&job.name, findings);
    }

    fn relay(&mut self, admin: &Admin, job: &JobSettings) -> Option<()> {
        let name = &job.name;
        let table = self.tick(name, admin.table(name), |table| {
            format!(
                "its table and grants will do, and its key is {}",
                table.key_names().join(", ")
            )
        })?;
        for index in table.missing_indexes().unwrap_or_default() {
            let (setting, statement) = (index.setting, index.statement);
            line(
                "warn",
                name,
                &format!(
                    "no index serves `{setting}`, so each poll may read the whole table. Try: {statement}"
                ),
            );
        }
        match admin.source_warnings(name) {
            Ok(warnings) => warnings
                .iter()
                .for_each(|warning| line("warn", name, warning)),
            Err(error) => self.tick(name, Err(error), |()| String::new())?,
        }
        self.tick(name, admin.backlog(name), |backlog| match backlog {
            (0, _) => "no row waits, so none tries the templates".to_owned(),
            (rows, Some(oldest)) => format!("{rows} row(s) wait, the oldest for {}", age(*oldest)),
            (rows, None) => {
                format!("{rows} row(s) wait. Name a `created_at` column to see how long")
            }
        })?;
        let built = admin
            .preview(name, 1)
            .map(|mut first| first.pop())
            .transpose()?;
        let key = built.and_then(|(message, request)| match request {
            Ok(_) => Ok(job.privacy.key_of(&message)),
            Err(cause) => Err(Error::Failed(format!(
                "row {}: {}",
                job.privacy.key_of(&message),
                job.privacy.censor_for(message.payload()).hide(&cause)
            ))),
        });
        self.tick(name, key, |key| format!("row {key} makes a request"))
            .map(drop)
    }
}

pub(super) fn run(admin: &Admin) -> Result<()> {
    let (config, mut list) = (admin.config(), Checklist::default());
    line(
        "ok",
        "config",
        &format!("{} job(s)", config.job_names().count()),
    );
    let writable = admin
        .repository()
        .and_then(|repository| preflight::check_writable(&repository));
    list.tick("repository", writable, |()| {
        config.repository.url.to_string()
    });
    if let Some(broker) = &config.broker {
        list.tick("broker", admin.reach_broker(), |()| format!("{broker:?}"));
    }
    for (name, settings) in &config.gateways {
        list.tick(
            &format!("gateway {name}"),
            gateway::http::check_connection(settings),
            |()| format!("{:?} takes connections", settings.url),
        );
    }
    for job in config.relays.values() {
        list.relay(admin, job);
        list.report(&job.name, admin.check_listener(job));
    }
    config.flows.values().for_each(|job| list.steps(admin, job));
    let relays = config
        .relays
        .values()
        .map(|job| (&job.name, &job.schedule, job.timezone));
    for (job, schedule, zone) in relays.chain(
        config
            .flows
            .values()
            .map(|job| (&job.name, &job.schedule, job.timezone)),
    ) {
        schedule.iter().for_each(|schedule| {
            line(
                "ok",
                job,
                &format!("it fires at {}", schedule.upcoming(Utc::now(), zone.get())),
            )
        });
    }
    list.first_error.map_or(Ok(()), Err)
}
