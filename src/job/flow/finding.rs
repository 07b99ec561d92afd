//! What a check of a job finds.

use crate::error::Error;

pub(crate) enum Finding {
    /// A run would fail.
    Failure(Error),
    /// A run may fail, depending on something that cannot be seen from here.
    Warning(String),
}

impl Finding {
    /// Returns a failure, or only a warning if there is a `proviso` under which a run would work.
    pub(super) fn new(error: Error, proviso: Option<String>) -> Self {
        match proviso {
            Some(proviso) => Self::Warning(format!("{error}. This is no fault if {proviso}")),
            None => Self::Failure(error),
        }
    }
}

/// Which machine would run a step or a hook.
#[derive(Clone, Copy)]
pub(super) enum RunsOn {
    ThisMachine,
    AnyWorker,
}

impl RunsOn {
    /// Returns the proviso under which a program or a file may be missing from this machine.
    pub fn proviso(self) -> Option<String> {
        match self {
            Self::ThisMachine => None,
            Self::AnyWorker => Some("the workers have it".to_owned()),
        }
    }
}
