//! What a run did.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Serialize, Serializer};

use crate::error::{Error, Result};
use crate::message::Status;
use crate::relay::CycleCounts;
use crate::repository::BatchStatus;

/// What one call of `run-job` or `restart-failed` did for one job.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The job's name.
    pub job: String,
    /// How many executions ended with each status.
    pub cycles: BTreeMap<BatchStatus, u64>,
    /// How many messages ended with each status.
    pub messages: BTreeMap<Status, u64>,
    /// How many messages were taken on and are still to be sent.
    pub unsent: usize,
    /// For a job of steps: each execution's id and status. One that is `STARTED` is with the
    /// workers.
    pub executions: Vec<(i64, BatchStatus)>,
    /// Whether an operator has paused the job.
    pub paused: bool,
    /// How long it took.
    pub seconds: f64,
    /// The first reason why work is left, other than a stop.
    #[serde(serialize_with = "as_text")]
    pub error: Option<Error>,
}

fn as_text<S: Serializer>(error: &Option<Error>, out: S) -> Result<S::Ok, S::Error> {
    error
        .as_ref()
        .map(|error| crate::privacy::clean(&error.to_string()))
        .serialize(out)
}

impl Summary {
    /// Returns the summary, or its `error` if the run left work undone.
    pub fn into_result(self) -> crate::Result<Self> {
        match self.error {
            Some(error) => Err(error),
            None => Ok(self),
        }
    }

    pub(crate) fn new(job: &str) -> Self {
        Self {
            job: job.to_owned(),
            ..Self::default()
        }
    }

    pub(crate) fn add(&mut self, status: BatchStatus, counts: &CycleCounts) {
        *self.cycles.entry(status).or_default() += 1;
        for (status, count) in &counts.outcomes {
            *self.messages.entry(*status).or_default() += count;
        }
        self.unsent += counts.unsent + counts.returned;
    }

    /// Keeps the first error. A stop is not a failure.
    pub(crate) fn fail(&mut self, error: Error) {
        if !error.is_stop() {
            self.error.get_or_insert(error);
        }
    }
}

/// Returns a text such as `2998 sent, 2 rejected`.
pub(crate) fn outcomes(messages: &BTreeMap<Status, u64>, unsent: usize) -> String {
    let mut parts: Vec<_> = messages
        .iter()
        .map(|(status, count)| format!("{count} {}", status.name().to_lowercase()))
        .collect();
    if unsent > 0 {
        parts.push(format!("{unsent} unsent"));
    }
    if parts.is_empty() {
        "no messages".to_owned()
    } else {
        parts.join(", ")
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let job = &self.job;
        if self.cycles.is_empty() {
            let text = if self.paused {
                "paused"
            } else if self.error.is_some() {
                "nothing was sent"
            } else {
                "nothing to do"
            };
            return write!(out, "{job}: {text}");
        }
        if !self.executions.is_empty() {
            let mut lines = Vec::new();
            for (id, status) in &self.executions {
                let state = if status.is_running() {
                    "is handed to the workers"
                } else {
                    status.name()
                };
                lines.push(format!("{job}: execution {id} {state}"));
            }
            return out.write_str(&lines.join("\n"));
        }
        let mut cycles = Vec::new();
        for (status, count) in &self.cycles {
            let noun = if *count == 1 { "cycle" } else { "cycles" };
            cycles.push(format!("{count} {noun} {}", status.name().to_lowercase()));
        }
        let cycles = cycles.join(", ");
        let outcomes = outcomes(&self.messages, self.unsent);
        let seconds = self.seconds;
        let rate = self.messages.values().sum::<u64>() as f64 / seconds;
        write!(
            out,
            "{job}: {cycles}; {outcomes} in {seconds:.2}s ({rate:.0}/s)"
        )
    }
}
