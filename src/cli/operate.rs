//! `status`, `messages`, `pause` and `resume`.

use std::time::Duration;

use super::history::table;
use super::{Output, say};
use crate::error::{Error, Result};
use crate::job::{JobStatus, Pitcher, Search, Sighting};
use crate::logs::one_line;

pub(super) fn status(
    pitcher: &Pitcher,
    job: Option<String>,
    check: bool,
    max_age: Duration,
    output: Output,
) -> Result<()> {
    let repository = pitcher.repository()?;
    let jobs: Vec<&str> =
        job.as_deref().map_or_else(|| pitcher.config().job_names().collect(), |job| vec![job]);
    let all = jobs.iter().map(|job| pitcher.status(&repository, job, max_age)).collect::<Result<Vec<_>>>()?;
    output.print(all.as_slice(), statuses);
    match all.iter().find_map(|status| Some((&status.job, status.troubles.first()?))) {
        Some((job, trouble)) if check => Err(Error::Failed(format!("{job}: {trouble}"))),
        _ => Ok(()),
    }
}

fn statuses(all: &[JobStatus]) -> String {
    let age = |millis: Option<i64>| {
        millis
            .map(|millis| {
                humantime::format_duration(Duration::from_secs(millis.max(0) as u64 / 1000)).to_string()
            })
            .unwrap_or_default()
    };
    let header =
        ["JOB", "MASTER", "STANDBYS", "LAST POLL", "BACKLOG", "QUEUED", "OLDEST", "SENT/MIN", "FAILED/MIN"];
    let rows = all.iter().map(|JobStatus { job, backlog, overview, .. }| {
        [
            job.clone(),
            overview.master.clone().unwrap_or_default(),
            overview.standbys.len().to_string(),
            age(overview.last_poll_ms_ago),
            backlog.map(|rows| rows.to_string()).unwrap_or_default(),
            overview.queued.to_string(),
            age(overview.oldest_wait_ms),
            overview.sent_last_minute.to_string(),
            overview.failed_last_minute.to_string(),
        ]
    });
    let notes = all.iter().flat_map(|status| {
        let error = status.overview.last_error.iter().filter(|_| status.backlog.is_some());
        status.troubles.iter().chain(error).map(|note| format!("\n{}: {}", status.job, one_line(note)))
    });
    table(header, rows) + &notes.collect::<String>()
}

pub(super) fn messages(
    pitcher: &Pitcher,
    job: Option<String>,
    search: &Search,
    output: Output,
) -> Result<()> {
    let config = pitcher.config();
    let jobs =
        job.map_or_else(|| Ok(config.jobs.values().collect()), |job| config.job(&job).map(|job| vec![job]))?;
    if let Some(job) = jobs.iter().find(|job| search.needs_recipient() && job.recipient.is_none()) {
        return Err(job
            .place
            .error("--to needs the column that holds the recipient. Set `recipient`, or name another job"));
    }
    let (repository, mut found) = (pitcher.repository()?, Vec::new());
    for job in jobs {
        found.extend(pitcher.find_messages(&repository, job, search)?);
    }
    output.print(found.as_slice(), sightings);
    Ok(())
}

fn sightings(found: &[Sighting]) -> String {
    if found.is_empty() {
        return "no such message is due, queued, or in the results since --since".to_owned();
    }
    let row = |one: &Sighting| {
        [
            one.job.clone(),
            one.key.clone(),
            one.message_id.map(|id| id.to_string()).unwrap_or_default(),
            one.read_at.map(|time| time.format("%Y-%m-%d %H:%M:%S").to_string()).unwrap_or_default(),
            one.to.clone().unwrap_or_default(),
            one.status.clone(),
            one.detail.chars().take(200).collect(),
        ]
    };
    table(["JOB", "KEY", "MESSAGE", "READ", "TO", "STATUS", "DETAIL"], found.iter().map(row))
}

pub(super) fn pause(pitcher: &Pitcher, job: &str, paused: bool) -> Result<()> {
    if pitcher.config().flows.contains_key(job) {
        return Err(Error::Usage(format!("`{job}` is a job of steps, and only a relay can be paused")));
    }
    pitcher.config().job(job)?;
    pitcher.repository()?.set_paused(job, paused)?;
    say(&format!("{job} is {}", if paused { "paused" } else { "resumed" }));
    Ok(())
}
