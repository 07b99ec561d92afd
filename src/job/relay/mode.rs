//! What a master has been started for.

use crate::relay::Observer;
use crate::repository::Parameters;

/// In every mode, the master also carries out the operators' commands that are open.
pub(crate) enum RunMode {
    /// `serve`: it polls or fires, and restarts each failure whenever that is due, until a stop.
    Serve,
    /// `run-job`: it restarts each failure that is due once, and sends the backlog.
    Drain,
    /// `run-job --limit`: it sends this many rows, and restarts nothing.
    Sample { rows: usize, observer: Observer },
    /// `run-job` with parameters: it runs that instance, and restarts no other.
    Instance(Parameters),
    /// `restart-failed`: it restarts each failure once, due or not, the oldest first.
    RestartFailed,
    /// An operator's command found no master, and so does the master's work itself.
    CommandsOnly,
}

impl RunMode {
    pub(super) fn is_daemon(&self) -> bool {
        matches!(self, Self::Serve)
    }

    pub(super) fn restarts_failures(&self) -> bool {
        matches!(self, Self::Serve | Self::Drain | Self::RestartFailed)
    }

    pub(super) fn has_own_work(&self) -> bool {
        !matches!(self, Self::CommandsOnly)
    }
}
