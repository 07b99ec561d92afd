//! Steps: the units that a job runs, records and restarts.
//!
//! A relay is four of them over one [`Cycle`]. Each commits its work before the next may rely on
//! it, so a crash at any point loses nothing:
//!
//! | step | commits | after a crash |
//! |---|---|---|
//! | `read` | the rows, with their message ids | goes on from what it committed |
//! | `dispatch` | the outcomes, in groups | sends what has no outcome, under the same id |
//! | `delete` | the removal of rows that have an outcome | runs again; a row that is gone is fine |
//! | `complete` | the results, and the queue's release | runs again; both are one transaction |

mod cancel;
mod complete;
mod deferred;
mod delete;
mod dispatch;
mod read;
mod remote;
pub(crate) mod task;

pub(crate) use cancel::Cancel;
pub(crate) use delete::MOST_STUCK_ROWS;
pub(crate) use dispatch::Dispatch;

pub(crate) use self::task::{CommandStep, HttpStep, SqlStep, run_command};
pub use self::task::{Step, StepRun};
use crate::error::Result;
use crate::relay::{Cycle, Relay};
use crate::repository::{StepExecution, Writes};

/// One of a fixed run of steps that share a value `C` in memory, as a relay's do.
pub(crate) trait CycleStep<C>: Send + Sync {
    fn name(&self) -> &str;

    /// Whether it runs after an earlier step failed or stopped, and again on every restart.
    fn always(&self) -> bool {
        false
    }

    /// Does the work without waiting for anything, if it can. What it returns is committed along
    /// with the step's own record, and `run` is not called.
    fn run_in_memory(&self, _shared: &mut C, _execution: &mut StepExecution) -> Option<Writes> {
        None
    }

    /// Does the work, and keeps count in `execution`.
    fn run(&self, shared: &mut C, execution: &mut StepExecution) -> Result<()>;
}

/// A `cancel` takes the place of `dispatch`.
pub(crate) fn cancel_steps<'a, 'c>(cancel: &'a Cancel<'_>) -> [&'a dyn CycleStep<Cycle<'c>>; 4] {
    [&read::Read, cancel, &delete::Delete, &complete::Complete]
}

pub(crate) fn relay_steps<'a>(relay: &Relay) -> [&'a dyn CycleStep<Cycle<'a>>; 4] {
    let dispatch: &dyn CycleStep<_> = if relay.broker.is_some() {
        &remote::RemoteDispatch
    } else {
        &Dispatch
    };
    [&read::Read, dispatch, &delete::Delete, &complete::Complete]
}
