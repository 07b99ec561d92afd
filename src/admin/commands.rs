//! What an operator may have done. Each leaves a row in `pitcher_audit`.
//!
//! Whatever touches a relay's messages is its master's to do. The row asks the master, and where
//! there is none, the command becomes it.

use std::time::Duration;

use uuid::Uuid;

use super::Admin;
use crate::config::Retention;
use crate::error::{Error, Result};
use crate::job::relay::master;
use crate::job::{FlowRun, Inbox, ReplayBacklog, RunMode, Summary, lease, run};
use crate::repository::{
    Acquire, ExecutionFilter, JobExecution, Node, OperatorCommand, Replay, audit, chunk, instance,
    pause_among, prune, record, streak,
};
use crate::source::{Narrowing, Source};

/// An action on a job, and who asks for it.
pub(crate) struct CommandRequest<'a> {
    pub job: &'a str,
    pub operator: &'a str,
    pub action: OperatorCommand,
}

/// What came of a directive.
pub(crate) struct Done {
    pub affected: usize,
    /// What was sent, if this process did the sending.
    pub summary: Option<Summary>,
}

impl Admin {
    /// How many rows a `cancel` would end.
    pub fn count_matching(&self, job: &str, condition: &str) -> Result<u64> {
        self.table(job)?
            .narrowed(&Narrowing::Where(condition))?
            .count()
    }

    /// How many messages an `abandon` would cancel, at most.
    pub fn count_queued(&self, execution: &JobExecution) -> Result<usize> {
        let repository = self.repository()?;
        let instance_id = instance::open_of_execution(&repository, &execution.job, execution.id)?
            .instance
            .id;
        let chunks = chunk::all_queued(&repository, &execution.job)?.into_iter();
        Ok(chunks
            .filter(|chunk| chunk.instance_id == instance_id)
            .map(|chunk| chunk.unsettled)
            .sum())
    }

    pub fn find_replayable(&self, job: &str, replay: &Replay) -> Result<ReplayBacklog> {
        let settings = self.config().relay(job)?;
        if replay.status == "SENT" && replay.since.is_none() && replay.id.is_none() {
            return Err(Error::Usage(
                "that would send every message again. Add --since or --id".to_owned(),
            ));
        }
        if !Replay::STATUSES.contains(&replay.status.as_str()) {
            return Err(Error::Usage(format!(
                "only these can be replayed: {}",
                Replay::STATUSES.join(", ")
            )));
        }
        ReplayBacklog::find(&self.repository()?, settings, replay)
    }

    /// Carries a directive out, or sees it carried out.
    pub fn carry_out(&self, directive: &CommandRequest<'_>) -> Result<Done> {
        match self.is_for_master(directive) {
            true => self.await_master(directive.job, self.hand_over(directive)?),
            false => self
                .audited(directive, || self.do_here(directive))
                .map(|affected| Done {
                    affected,
                    summary: None,
                }),
        }
    }

    /// As [`Self::carry_out`], for a daemon: it leaves to the job's master whatever is the master's.
    pub fn submit(&self, directive: &CommandRequest<'_>) -> Result<()> {
        if self.is_for_master(directive) {
            self.hand_over(directive).map(drop)
        } else {
            self.carry_out(directive).map(drop)
        }
    }

    pub fn prune(&self, job: &str, operator: &str, retention: &Retention) -> Result<usize> {
        let go_on = || !self.resources.stop().is_requested();
        self.audited(
            &CommandRequest {
                job,
                operator,
                action: OperatorCommand::Prune,
            },
            || prune::old_history(&self.repository()?, job, retention, go_on),
        )
    }

    fn is_for_master(&self, directive: &CommandRequest<'_>) -> bool {
        !self.config().flows.contains_key(directive.job)
            && !matches!(
                directive.action,
                OperatorCommand::Pause { .. } | OperatorCommand::Resume
            )
    }

    fn audited(
        &self,
        directive: &CommandRequest<'_>,
        work: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        self.refuse_pointless(directive)?;
        let repository = self.repository()?;
        let earlier = audit::open_commands(&repository, directive.job)?;
        let id = audit::open(
            &repository,
            directive.job,
            &directive.action,
            directive.operator,
        )?;
        if let OperatorCommand::Pause { .. } | OperatorCommand::Resume = directive.action {
            // Only now, so that one pause follows another with no gap.
            let mut pauses = earlier.iter().filter(|open| open.pause().is_some());
            pauses.try_for_each(|pause| audit::close(&repository, pause.id, &Ok(0)))?;
        }
        let outcome = work();
        if !matches!(directive.action, OperatorCommand::Pause { .. }) {
            audit::close(&repository, id, &outcome)?;
        }
        outcome
    }

