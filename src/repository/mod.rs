//! The job repository: Spring Batch's tables and pitcher's own, in SQL written once.
//!
//! Every write on behalf of a job goes through a [`Lease`], which checks in the same transaction
//! that this process is still that job's master.

pub(crate) mod alarm;
pub(crate) mod audit;
pub(crate) mod chunk;
mod context;
mod execution;
pub(crate) mod history;
pub(crate) mod ids;
pub(crate) mod instance;
pub(crate) mod lease;
mod lookup;
mod node;
pub(crate) mod overview;
mod parameters;
pub(crate) mod preflight;
pub(crate) mod prune;
pub(crate) mod receipt;
pub(crate) mod record;
pub(crate) mod result;
pub(crate) mod schedule;
mod schema;
pub(crate) mod search;
pub(crate) mod source_settings;
pub(crate) mod streak;
pub(crate) mod throughput;
pub(crate) mod ticket;
mod watch;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

pub(crate) use audit::{OpenCommand, OperatorCommand, Replay, WatchedCommands, pause_among};
pub use execution::{BatchStatus, Context, Counters, JobExecution, Run, StepExecution};
pub use history::ExecutionFilter;
pub(crate) use ids::Counter;
pub(crate) use instance::{CRASHED, Instance, OpenInstance, Origin, Retry};
pub(crate) use lease::{Acquire, Lease};
pub(crate) use node::Node;
pub(crate) use overview::{Interrupted, NodeView, Overview};
pub use parameters::{Parameter, Parameters};
pub(crate) use record::Writes;
pub(crate) use schema::{Flavour, ddl, upgrade_ddl};
pub(crate) use search::{ResultFilter, StoredResult};
pub(crate) use ticket::{Ticket, TicketState};

pub(crate) use self::audit::Pause;
pub(crate) use self::chunk::QueuedChunk;
pub(crate) use self::streak::Streak;
pub(crate) use self::ticket::TicketKind;
use crate::config::RepositorySettings;
use crate::db::{Database, Role};
use crate::error::Result;
use crate::stop::OutagePolicy;

/// The database that holds the history, the queue and the results.
#[derive(Clone)]
pub struct Repository {
    db: Database,
    /// Renewals of leases must not queue behind other writes.
    reserved: Database,
    schema: schema::Schema,
    lease: Duration,
    /// Whether `check_writable` has passed, and no write has been refused since.
    is_writable: Arc<AtomicBool>,
}

impl Repository {
    /// What tells this repository from any other.
    pub(crate) fn id(&self) -> &str {
        &self.schema.repository_id
    }

    pub(crate) fn lease(&self) -> Duration {
        self.lease
    }

    /// Returns the same connections for a caller that waits out an outage differently.
    pub(crate) fn with_outage_policy(&self, outage_policy: &OutagePolicy) -> Self {
        Self {
            db: self.db.with_outage_policy(outage_policy),
            reserved: self.reserved.with_outage_policy(outage_policy),
            ..self.clone()
        }
    }

    /// Connects, and creates or upgrades the tables.
    pub(crate) fn open(
        settings: &RepositorySettings,
        outage_policy: &OutagePolicy,
    ) -> Result<Self> {
        let db = Database::new(&settings.url, Role::Repository, outage_policy);
        let schema = db.run(|connection| schema::prepare(connection, settings.migrate))?;
        if schema.is_new {
            log::info!(
                "made a new repository in {}. If these jobs had one before, this one does not know what they \
                 sent, and rows that are still in their tables go out again under new ids. In that case stop \
                 pitcher and restore the old one. In a container, keep it on a volume",
                settings.url
            );
        }
        Ok(Self {
            reserved: db.reserved(),
            db,
            schema,
            lease: settings.lease,
            is_writable: Arc::default(),
        })
    }

    /// Executions with their steps and parameters, the newest first.
    ///
    /// ```no_run
    /// use pitcher::{BatchStatus, Config, ExecutionFilter, Pitcher};
    ///
    /// let repository = Pitcher::new(Config::load("pitcher.toml")?).repository()?;
    /// let failed = ExecutionFilter { status: Some(BatchStatus::Failed), limit: Some(10), ..Default::default() };
    /// for execution in repository.executions(&failed)? {
    ///     println!("{} {}: {}", execution.job, execution.parameters, execution.run.exit_message);
    /// }
    /// # Ok::<(), pitcher::Error>(())
    /// ```
    pub fn executions(&self, filter: &ExecutionFilter) -> Result<Vec<JobExecution>> {
        history::executions(self, filter)
    }
    /// How often a node says that it is alive.
    pub(crate) fn heartbeat(&self) -> Duration {
        (self.lease / 5).min(Duration::from_secs(2))
    }
}
