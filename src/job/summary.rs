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
    /// For a job of steps: each execution's id and status. One that is `STARTED` is with the workers.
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
    parts.extend((unsent > 0).then(|| format!("{unsent} unsent")));
    if parts.is_empty() {
        "no messages".to_owned()
    } else {
        parts.join(", ")
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.cycles.is_empty() && self.paused {
            return write!(out, "{}: paused", self.job);
        }
        if self.cycles.is_empty() {
            return write!(
                out,
                "{}: nothing {}",
                self.job,
                if self.error.is_some() {
                    "was sent"
                } else {
                    "to do"
                }
            );
        }
        if !self.executions.is_empty() {
            let line = |(id, status): &(i64, BatchStatus)| match status.is_running() {
                true => format!("{}: execution {id} is handed to the workers", self.job),
                false => format!("{}: execution {id} {}", self.job, status.name()),
            };
            return out.write_str(
                &self
                    .executions
                    .iter()
                    .map(line)
                    .collect::<Vec<_>>()
                    .join("\n"),
            );
        }
        let plural = |count: u64| if count == 1 { "cycle" } else { "cycles" };
        let cycles = self.cycles.iter().map(|(status, count)| {
            format!(
                "{count} {} {}",
                plural(*count),
                status.name().to_lowercase()
            )
        });
        let rate = self.messages.values().sum::<u64>() as f64 / self.seconds;
        let (cycles, outcomes) = (
            cycles.collect::<Vec<_>>().join(", "),
            outcomes(&self.messages, self.unsent),
        );
        write!(
            out,
            "{}: {cycles}; {outcomes} in {:.2}s ({rate:.0}/s)",
            self.job, self.seconds
        )
    }
}
