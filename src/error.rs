//! The one error type, sorted by what a caller can do about it.

/// A result whose error is pitcher's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something did not happen.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A wrong call or config. Nothing was touched.
    #[error("{0}")]
    Usage(String),
    /// A server is away or busy, so the same call may work later.
    #[error("{0}")]
    Unavailable(String),
    /// A row with the same unique key exists.
    #[error("{0}")]
    Duplicate(String),
    /// The work itself failed.
    #[error("{0}")]
    Failed(String),
    /// The job instance has finished, and never runs again.
    #[error("{0}")]
    AlreadyComplete(String),
    /// Another process holds the job.
    #[error("{0}")]
    RunningElsewhere(String),
    /// The job's lease was not renewed in time, so another node may be its master.
    #[error("the lease could not be renewed, because the repository did not answer")]
    LeaseLapsed,
    /// What is left may be sent only when the job's sending window opens, after this long.
    #[error("what is left waits for the sending window")]
    OutsideWindow(std::time::Duration),
    /// The messages of this many rows have outcomes, but the rows stay in the source until another
    /// transaction unlocks them.
    #[error(
        "{0} row(s) are locked by another transaction. Their results are stored, and they are not \
         sent again. End that transaction, and run the job again to remove them"
    )]
    RowsLocked(usize),
    /// A stop was asked for.
    #[error("stopped before the end; the next run resumes it")]
    Stopped,
}

impl Error {
    /// Returns the exit code that the `pitcher` binary gives for this error.
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Stopped | Self::OutsideWindow(_) => 0,
            Self::Unavailable(_)
            | Self::Duplicate(_)
            | Self::Failed(_)
            | Self::LeaseLapsed
            | Self::RowsLocked(_) => 1,
            Self::Usage(_) => 2,
            Self::AlreadyComplete(_) => 3,
            Self::RunningElsewhere(_) => 4,
        }
    }

    /// Returns whether the work was only put off, and nothing is wrong.
    pub(crate) fn is_stop(&self) -> bool {
        matches!(
            self,
            Self::Stopped | Self::OutsideWindow(_) | Self::RowsLocked(_)
        )
    }

    /// Turns `RowsLocked` into `Failed`, for a caller that will not wait for the rows to be
    /// unlocked.
    pub(crate) fn without_waiting_for_locks(self) -> Self {
        match self {
            Self::RowsLocked(_) => Self::Failed(self.to_string()),
            other => other,
        }
    }

    /// Puts `subject` in front of the message.
    pub(crate) fn about(self, subject: &str) -> Self {
        self.reworded(|text| format!("{subject}: {text}"))
    }

    fn reworded(mut self, reword: impl FnOnce(&str) -> String) -> Self {
        match &mut self {
            Self::Usage(text)
            | Self::Unavailable(text)
            | Self::Duplicate(text)
            | Self::Failed(text)
            | Self::AlreadyComplete(text)
            | Self::RunningElsewhere(text) => *text = reword(text),
            Self::LeaseLapsed | Self::OutsideWindow(_) | Self::RowsLocked(_) | Self::Stopped => {}
        }
        self
    }

    /// Blames a statement that the server refused on the setting that it was built from.
    pub(crate) fn caused_by_setting(self, setting: &dyn std::fmt::Display, hint: &str) -> Self {
        match self {
            Self::Failed(text) => Self::Usage(format!("{setting}: {text}. {hint}")),
            other => other,
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

/// Returns an error followed by its causes, which drivers often leave out of their own text.
pub(crate) fn with_causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// Returns a hint for a wrong `name`, which offers the nearest of `known` and lists them all.
pub(crate) fn suggest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const MOST_LISTED: usize = 60;
    let known: Vec<&str> = known.into_iter().collect();
    let likeness = |other: &str| {
        let (name, other) = (name.to_lowercase(), other.to_lowercase());
        // Jaro-Winkler misses two swapped letters in a short name, as in `dya`.
        let is_one_edit_away = name.len() > 2 && strsim::osa_distance(&name, &other) == 1;
        strsim::jaro_winkler(&name, &other).max(if is_one_edit_away { 0.8 } else { 0.0 })
    };
    let Some(nearest) = known
        .iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
    else {
        return "There are none.".to_owned();
    };
    let mut list = known[..known.len().min(MOST_LISTED)].join(", ");
    if known.len() > MOST_LISTED {
        list += &format!(" and {} more", known.len() - MOST_LISTED);
    }
    if likeness(nearest) > 0.7 {
        format!("Did you mean `{nearest}`? Known: {list}.")
    } else {
        format!("Known: {list}.")
    }
}
