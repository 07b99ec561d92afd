//! Job and step executions, as Spring Batch models them.

use chrono::{Local, NaiveDateTime, SubsecRound};
use serde::{Deserialize, Serialize};

use super::parameters::Parameters;
use crate::privacy;

/// Spring Batch's statuses, from the mildest to the most severe.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "UPPERCASE")]
pub enum BatchStatus {
    /// It ran to its end.
    Completed,
    /// It is about to run.
    Starting,
    /// It is running.
    Started,
    /// It is running, and was asked to stop.
    Stopping,
    /// It stopped on request, and can be restarted.
    Stopped,
    /// It failed or crashed, and can be restarted.
    Failed,
    /// It was given up, and is never restarted.
    Abandoned,
    /// Its state was lost.
    Unknown,
}

impl BatchStatus {
    /// The name in the tables.
    pub fn name(self) -> &'static str {
        match self {
            Self::Completed => "COMPLETED",
            Self::Starting => "STARTING",
            Self::Started => "STARTED",
            Self::Stopping => "STOPPING",
            Self::Stopped => "STOPPED",
            Self::Failed => "FAILED",
            Self::Abandoned => "ABANDONED",
            Self::Unknown => "UNKNOWN",
        }
    }

    pub(crate) fn is_running(self) -> bool {
        matches!(self, Self::Starting | Self::Started | Self::Stopping)
    }

    pub(super) fn parse(name: &str) -> Self {
        clap::ValueEnum::from_str(name, true).unwrap_or(Self::Unknown)
    }
}

/// What an execution remembers. A restart begins with what the last try left here.
pub type Context = serde_json::Map<String, serde_json::Value>;

/// What a step did, in Spring Batch's terms.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Counters {
    /// Items taken on.
    pub read: usize,
    /// Items done.
    pub write: usize,
    /// Items that needed nothing.
    pub filter: usize,
    /// Items given up as wrong.
    pub skip: usize,
    /// Transactions committed.
    pub commit: usize,
}

/// How far an execution has come.
#[derive(Debug, Clone, Serialize)]
pub struct Run {
    /// Its status.
    pub status: BatchStatus,
    /// When it started, in local time.
    pub start_time: Option<NaiveDateTime>,
    /// When it ended, in local time.
    pub end_time: Option<NaiveDateTime>,
    /// Why it did not complete.
    pub exit_message: String,
    /// What it remembers.
    pub context: Context,
    /// The status in the tables, if it has a row yet.
    #[serde(skip)]
    pub(super) stored: Option<BatchStatus>,
    #[serde(skip)]
    pub(super) stored_context: Context,
    /// The context as it was in the tables, with its Java classes.
    #[serde(skip)]
    pub(super) as_read: Context,
}

impl Run {
    /// It remembers what `earlier` did.
    pub(crate) fn start(earlier: Option<&Self>) -> Self {
        let (context, as_read) = earlier
            .map(|run| (run.context.clone(), run.as_read.clone()))
            .unwrap_or_default();
        Self {
            status: BatchStatus::Started,
            start_time: Some(now()),
            end_time: None,
            exit_message: String::new(),
            context,
            as_read,
            stored: None,
            stored_context: Context::new(),
        }
    }

    pub(crate) fn end(&mut self, status: BatchStatus, message: &str) {
        self.exit_message = cut(&privacy::clean(message).replace('\0', ""), SHORT_TEXT).to_owned();
        (self.status, self.end_time) = (status, Some(now()));
    }

    pub(super) fn is_stored(&self) -> bool {
        self.stored == Some(self.status)
    }
}

/// One try at one step.
#[derive(Debug, Clone, Serialize)]
pub struct StepExecution {
    /// Its `STEP_EXECUTION_ID`.
    pub id: i64,
    /// The step's name.
    pub name: String,
    /// How far it has come.
    #[serde(flatten)]
    pub run: Run,
    /// What it did.
    pub counters: Counters,
}

/// One try at one job instance.
#[derive(Debug, Clone, Serialize)]
pub struct JobExecution {
    /// Its `JOB_EXECUTION_ID`.
    pub id: i64,
    /// Its `JOB_INSTANCE_ID`.
    pub instance_id: i64,
    /// The job's name.
    pub job: String,
    /// What it was launched with.
    pub parameters: Parameters,
    /// How far it has come.
    #[serde(flatten)]
    pub run: Run,
    /// The steps that it ran, in order.
    pub steps: Vec<StepExecution>,
}

/// The length of Spring Batch's short text columns, in UTF-16 units.
pub(super) const SHORT_TEXT: usize = 2500;

pub(super) fn cut(text: &str, mut units: usize) -> &str {
    let end = text.char_indices().find(|(_, character)| {
        units
            .checked_sub(character.len_utf16())
            .map(|left| units = left)
            .is_none()
    });
    &text[..end.map_or(text.len(), |(offset, _)| offset)]
}

/// Spring Batch writes the local wall clock.
pub(super) fn now() -> NaiveDateTime {
    Local::now().naive_local().trunc_subsecs(6)
}
