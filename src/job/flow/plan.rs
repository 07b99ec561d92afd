//! What a job of steps does next. That follows from the stored executions, so any process may ask.

use crate::config::{FlowSettings, Mode, StepSettings};
use crate::error::Error;
use crate::job::execution::{has_finished, tries};
use crate::repository::{BatchStatus, JobExecution};

#[derive(Debug)]
pub(super) enum Next {
    /// The steps at these positions start now.
    Start(Vec<usize>),
    /// Nothing starts until a running step has ended.
    Wait,
    /// The execution ends, with this error unless it is complete.
    End(Option<Error>),
}

#[derive(Clone, Copy)]
pub(super) struct Circumstances {
    /// Whether the workers run the execution. They start a step again that was stopped.
    pub handed_over: bool,
    /// Whether the execution was asked to stop, so that no further step may start.
    pub is_stopping: bool,
}

/// Where one step stands in the running execution.
enum StepStanding {
    /// It has completed, or is left out.
    Passed,
    Ready,
    Running,
    Stopped,
    Failed(String),
}

/// Returns what comes next. `executions` are those of one instance, the running one first.
pub(super) fn next(
    flow: &FlowSettings,
    executions: &[JobExecution],
    circumstances: Circumstances,
) -> Next {
    let mut ready = Vec::new();
    let mut any_running = false;
    let mut any_stopped = false;
    let mut first_failure = None;
    // Once a step that others wait for has failed or stopped, only the `always` steps start.
    let mut is_blocked = false;
    for (position, step) in flow.steps.iter().enumerate() {
        let others_wait = step.mode != Mode::Detached;
        let is_left_out =
            !step.always && (is_blocked || has_finished(&executions[1..], &step.name));
        let standing = match standing_if_tried(step, executions, circumstances) {
            Some(standing) => standing,
            None if is_left_out => StepStanding::Passed,
            None => standing_if_due(step, executions, circumstances),
        };
        let is_unfinished = matches!(standing, StepStanding::Ready | StepStanding::Running);
        match standing {
            StepStanding::Passed => {}
            StepStanding::Ready => ready.push(position),
            StepStanding::Running => any_running = true,
            StepStanding::Stopped => {
                any_stopped = true;
                is_blocked |= others_wait;
            }
            StepStanding::Failed(cause) => {
                first_failure.get_or_insert(format!("{}: {cause}", step.name));
                is_blocked |= others_wait;
            }
        }
        if is_unfinished && others_wait {
            break;
        }
    }
    if !ready.is_empty() {
        Next::Start(ready)
    } else if any_running {
        Next::Wait
    } else if let Some(cause) = first_failure {
        Next::End(Some(Error::Failed(cause)))
    } else if any_stopped {
        Next::End(Some(Error::Stopped))
    } else {
        Next::End(None)
    }
}

/// Returns how the step's last try in the running execution stands, if it has one that counts.
fn standing_if_tried(
    step: &StepSettings,
    executions: &[JobExecution],
    circumstances: Circumstances,
) -> Option<StepStanding> {
    let last = tries(&executions[..1], &step.name).next()?;
    match last.status {
        status if status.is_running() => Some(StepStanding::Running),
        BatchStatus::Completed => Some(StepStanding::Passed),
        BatchStatus::Stopped if circumstances.handed_over => None,
        BatchStatus::Stopped => Some(StepStanding::Stopped),
        _ => Some(StepStanding::Failed(last.exit_message.clone())),
    }
}

/// Returns whether a step whose turn has come may start, or why not.
fn standing_if_due(
    step: &StepSettings,
    executions: &[JobExecution],
    circumstances: Circumstances,
) -> StepStanding {
    if circumstances.is_stopping {
        return StepStanding::Stopped;
    }
    match step.start_limit {
        Some(limit) if tries(executions, &step.name).count() >= limit.get() => {
            StepStanding::Failed(format!("its start_limit of {limit} is used up"))
        }
        _ => StepStanding::Ready,
    }
}
