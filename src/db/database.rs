//! A database's pool of connections, which waits out an outage of its server.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::connection::Connection;
use super::dialect::Dialect;
use super::driver::{Role, STATEMENT_DEADLINE};
use super::pool::{ConnectionPool, new_pool};
use super::url::DatabaseUrl;
use crate::backoff::Backoff;
use crate::error::{Error, Result};
use crate::stop::OutagePolicy;

const LONGEST_DEADLINE: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub(crate) struct Database {
    target: Arc<DatabaseTarget>,
    pool: ConnectionPool,
    outage_policy: OutagePolicy,
}

/// What all clones of a [`Database`] have in common.
struct DatabaseTarget {
    url: DatabaseUrl,
    role: Role,
    /// This is raised when a connection breaks. The idle connections are probably dead too, so each
    /// is replaced when it is next checked out.
    generation: AtomicU64,
    availability: Mutex<Availability>,
}

#[derive(Default)]
struct Availability {
    /// Whether the server has ever answered.
    reached: bool,
    away_since: Option<Instant>,
    /// Whether the present outage has been logged.
    announced: bool,
}

impl Database {
    /// Returns a database that connects when it is first used.
    pub fn new(url: &DatabaseUrl, role: Role, outage_policy: &OutagePolicy) -> Self {
        let target = DatabaseTarget {
            url: url.clone(),
            role,
            generation: AtomicU64::new(0),
            availability: Mutex::default(),
        };
        Self {
            target: Arc::new(target),
            outage_policy: outage_policy.clone(),
            pool: new_pool(),
        }
    }

    /// Returns the same database with a pool of its own, for work that must never wait for a
    /// connection.
    pub fn reserved(&self) -> Self {
        Self {
            pool: new_pool(),
            ..self.clone()
        }
    }

    /// Returns the same connections for a caller that waits out an outage differently.
    pub fn with_outage_policy(&self, outage_policy: &OutagePolicy) -> Self {
        Self {
            outage_policy: outage_policy.clone(),
            ..self.clone()
        }
    }

    pub fn dialect(&self) -> Dialect {
        self.target.url.dialect()
    }

    /// Returns a connection outside the pool, for state that must last, such as a lock or LISTEN.
    pub fn dedicated(&self) -> Result<Connection> {
        Connection::open_primary(&self.target.url, self.target.role)
            .map_err(|error| self.named(error))
    }

    /// Runs `work` once, and does not wait out an outage.
    pub fn run_once<T>(&self, work: impl FnOnce(&mut Connection) -> Result<T>) -> Result<T> {
        self.attempt(&mut STATEMENT_DEADLINE.clone(), work)
    }

    /// Runs `work` until the server takes it or the outage policy gives up. It must be safe to
    /// repeat, even after a commit whose answer was lost.
    pub fn run<T>(&self, mut work: impl FnMut(&mut Connection) -> Result<T>) -> Result<T> {
        let started = Instant::now();
        let mut deadline = STATEMENT_DEADLINE;
        let mut failures = 0;
        loop {
            match self.attempt(&mut deadline, &mut work) {
                Err(Error::Unavailable(_)) if self.worth_waiting(started) => failures += 1,
                result => return result,
            }
            // The first failure is usually a connection that died while idle.
            if failures > 1 {
                thread::sleep(Backoff::PROBE.after(failures - 1));
            }
        }
    }

    fn worth_waiting(&self, started: Instant) -> bool {
        let availability = self.target.availability.lock();
        let policy = &self.outage_policy;
        let since = availability
            .away_since
            .map_or(started, |away| away.min(started));
        // A server that has never answered may have a wrong URL, so only a daemon waits for it. A
        // file is unavailable only while another program has locked it.
        let is_starting_daemon = policy.waits_forever && !policy.stop.is_requested();
        let may_return = availability.reached || is_starting_daemon || self.target.url.is_file();
        may_return && !policy.is_spent(since.elapsed())
    }

    fn attempt<T>(
        &self,
        deadline: &mut Duration,
        work: impl FnOnce(&mut Connection) -> Result<T>,
    ) -> Result<T> {
        let started = Instant::now();
        let result = self
            .with_connection(deadline, work)
            .map_err(|error| self.named(error));
        self.note_availability(started, result.as_ref().err());
        result
    }

    /// Runs `work` on a connection from the pool. If a statement outlasts `deadline`, it doubles
    /// that, so that a statement that is merely slow succeeds on a later try.
    fn with_connection<T>(
        &self,
        deadline: &mut Duration,
        work: impl FnOnce(&mut Connection) -> Result<T>,
    ) -> Result<T> {
        let mut slot = self
            .pool
            .get()
            .map_err(|busy| Error::Unavailable(busy.to_string()))?;
        let generation = self.target.generation.load(Ordering::Relaxed);
        if std::mem::replace(&mut slot.generation, generation) != generation {
            slot.connection = None;
        }
        let connection = match &mut slot.connection {
            Some(connection) => connection,
            empty => empty.insert(Connection::open_primary(
                &self.target.url,
                self.target.role,
            )?),
        };
        connection.deadline = *deadline;
        let result = work(connection);
        connection.is_reused = true;
        if connection.broken {
            self.target.generation.fetch_add(1, Ordering::Relaxed);
        }
        if connection.timed_out {
            *deadline = LONGEST_DEADLINE.min(*deadline * 2);
        }
        result
    }

    /// Logs once that the server is away, and once that it is back.
    fn note_availability(&self, started: Instant, error: Option<&Error>) {
        let mut availability = self.target.availability.lock();
        match (error, availability.away_since) {
            (Some(Error::Unavailable(_)), None) => availability.away_since = Some(started),
            (Some(error @ Error::Unavailable(_)), Some(_)) => {
                if !std::mem::replace(&mut availability.announced, true) {
                    log::warn!("{error}; waiting for it");
                }
            }
            (_, away_since) => {
                if let Some(since) = away_since
                    && availability.announced
                {
                    log::info!("{} is back after {:.1?}", self.name(), since.elapsed());
                }
                *availability = Availability {
                    reached: true,
                    ..Availability::default()
                };
            }
        }
    }

    fn name(&self) -> String {
        match self.target.role {
            Role::Repository => format!("repository {}", self.target.url),
            Role::Source(_) => format!("source {}", self.target.url),
        }
    }

    fn named(&self, error: Error) -> Error {
        match error {
            Error::RunningElsewhere(_) | Error::AlreadyComplete(_) => error,
            _ => error.about(&self.name()),
        }
    }
}
