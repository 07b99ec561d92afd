//! What each step of a relay's cycle has to provide.

use crate::error::Result;
use crate::relay::Cycle;
use crate::repository::{StepExecution, Writes};

pub(crate) trait CycleStep {
    fn name(&self) -> &'static str;

    /// Whether the step runs after an earlier one failed or stopped, and again on every restart.
    fn always_runs(&self) -> bool {
        false
    }

    /// Does the work without waiting for anything, if it can. What it returns is committed along
    /// with the step's own record, and `run` is then not called.
    fn run_in_memory(&self, _: &mut Cycle<'_>, _: &mut StepExecution) -> Option<Writes> {
        None
    }

    /// Does the work, and keeps count in `execution`.
    fn run(&self, cycle: &mut Cycle<'_>, execution: &mut StepExecution) -> Result<()>;
}
