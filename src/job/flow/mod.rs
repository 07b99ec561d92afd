//! Jobs of steps.
//!
//! An execution's whole state is its rows. Whoever ends a step asks [`plan`] what is next and
//! commits that only if nobody else has, so no process is in charge.
//!
//! - With no broker, the launcher runs every step under the job's lease. If it dies, the next holder
//!   fails the execution, and a restart runs what did not complete.
//! - With one, each step has a ticket and a lease of its own. If whoever runs it dies, a worker
//!   starts it again within the same execution.

mod builder;
mod checking;
mod code;
mod launching;
mod listeners;
mod names;
mod plan;
mod program;
mod running;
mod sub_job;

use std::collections::HashSet;
use std::sync::{Arc, mpsc};
use std::thread;

pub use self::builder::{Flow, StepSpec};
pub(crate) use self::checking::{
    Finding, check_flow, check_listeners, log_failures_of_fires, require_names_of_fires,
};
pub(crate) use self::code::FlowCode;
pub use self::listeners::Finish;
use self::plan::Next;
use super::launch::Launch;
use super::{execution, lease};
use crate::broker;
use crate::broker::Broker;
use crate::config::{FlowSettings, Mode};
use crate::error::{Error, Result};
use crate::job::Resources;
use crate::repository::{
    BatchStatus, Counter, ExecutionFilter, JobExecution, Lease, Repository, Retry, Ticket, history,
    ids, instance, record, ticket,
};

/// How many steps one process runs at a time, not counting those that only wait for another job.
pub(crate) const MOST_STEPS: usize = 16;

/// One job of steps, as this process takes part in it.
pub(crate) struct FlowRun<'a> {
    pub resources: &'a Resources,
    pub flow: &'a FlowSettings,
    pub repository: &'a Repository,
    pub broker: Option<Arc<dyn Broker>>,
}

impl<'a> FlowRun<'a> {
    pub fn new(
        resources: &'a Resources,
        flow: &'a FlowSettings,
        repository: &'a Repository,
    ) -> Result<Self> {
        Ok(Self {
            resources,
            flow,
            repository,
            broker: resources.broker()?,
        })
    }

    /// Runs as much of `launch` as is this process's to run. Returns the execution's id.
    fn start(&self, lease: &Lease, mut launch: Launch) -> Result<i64> {
        launch.instance.handed_over = self.broker.is_some();
        let id = ids::next(self.repository, &[Counter::Execution])?[0];
        launch
            .history
            .insert(0, execution::new_execution(lease, &launch, id));
        let (tickets, retry) = self.plan(&mut launch.history)?;
        let writes = record::ticket_inserts(
            self.repository,
            &self.flow.name,
            tickets.iter().map(|(ticket, _)| *ticket),
        );
        record::execution(
            lease,
            &launch.instance,
            &mut launch.history[0],
            retry,
            writes,
        )?;
        let mine = self.announce(&launch.history[0], tickets);
        match self.broker {
            Some(_) => mine.map_or(Ok(()), |ticket| self.work_on(ticket, || ())),
            None => self.run_here(lease, id),
        }?;
        Ok(id)
    }

    /// Adds the steps that start now to the first of `executions`, or ends it.
    fn plan(&self, executions: &mut [JobExecution]) -> Result<(Vec<(Ticket, Mode)>, Retry)> {
        let handed_over = self.broker.is_some();
        let mut tickets = Vec::new();
        let stopping = executions[0].run.status == BatchStatus::Stopping
            || !handed_over && self.resources.stop().is_requested();
        match plan::next(self.flow, executions, handed_over, stopping) {
            Next::Start(positions) if positions.is_empty() => {}
            Next::Start(positions) => {
                let ids = ids::next(self.repository, &vec![Counter::Step; positions.len()])?;
                for (settings, step_id) in positions
                    .into_iter()
                    .map(|position| &self.flow.steps[position])
                    .zip(ids)
                {
                    let mut step = execution::new_step(executions, &settings.name, step_id);
                    step.run.status = BatchStatus::Starting;
                    executions[0].steps.push(step);
                    tickets.extend(handed_over.then_some((
                        Ticket::Step {
                            execution_id: executions[0].id,
                            step_id,
                        },
                        settings.mode,
                    )));
                }
            }
            Next::End(error) => {
                execution::end(&mut executions[0].run, error.as_ref());
                return Ok((
                    tickets,
                    execution::retry(executions.len() as u32 - 1, error.as_ref()),
                ));
            }
        }
        Ok((tickets, Retry::default()))
    }

