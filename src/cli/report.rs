//! `status` and `messages`.

use std::time::Duration;

use super::terminal::{Output, age, table};
use crate::admin::{Admin, JobStatus, MessageView, Search};
use crate::error::{Error, Result};
use crate::logs::one_line;

pub(super) fn status(
    admin: &Admin,
    job: Option<&str>,
    check: bool,
    max_age: Option<Duration>,
    output: Output,
) -> Result<()> {
    let jobs = admin.config().jobs_named(job)?;
    let all = jobs
        .iter()
        .map(|job| admin.status(job, max_age))
        .collect::<Result<Vec<_>>>()?;
    output.print(all.as_slice(), statuses);
    match all
        .iter()
        .find_map(|status| Some((&status.job, status.troubles.first()?)))
    {
        Some((job, trouble)) if check => Err(Error::Failed(format!("{job}: {trouble}"))),
        _ => Ok(()),
    }
}

fn statuses(all: &[JobStatus]) -> String {
    let age = |millis: Option<i64>| {
        millis
            .map(|millis| age(Duration::from_millis(millis.max(0) as u64)))
            .unwrap_or_default()
    };
    let header = [
        "JOB",
        "MASTER",
        "STANDBYS",
        "LAST POLL",
        "BACKLOG",
        "QUEUED",
        "OLDEST",
        "SENT/MIN",
        "FAILED/MIN",
        "GATEWAYS",
    ];
    let rows = all.iter().map(|status| {
        let of_relay = |count: i64| {
            if status.is_relay {
                count.to_string()
            } else {
                String::new()
            }
        };
        [
            status.job.clone(),
            status.master.clone().unwrap_or_default(),
            status
                .nodes
                .iter()
                .filter(|node| node.role == "standby")
                .count()
                .to_string(),
            age(status.last_poll_ms_ago),
            status
                .backlog
                .map(|rows| rows.to_string())
                .unwrap_or_default(),
            of_relay(status.queued),
            age(status.oldest_wait_ms),
            of_relay(status.sent_last_minute),
            of_relay(status.failed_last_minute),
            Vec::from_iter(
                status
                    .gateways
                    .iter()
                    .map(|gateway| format!("{} {}", gateway.name, gateway.state.name())),
            )
            .join(", "),
        ]
    });
    let notes = all.iter().flat_map(|status| {
        let gateways = status.gateways.iter().filter_map(|gateway| {
            Some(format!(
                "gateway {}: {}",
                gateway.name,
                gateway.failure.as_ref()?
            ))
        });
        let error = status
            .failed_execution
            .zip(status.last_error.as_ref())
            .filter(|_| status.is_relay);
        let notes = status
            .troubles
            .iter()
            .map(ToString::to_string)
            .chain(gateways)
            .chain(error.map(|(id, error)| format!("execution {id} failed: {error}")));
        notes.map(|note| format!("\n{}: {}", status.job, one_line(&note)))
    });
    table(header, rows) + &notes.collect::<String>()
}

pub(super) fn messages(
    admin: &Admin,
    job: Option<&str>,
    search: &Search,
    output: Output,
) -> Result<()> {
    let found = admin.find_messages(job, search)?;
    output.print(found.views.as_slice(), views);
    found
        .caveats
        .iter()
        .for_each(|caveat| log::warn!("{caveat}"));
    Ok(())
}

fn views(found: &[MessageView]) -> String {
    if found.is_empty() {
        return "no such message was found".to_owned();
    }
    let row = |one: &MessageView| {
        let note = match one.no_replay.as_deref() {
            Some("replayed") => " (replayed)",
            _ if one.is_replay => " (a replay)",
            _ => "",
        };
        [
            one.job.clone(),
            one.key.clone(),
            one.message_id.map(|id| id.to_string()).unwrap_or_default(),
            one.read_at
                .map(|time| time.format("%Y-%m-%d %H:%M:%S").to_string())
                .unwrap_or_default(),
            one.to.clone().unwrap_or_default(),
            one.status.clone() + note,
            one.detail.chars().take(200).collect(),
        ]
    };
    table(
        ["JOB", "KEY", "MESSAGE", "READ", "TO", "STATUS", "DETAIL"],
        found.iter().map(row),
    )
}
