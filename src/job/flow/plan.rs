//! What a job of steps does next. It is decided from the repository alone, so anyone may ask.

use crate::config::{FlowSettings, Mode};
use crate::error::Error;
use crate::job::execution::{has_finished, tries};
use crate::repository::{BatchStatus, JobExecution};

#[derive(Debug)]
pub(super) enum Next {
    /// These steps start now. With none, some are still running.
    Start(Vec<usize>),
    End(Option<Error>),
}

/// `executions` are those of one instance, the running one first. Where workers run it, a step that
/// was stopped is theirs to start again.
pub(super) fn next(
    flow: &FlowSettings,
    executions: &[JobExecution],
    handed_over: bool,
    stopping: bool,
) -> Next {
    let (mut start, mut running, mut blocked) = (Vec::new(), false, false);
    let (mut failure, mut stopped) = (None, false);
    for (position, step) in flow.steps.iter().enumerate() {
        let (name, waits) = (&step.name, step.mode != Mode::Detached);
        let now = tries(&executions[..1], name)
            .next()
            .filter(|run| !(handed_over && run.status == BatchStatus::Stopped));
        let spent = step
            .start_limit
            .filter(|limit| tries(executions, name).count() >= limit.get());
        let trouble = match now.map(|run| (run.status, &run.exit_message)) {
            Some((status, _)) if status.is_running() => {
                running = true;
                if waits { break } else { continue }
            }
            Some((BatchStatus::Completed, _)) => continue,
            Some((BatchStatus::Stopped, _)) => None,
            Some((_, cause)) => Some(format!("{name}: {cause}")),
            None if !step.always && (blocked || has_finished(&executions[1..], name)) => continue,
            None if stopping => None,
            None if spent.is_some() => {
                spent.map(|limit| format!("{name}: its start_limit of {limit} is used up"))
            }
            None => {
                start.push(position);
                if waits { break } else { continue }
            }
        };
        stopped |= trouble.is_none();
        blocked |= waits;
        failure = failure.or(trouble);
    }
    match running || !start.is_empty() {
        true => Next::Start(start),
        false => Next::End(
            failure
                .map(Error::Failed)
                .or(stopped.then_some(Error::Stopped)),
        ),
    }
}