    /// Tells others what was just committed. Returns the `sync` step, which is the caller's to run.
    fn announce(&self, execution: &JobExecution, tickets: Vec<(Ticket, Mode)>) -> Option<Ticket> {
        if !execution.run.status.is_running() {
            self.job_ended(execution);
        }
        let (mine, others): (Vec<_>, Vec<_>) = tickets
            .into_iter()
            .partition(|(_, mode)| *mode == Mode::Sync);
        self.broker.iter().for_each(|broker| {
            broker::publish_tickets(&**broker, others.iter().map(|(ticket, _)| *ticket))
        });
        mine.first().map(|(ticket, _)| *ticket)
    }

    /// Starts what is next after a step has ended.
    fn advance(&self, execution_id: i64) -> Result<Option<Ticket>> {
        loop {
            let version = record::version_of(self.repository, execution_id)?;
            let filter = ExecutionFilter {
                instance_id: Some(instance::id_of_execution(self.repository, execution_id)?),
                ..ExecutionFilter::default()
            };
            let mut executions = self.repository.executions(&filter)?;
            if executions[0].id != execution_id || !executions[0].run.status.is_running() {
                return Ok(None);
            }
            let (tickets, retry) = self.plan(&mut executions)?;
            let writes = record::ticket_inserts(
                self.repository,
                &self.flow.name,
                tickets.iter().map(|(ticket, _)| *ticket),
            );
            if record::execution_if_version(
                self.repository,
                version,
                &executions[0],
                retry,
                writes,
            )? {
                return Ok(self.announce(&executions[0], tickets));
            }
        }
    }

    pub fn load(&self, id: i64) -> Result<JobExecution> {
        history::execution(self.repository, id)?
            .ok_or_else(|| Error::Failed(format!("execution {id} is gone")))
    }

    /// Runs a ticket's step, and each `sync` step after it. `waits` is called if one is a `job` step.
    pub fn work_on(&self, ticket: Ticket, waits: impl Fn()) -> Result<()> {
        let mut next = Some(ticket);
        while let Some(
            ticket @ Ticket::Step {
                execution_id,
                step_id,
            },
        ) = next.filter(|_| !self.resources.stop().is_requested())
        {
            let Some(lease) = ticket::claim(self.repository, ticket, &self.flow.name)? else {
                break;
            };
            next = lease::hold(&lease, |lease| {
                self.run_step(lease, &self.load(execution_id)?, step_id, &waits)?;
                // The ticket goes last, so that a crash before this leaves someone to advance.
                let next = self.advance(execution_id)?;
                ticket::finish(lease, ticket).map(|()| next)
            })?;
        }
        Ok(())
    }

    /// Runs every step on a bounded pool, until the execution has ended.
    fn run_here(&self, lease: &Lease, execution_id: i64) -> Result<()> {
        thread::scope(|scope| {
            let ((ended, endings), mut started, mut running) = (mpsc::channel(), HashSet::new(), 0);
            loop {
                let execution = self.load(execution_id)?;
                let waiting = execution.steps.iter().filter(|step| {
                    step.run.status == BatchStatus::Starting && !started.contains(&step.id)
                });
                for step_id in waiting
                    .map(|step| step.id)
                    .take(MOST_STEPS - running)
                    .collect::<Vec<_>>()
                {
                    let (execution, ended) = (execution.clone(), ended.clone());
                    scope.spawn(move || {
                        ended.send(self.run_step(lease, &execution, step_id, &|| ()))
                    });
                    started.insert(step_id);
                    running += 1;
                }
                if running == 0 {
                    return lease.check();
                }
                endings.recv().expect("a sender is kept")?;
                running -= 1;
                self.advance(execution_id)?;
            }
        })
    }
}
