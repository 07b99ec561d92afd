//! What a program adds to a job of steps in Rust.

use std::collections::HashMap;
use std::sync::Arc;

use super::listeners::Finish;
use crate::step::Step;

type Listener = Arc<dyn Fn(&Finish<'_>) + Send + Sync>;

#[derive(Clone, Default)]
pub(crate) struct FlowCode {
    pub(super) steps: HashMap<String, Arc<dyn Step>>,
    pub(super) listeners: Vec<Listener>,
}
