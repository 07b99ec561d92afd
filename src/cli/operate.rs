//! The commands that change what a job does. Those that send or destroy in bulk count first, and ask.

use chrono::Utc;

use super::arguments::{Ages, ReplayFilter};
use super::run::stop_on_signal;
use super::terminal::{Consent, say};
use crate::admin::{Admin, CommandRequest, Done, ago};
use crate::config::{Restart, Retention};
use crate::error::{Error, Result};
use crate::repository::{OperatorCommand, Replay, prune};

/// Who the audit row names.
fn operator() -> String {
    let user = ["SUDO_USER", "USER", "LOGNAME"]
        .into_iter()
        .find_map(|name| std::env::var(name).ok());
    format!(
        "{:.100}@{:.150}",
        user.unwrap_or_default(),
        gethostname::gethostname().to_string_lossy()
    )
}

fn direct(admin: &Admin, job: &str, action: OperatorCommand) -> Result<Done> {
    stop_on_signal(admin.resources().stop())?;
    admin.carry_out(&CommandRequest {
        job,
        operator: &operator(),
        action,
    })
}

pub(super) fn pause(admin: &Admin, job: &str, except_urgent: bool) -> Result<()> {
    direct(admin, job, OperatorCommand::Pause { except_urgent })?;
    say(&format!(
        "{job} is paused{}",
        if except_urgent {
            ", except for its urgent rows"
        } else {
            ""
        }
    ));
    Ok(())
}

pub(super) fn resume(admin: &Admin, job: &str) -> Result<()> {
    direct(admin, job, OperatorCommand::Resume).map(|_| say(&format!("{job} is resumed")))
}

pub(super) fn cancel(admin: &Admin, job: &str, condition: String, consent: Consent) -> Result<()> {
    let rows = admin.count_matching(job, &condition)?;
    if rows == 0 {
        say(&format!("{job}: no waiting row matches"));
        return Ok(());
    }
    consent.to(&format!("cancel {rows} row(s) of {job}"))?;
    let done = direct(admin, job, OperatorCommand::Cancel { condition })?;
    say(&format!("{job}: {} message(s) cancelled", done.affected));
    Ok(())
}

pub(super) fn replay(
    admin: &Admin,
    job: &str,
    filter: ReplayFilter,
    consent: Consent,
) -> Result<()> {
    let ReplayFilter {
        status,
        since,
        id,
        again,
        response,
    } = filter;
    let replay = Replay {
        status: status.to_uppercase(),
        id,
        since: since.and_then(ago),
        ended_by: Utc::now(),
        again,
        response,
    };
    let found = admin.find_replayable(job, &replay)?;
    found
        .skipped
        .iter()
        .for_each(|(reason, count)| say(&format!("{job}: {count} left out: {reason}")));
    if found.left() == 0 {
        say(&format!("{job}: nothing to replay"));
        return Ok(());
    }
    let caution = if replay.is_in_doubt() {
        ", which may have arrived already"
    } else {
        ""
    };
    consent.to(&format!(
        "send {} {} message(s) of {job} again{caution}",
        found.left(),
        replay.status
    ))?;
    let Done { affected, summary } = direct(admin, job, OperatorCommand::Replay(replay))?;
    say(&format!("{job}: {affected} message(s) replayed"));
    summary
        .inspect(|summary| say(&summary.to_string()))
        .and_then(|summary| summary.error)
        .map_or(Ok(()), Err)
}

pub(super) fn stop(admin: &Admin, target: &str) -> Result<()> {
    let job = match target
        .parse()
        .ok()
        .filter(|_| admin.config().job_names().all(|job| job != target))
    {
        None => target.to_owned(),
        Some(id) => match admin.execution(id)? {
            execution if execution.run.status.is_running() => execution.job,
            execution => {
                return Err(Error::Usage(format!(
                    "execution {id} is {}, and not running",
                    execution.run.status.name()
                )));
            }
        },
    };
    let restarts = admin
        .config()
        .flows
        .get(&job)
        .is_some_and(|flow| flow.restart == Restart::Auto);
    say(
        &match direct(admin, &job, OperatorCommand::Stop)?.affected {
            0 => format!("{job} is not running"),
            _ if restarts => {
                format!("{job} is stopping. It has restart = \"auto\", so `serve` will resume it")
            }
            _ => format!("{job} is stopping"),
        },
    );
    Ok(())
}

pub(super) fn abandon(admin: &Admin, id: i64, consent: Consent) -> Result<()> {
    let execution = admin.execution(id)?;
    let job = &execution.job;
    if admin.config().relays.contains_key(job) {
        consent.to(&format!(
            "cancel what is unsent of the {} message(s) that execution {id} holds",
            admin.count_queued(&execution)?
        ))?;
    }
    direct(admin, job, OperatorCommand::Abandon { execution: id })
        .map(|_| say(&format!("the instance of execution {id} is abandoned")))
}

pub(super) fn prune(admin: &Admin, job: Option<&str>, ages: &Ages, consent: Consent) -> Result<()> {
    let usual = admin.config().retention;
    let retention = Retention {
        cycles: ages.cycles.or(usual.cycles),
        instances: ages.instances.or(usual.instances),
        results: ages.results.or(usual.results),
    };
    let (repository, mut due, mut plans) = (admin.repository()?, Vec::new(), Vec::new());
    for job in admin.config().jobs_named(job)? {
        let (instances, results) = prune::expired(&repository, job, &retention)?;
        if instances + results > 0 {
            plans.push(format!(
                "{instances} instance(s) and {results} result(s) of {job}"
            ));
            due.push(job);
        }
    }
    if due.is_empty() {
        say("nothing is old enough");
        return Ok(());
    }
    consent.to(&format!("remove {}", plans.join(", ")))?;
    stop_on_signal(admin.resources().stop())?;
    due.into_iter().try_for_each(|job| {
        admin
            .prune(job, &operator(), &retention)
            .map(|total| say(&format!("{job}: {total} removed")))
    })
}
