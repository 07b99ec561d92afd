//! A pool of connections that rides out its server's absence.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::connection::{Connection, Role, STATEMENT_DEADLINE};
use super::url::{DatabaseUrl, Dialect};
use crate::backoff::Backoff;
use crate::error::{Error, Result};
use crate::stop::OutagePolicy;

const MOST_CONNECTIONS: u32 = 8;
const LONGEST_DEADLINE: Duration = Duration::from_secs(600);

/// A place in the pool. Whoever checks it out connects it, and so sees the server's real error
/// at once, where r2d2 would retry in the background and report only a time-out.
#[derive(Default)]
struct Seat {
    connection: Option<Connection>,
    generation: u64,
}

struct Seats;

impl Seats {
    fn pool() -> r2d2::Pool<Self> {
        r2d2::Pool::builder()
            .max_size(MOST_CONNECTIONS)
            .min_idle(Some(0))
            .test_on_check_out(false)
            .idle_timeout(Some(Duration::from_secs(60)))
            .build_unchecked(Self)
    }
}

impl r2d2::ManageConnection for Seats {
    type Connection = Seat;
    type Error = Infallible;

    fn connect(&self) -> Result<Seat, Infallible> {
        Ok(Seat::default())
    }

    fn is_valid(&self, _: &mut Seat) -> Result<(), Infallible> {
        Ok(())
    }

    fn has_broken(&self, seat: &mut Seat) -> bool {
        thread::panicking()
            || seat
                .connection
                .as_ref()
                .is_none_or(|connection| connection.broken)
    }
}

#[derive(Clone)]
pub(crate) struct Database {
    shared: Arc<Shared>,
    pool: r2d2::Pool<Seats>,
    outage_policy: OutagePolicy,
}

struct Shared {
    url: DatabaseUrl,
    role: Role,
    /// Raised when a connection breaks: its idle siblings are probably dead too.
    generation: AtomicU64,
    presence: Mutex<Presence>,
}

#[derive(Default)]
struct Presence {
    reached: bool,
    away_since: Option<Instant>,
    announced: bool,
}

impl Database {
    /// Connects on first use.
    pub fn new(url: &DatabaseUrl, role: Role, outage_policy: &OutagePolicy) -> Self {
        let shared = Shared {
            url: url.clone(),
            role,
            generation: AtomicU64::new(0),
            presence: Mutex::default(),
        };
        Self {
            shared: Arc::new(shared),
            outage_policy: outage_policy.clone(),
            pool: Seats::pool(),
        }
    }

    /// The same database through a pool of its own, for work that must never queue.
    pub fn reserved(&self) -> Self {
        Self {
            pool: Seats::pool(),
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
        self.shared.url.dialect()
    }

    /// A connection outside the pool, for state that must last: a lock, or LISTEN.
    pub fn dedicated(&self) -> Result<Connection> {
        Connection::open_primary(&self.shared.url, self.shared.role)
            .map_err(|error| self.named(error))
    }

    /// Runs `work` once.
    pub fn once<T>(&self, work: impl FnOnce(&mut Connection) -> Result<T>) -> Result<T> {
        self.attempt(&mut STATEMENT_DEADLINE.clone(), work)
    }

    /// Runs `work` until the server takes it or patience ends. It must be safe to repeat, even
    /// after a commit whose answer was lost.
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
        let (presence, outage_policy) = (self.shared.presence.lock(), &self.outage_policy);
        let since = presence
            .away_since
            .map_or(started, |away| away.min(started));
        let starting_daemon = outage_policy.waits_forever && !outage_policy.stop.is_requested();
        let locked_file = self.dialect() == Dialect::Sqlite;
        (presence.reached || starting_daemon || locked_file)
            && !outage_policy.is_spent(since.elapsed())
    }

    /// Doubles `deadline` after a statement outlasts it, so that a slow one ends in time some day.
    fn attempt<T>(
        &self,
        deadline: &mut Duration,
        work: impl FnOnce(&mut Connection) -> Result<T>,
    ) -> Result<T> {
        let started = Instant::now();
        let result = (|| {
            let mut seat = self
                .pool
                .get()
                .map_err(|busy| Error::Unavailable(busy.to_string()))?;
            let generation = self.shared.generation.load(Ordering::Relaxed);
            if std::mem::replace(&mut seat.generation, generation) != generation {
                seat.connection = None;
            }
            let connection = match &mut seat.connection {
                Some(connection) => connection,
                empty => empty.insert(Connection::open_primary(
                    &self.shared.url,
                    self.shared.role,
                )?),
            };
            connection.deadline = *deadline;
            let result = work(connection);
            connection.is_reused = true;
            if connection.broken {
                self.shared.generation.fetch_add(1, Ordering::Relaxed);
            }
            if connection.timed_out {
                *deadline = LONGEST_DEADLINE.min(*deadline * 2);
            }
            result
        })();
        let result = result.map_err(|error| self.named(error));
        self.note(started, result.as_ref().err());
        result
    }

    /// Says once that the server is away, and once that it is back.
    fn note(&self, started: Instant, error: Option<&Error>) {
        let mut presence = self.shared.presence.lock();
        match (error, presence.away_since) {
            (Some(Error::Unavailable(_)), None) => presence.away_since = Some(started),
            (Some(error @ Error::Unavailable(_)), Some(_)) => {
                if !std::mem::replace(&mut presence.announced, true) {
                    log::warn!("{error}; waiting for it");
                }
            }
            (_, away_since) => {
                if let Some(since) = away_since.filter(|_| presence.announced) {
                    log::info!("{} is back after {:.1?}", self.name(), since.elapsed());
                }
                *presence = Presence {
                    reached: true,
                    ..Presence::default()
                };
            }
        }
    }

    fn name(&self) -> String {
        match self.shared.role {
            Role::Repository => format!("repository {}", self.shared.url),
            Role::Source(_) => format!("source {}", self.shared.url),
        }
    }

    fn named(&self, error: Error) -> Error {
        match error {
            Error::RunningElsewhere(_) | Error::AlreadyComplete(_) => error,
            _ => error.about(&self.name()),
        }
    }
}