    fn refuse_pointless(&self, directive: &CommandRequest<'_>) -> Result<()> {
        let job = directive.job;
        self.config().jobs_named(Some(job))?;
        match directive.action {
            OperatorCommand::Pause {
                except_urgent: true,
            } if !self.config().relay(job)?.polls_for_urgent() => {
                return Err(Error::Usage(format!(
                    "--except-urgent needs a relay that polls, and has `urgent`. `{job}` is not paused"
                )));
            }
            OperatorCommand::Replay(_) => {
                let is_paused =
                    pause_among(&audit::open_commands(&self.repository()?, job)?).is_some();
                let settings = self.config().relay(job)?;
                if is_paused || settings.is_outside_window() && settings.window_for.is_none() {
                    return Err(Error::Usage(format!(
                        "`{job}` is paused, or outside its window. Replay once it sends again"
                    )));
                }
            }
            OperatorCommand::Pause { .. }
            | OperatorCommand::Resume
            | OperatorCommand::Cancel { .. } => _ = self.config().relay(job)?,
            _ => {}
        }
        Ok(())
    }

    /// A job of steps has no master that could be asked.
    fn do_here(&self, directive: &CommandRequest<'_>) -> Result<usize> {
        let repository = self.repository()?;
        let Some(flow) = self.config().flows.get(directive.job) else {
            return if directive.action == OperatorCommand::Resume {
                streak::delete_all(&repository, directive.job)
            } else {
                Ok(0)
            };
        };
        match directive.action {
            OperatorCommand::Abandon { execution } => {
                FlowRun::new(&self.resources, flow, &repository)?
                    .abandon(execution)
                    .map(|()| 0)
            }
            OperatorCommand::Restart => run::restart_failed(&self.resources, directive.job)
                .map(|summary| summary.executions.len()),
            OperatorCommand::Stop => {
                let last = ExecutionFilter {
                    job: Some(directive.job.to_owned()),
                    limit: Some(1),
                    ..ExecutionFilter::default()
                };
                repository
                    .executions(&last)?
                    .iter()
                    .map(|last| record::request_stop(&repository, last.id).map(usize::from))
                    .sum()
            }
            _ => Ok(0),
        }
    }

    fn hand_over(&self, directive: &CommandRequest<'_>) -> Result<Uuid> {
        self.refuse_pointless(directive)?;
        audit::open(
            &self.repository()?,
            directive.job,
            &directive.action,
            directive.operator,
        )
    }

    fn await_master(&self, job: &str, id: Uuid) -> Result<Done> {
        const LEFT_OPEN: &str = "It is not finished, and the job's next master goes on with it";
        let (repository, node, mut summary) =
            (self.repository()?, Node::this_process(), None::<Summary>);
        loop {
            let entry = audit::entries(&repository, Some(id))?.pop();
            match entry.map_or((None, None), |entry| (entry.affected, entry.error)) {
                (_, Some(error)) => return Err(Error::Failed(error)),
                (Some(affected), _) => {
                    return Ok(Done {
                        affected: affected as usize,
                        summary,
                    });
                }
                _ if summary.is_some()
                    || !self.resources.stop().sleep(Duration::from_millis(20)) =>
                {
                    let cause = summary
                        .and_then(|summary| summary.error)
                        .map(|error| format!("{error}. "));
                    return Err(Error::Failed(cause.unwrap_or_default() + LEFT_OPEN));
                }
                _ => {}
            }
            if let Acquire::Won(lease) =
                crate::repository::lease::acquire(&repository, job, job, &node)?
            {
                let led = lease::hold(&lease, |lease| {
                    let relay = self.resources.relay(job)?;
                    master::run(
                        &self.resources,
                        &relay,
                        lease,
                        &RunMode::CommandsOnly,
                        &Inbox::new(),
                    )
                });
                summary =
                    Some(led.map_err(|error| Error::Failed(format!("{error}. {LEFT_OPEN}")))?);
            }
        }
    }
}
