//! Launching, restarting and scheduling jobs.
//!
//! - An instance is a job's name and its identifying parameters. Once complete it never runs again.
//! - Only the holder of a job's lease launches it, so an execution that a new holder finds running
//!   has crashed. It is failed, and restarted like any other failure.
//! - `run-job`, `restart-failed` and `serve` are one [`Master`] with different goals.

pub(crate) mod execute;
mod fires;
pub(crate) mod flow;
pub(crate) mod hook;
pub(crate) mod launch;
pub(crate) mod lease;
pub(crate) mod relay;
mod resources;
mod summary;

pub(crate) use self::fires::Fires;
pub(crate) use self::flow::{
    Finding, FlowRun, MOST_STEPS, log_failures_of_fires, require_names_of_fires,
};
pub use self::flow::{Finish, Flow, StepSpec};
pub(crate) use self::hook::HookEvent;
pub(crate) use self::launch::Launch;
pub(crate) use self::relay::{CYCLE, LONG_STALL_TIMEOUT, Master, ReplayBacklog, RunMode};
pub use self::summary::Summary;
