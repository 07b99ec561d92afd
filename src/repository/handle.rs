//! The handle through which a process reaches its repository.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use super::dialect::{self, RepositoryDialect};
use super::execution::JobExecution;
use super::listing::{self, ExecutionFilter};
use super::schema::{self, Schema};
use crate::config::RepositorySettings;
use crate::db::{Borrower, Database, Role};
use crate::error::Result;
use crate::roster::Rosters;
use crate::stop::OutagePolicy;

/// The database that holds the history, the queue and the results.
#[derive(Clone)]
pub struct Repository {
    pub(super) db: Database,
    pub(super) schema: Schema,
    pub(super) lease: Duration,
    /// Whether `check_writable` has passed, and no write has been refused since.
    pub(super) is_writable: Arc<AtomicBool>,
    /// The `lease`, `standby` and `commands` threads, which all clones of this repository share.
    pub(super) rosters: Arc<Rosters>,
}

impl Repository {
    /// Returns the id that tells this repository from any other.
    pub(crate) fn id(&self) -> &str {
        &self.schema.repository_id
    }

    pub(super) fn dialect(&self) -> &'static dyn RepositoryDialect {
        dialect::of(self.db.dialect())
    }

    /// Returns how long a lease lasts without a renewal.
    pub(crate) fn lease_duration(&self) -> Duration {
        self.lease
    }

    /// Returns the same connections for a caller that waits out an outage differently.
    pub(crate) fn with_outage_policy(&self, outage_policy: &OutagePolicy) -> Self {
        Self {
            db: self.db.with_outage_policy(outage_policy),
            ..self.clone()
        }
    }

    /// Returns the same repository as a new borrower, whose share of the pool is counted
    /// separately.
    pub(super) fn for_new_borrower(&self) -> Self {
        Self {
            db: self.db.with_borrower(Borrower::new_for_repository()),
            ..self.clone()
        }
    }

    /// Connects, and creates or upgrades the tables.
    pub(crate) fn open(
        settings: &RepositorySettings,
        borrower: Borrower,
        outage_policy: &OutagePolicy,
    ) -> Result<Self> {
        let db = Database::new(&settings.url, Role::Repository, borrower, outage_policy);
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
            db,
            schema,
            lease: settings.lease,
            is_writable: Arc::default(),
            rosters: Arc::default(),
        })
    }

    /// Returns the executions that match `filter`, with their steps and parameters, the newest
    /// first.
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
        listing::executions(&self.db, filter)
    }

    /// Returns how often a node says that it is alive.
    pub(crate) fn heartbeat(&self) -> Duration {
        (self.lease / 5).min(Duration::from_secs(2))
    }
}
