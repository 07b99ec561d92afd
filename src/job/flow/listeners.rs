//! Telling others that a step or a job has ended. A listener that fails changes nothing.

use std::panic::{AssertUnwindSafe, catch_unwind};

use serde::Serialize;

use super::FlowRun;
use crate::config::{Hook, StepSettings};
use crate::job::hook;
use crate::job::hook::HookEvent;
use crate::repository::{BatchStatus, JobExecution, Parameters, Run, StepExecution};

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
        self.tell(
            [&self.flow.on_finish, &self.flow.on_failure],
            execution,
            None,
            &execution.run,
        );
    }

    pub(super) fn step_ended(
        &self,
        settings: &StepSettings,
        execution: &JobExecution,
        step: &StepExecution,
    ) {
        self.tell(
            [&settings.on_finish, &settings.on_failure],
            execution,
            Some(&step.name),
            &step.run,
        );
    }

    fn tell(
        &self,
        [on_finish, on_failure]: [&Option<Hook>; 2],
        execution: &JobExecution,
        step: Option<&str>,
        run: &Run,
    ) {
        let JobExecution {
            job,
            id,
            parameters,
            ..
        } = execution;
        let finish = Finish {
            job,
            execution_id: *id,
            step,
            status: run.status,
            exit_message: &run.exit_message,
            parameters,
        };
        let failed = run.status == BatchStatus::Failed;
        let subject = format!(
            "{job} {parameters}{}",
            step.map(|step| format!(" step {step}")).unwrap_or_default()
        );
        let level = if failed {
            log::Level::Warn
        } else {
            log::Level::Info
        };
        log::log!(
            level,
            "{subject} {} (execution {id}) {}",
            run.status.name(),
            run.exit_message
        );
        for listener in self
            .resources
            .flow_code
            .get(job)
            .iter()
            .flat_map(|code| &code.listeners)
        {
            // The panic has been printed.
            let _ = catch_unwind(AssertUnwindSafe(|| listener(&finish)));
        }
        let status = run.status.name();
        let kind = format!(
            "{}.{}",
            if step.is_some() { "step" } else { "job" },
            status.to_lowercase()
        );
        let event = HookEvent {
            kind: &kind,
            job,
            step,
            status,
            execution_id: Some(*id),
            data: serde_json::json!(finish),
        };
        for hook in on_finish.iter().chain(on_failure.iter().filter(|_| failed)) {
            if let Err(error) = hook::call(&self.resources.config, hook, &event) {
                log::error!("{subject}: its listener failed: {error}");
            }
        }
    }
}
