//! The master of a relay, which decides when each cycle starts.

mod backpressure;
mod cancellation;
mod commands;
mod master;
mod replay;
mod restarts;
pub(crate) mod source_change;
mod trials;
mod trigger;

pub(crate) use self::backpressure::CYCLE;
pub(crate) use self::master::{LONG_STALL_TIMEOUT, Master, RunMode};
pub(crate) use self::replay::ReplayBacklog;
