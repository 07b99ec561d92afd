//! What a program adds to a job of steps in Rust.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Serialize;

use crate::repository::{BatchStatus, Parameters};
use crate::step::Step;

type Listener = Arc<dyn Fn(&Finish<'_>) + Send + Sync>;

#[derive(Clone, Default)]
pub(crate) struct FlowCode {
    pub(super) steps: HashMap<String, Arc<dyn Step>>,
    pub(super) listeners: Vec<Listener>,
}

/// A step or a job that has ended.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Finish<'a> {
    /// The job's name.
    pub job: &'a str,
    /// The job execution's id.
    pub execution_id: i64,
    /// The step's name, or `None` for the job itself.
    pub step: Option<&'a str>,
    /// How it ended.
    pub status: BatchStatus,
    /// Why it did not complete.
    pub exit_message: &'a str,
    /// The job's parameters.
    pub parameters: &'a Parameters,
}
