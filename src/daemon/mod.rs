//! The processes that run until they are stopped: `serve` and `worker`.

mod scheduler;
pub(crate) mod serve;
mod stuck_alert;
pub(crate) mod worker;

pub(crate) use self::stuck_alert::StuckAlert;
