//! The job repository: Spring Batch's tables and pitcher's own, in SQL written once.
//!
//! Every write on behalf of a job goes through a [`Lease`], which checks in the same transaction
//! that this process is still that job's master.

mod execution;
mod history;
mod ids;
mod instance;
mod lease;
mod node;
mod parameters;
mod prune;
mod queue;
mod receipt;
mod record;
mod result;
mod schedule;
mod schema;

use std::time::Duration;

pub use execution::{BatchStatus, Context, Counters, JobExecution, Run, StepExecution};
pub use history::ExecutionFilter;
pub(crate) use ids::Counter;
pub(crate) use instance::{Instance, OpenInstance, Origin, Retry};
pub(crate) use lease::{Bid, Lease};
pub(crate) use node::Node;
pub use parameters::{Parameter, Parameters};
pub(crate) use queue::{Chunk, Progress};
pub(crate) use record::Writes;

use crate::config::RepositorySettings;
use crate::db::{Database, Role};
use crate::error::Result;
use crate::stop::Patience;

/// The database that holds the history, the queue and the results.
#[derive(Clone)]
pub struct Repository {
    db: Database,
    schema: schema::Schema,
    lease: Duration,
}

impl Repository {
    /// Connects, and creates or upgrades the tables.
    pub(crate) fn open(settings: &RepositorySettings, patience: &Patience) -> Result<Self> {
        let db = Database::new(&settings.url, Role::Repository, patience);
        let schema = db.run(schema::prepare)?;
        Ok(Self { db, schema, lease: settings.lease })
    }
}
