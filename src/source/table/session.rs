//! The one database session in which a process holds its jobs' claims on a source URL, and listens
//! for their new rows. A claim is a lock that reveals a second pitcher on the same rows.
//!
//! One thread owns the connection. Jobs add the locks and channels that they need to
//! `SessionWishes`, and the thread writes the server's answers there.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::dialect::{LockName, SessionDialect};
use crate::db::{Borrower, Connection, Database, DatabaseUrl, DedicatedConnection};
use crate::error::{Error, Result};
use crate::stop::Stop;

/// The session makes sure this often that it is alive, and still has its locks.
const VERIFY_INTERVAL: Duration = Duration::from_secs(2);
const STATEMENT_DEADLINE: Duration = Duration::from_secs(4);
/// While it waits for notifications, the thread checks this often for new requests from the jobs.
const LISTEN_SLICE: Duration = Duration::from_millis(100);
const RECONNECT_PAUSE: Duration = Duration::from_millis(250);

static SESSIONS: Mutex<Vec<Weak<SourceSession>>> = Mutex::new(Vec::new());

pub(super) struct SourceSession {
    url: DatabaseUrl,
    wishes: Mutex<SessionWishes>,
    /// This is notified when a job adds or drops a request, and when the thread answers one.
    changed: Condvar,
}

#[derive(Default)]
struct SessionWishes {
    locks: HashMap<LockName, WantedLock>,
    subscribers: Vec<Subscriber>,
    is_new: bool,
    is_served: bool,
}

#[derive(Default)]
struct WantedLock {
    claims: usize,
    /// Whether the session has the lock. It is `None` until the server has been asked.
    answer: Option<Result<bool>>,
}

#[derive(Clone)]
pub(super) struct Subscriber {
    pub channel: String,
    pub arrived: Arc<dyn Fn() + Send + Sync>,
    pub until: Stop,
}

/// The session keeps the lock until this is dropped.
pub(super) struct SessionLock {
    session: Arc<SourceSession>,
    name: LockName,
}

impl SourceSession {
    pub fn of(url: &DatabaseUrl) -> Arc<Self> {
        let mut sessions = SESSIONS.lock();
        sessions.retain(|session| session.strong_count() > 0);
        let mut open = sessions.iter().filter_map(Weak::upgrade);
        if let Some(session) = open.find(|session| session.url == *url) {
            return session;
        }
        let session = Arc::new(Self {
            url: url.clone(),
            wishes: Mutex::default(),
            changed: Condvar::new(),
        });
        sessions.push(Arc::downgrade(&session));
        session
    }

    pub fn lock(
        self: &Arc<Self>,
        db: &Database,
        dialect: &'static dyn SessionDialect,
        name: LockName,
    ) -> Result<SessionLock> {
        self.wish(db, dialect, |wishes| {
            wishes.locks.entry(name).or_default().claims += 1;
        })?;
        Ok(SessionLock {
            session: self.clone(),
            name,
        })
    }

    pub fn subscribe(
        self: &Arc<Self>,
        db: &Database,
        dialect: &'static dyn SessionDialect,
        subscriber: Subscriber,
    ) -> Result<()> {
        self.wish(db, dialect, |wishes| wishes.subscribers.push(subscriber))
    }

    fn wish(
        self: &Arc<Self>,
        db: &Database,
        dialect: &'static dyn SessionDialect,
        add: impl FnOnce(&mut SessionWishes),
    ) -> Result<()> {
        let mut wishes = self.wishes.lock();
        if !wishes.is_served {
            let keeper = SessionKeeper {
                session: self.clone(),
                db: db.with_borrower(Borrower::Notifications),
                dialect,
            };
            thread::Builder::new()
                .name("source-session".to_owned())
                .spawn(move || keeper.run())?;
            wishes.is_served = true;
        }
        add(&mut wishes);
        wishes.is_new = true;
        self.changed.notify_all();
        Ok(())
    }

    fn answer(&self, name: LockName, answer: Result<bool>) {
        if let Some(lock) = self.wishes.lock().locks.get_mut(&name) {
            lock.answer = Some(answer);
        }
        self.changed.notify_all();
    }
}

impl SessionLock {
    /// Returns whether no other owner has the rows. It fails while the server is away.
    pub fn is_held(&self) -> Result<bool> {
        let mut wishes = self.session.wishes.lock();
        loop {
            match &wishes.locks[&self.name].answer {
                Some(answer) => return answer.clone(),
                None => self.session.changed.wait(&mut wishes),
            }
        }
    }
}

impl Drop for SessionLock {
    fn drop(&mut self) {
        let mut wishes = self.session.wishes.lock();
        if let Some(lock) = wishes.locks.get_mut(&self.name) {
            lock.claims -= 1;
            if lock.claims == 0 {
                wishes.locks.remove(&self.name);
            }
        }
        wishes.is_new = true;
        self.session.changed.notify_all();
    }
}

/// The thread of a session, which ends when nothing is wanted any longer.
struct SessionKeeper {
    session: Arc<SourceSession>,
    db: Database,
    dialect: &'static dyn SessionDialect,
}

/// The open connections of a session, with the locks and channels that they have on the server.
struct OpenSession<'d> {
    connection: DedicatedConnection<'d>,
    /// Behind a pooler the locks need an open transaction, in which no notification arrives. So
    /// this second connection listens.
    listener: Option<DedicatedConnection<'d>>,
    held: HashSet<LockName>,
    channels: HashSet<String>,
}

/// Why a session's connection is given up.
enum SessionEnd {
    Unwanted,
    /// A lock must be released, and behind a pooler only closing the connection does that.
    MustReopen,
}

impl SessionKeeper {
    fn run(&self) {
        let mut failed_at: Option<Instant> = None;
        loop {
            let error = match self.keep_open() {
                Ok(SessionEnd::Unwanted) => return,
                Ok(SessionEnd::MustReopen) => None,
                Err(error) => Some(error),
            };
            // A single failure usually means that the server closed the connection, so the jobs get
            // an error only if it fails again soon. Until then they wait for a new answer.
            let is_repeated = failed_at.is_some_and(|at| at.elapsed() < STATEMENT_DEADLINE * 2);
            failed_at = error.is_some().then(Instant::now);
            let told: Option<Error> = error.filter(|_| is_repeated);
            for lock in self.session.wishes.lock().locks.values_mut() {
                lock.answer = told.clone().map(Err);
            }
            self.session.changed.notify_all();
            if told.is_some() {
                thread::sleep(RECONNECT_PAUSE);
            }
            if !self.is_wanted() {
                return;
            }
        }
    }

    /// Returns whether any job still needs the session. Once this has returned false, the thread
    /// must end, because the next request starts another.
    fn is_wanted(&self) -> bool {
        let mut wishes = self.session.wishes.lock();
        wishes.subscribers.retain(|one| !one.until.is_requested());
        wishes.is_served = !wishes.locks.is_empty() || !wishes.subscribers.is_empty();
        wishes.is_served
    }

    fn keep_open(&self) -> Result<SessionEnd> {
        let mut open = OpenSession {
            connection: self.db.open_session()?,
            listener: None,
            held: HashSet::new(),
            channels: HashSet::new(),
        };
        open.connection.shorten_deadline(STATEMENT_DEADLINE);
        if open.connection.is_pooled() {
            open.connection.pin()?;
        }
        let mut verify_at = Instant::now() + VERIFY_INTERVAL;
        loop {
            self.session.wishes.lock().is_new = false;
            if !self.is_wanted() {
                return Ok(SessionEnd::Unwanted);
            }
            if !self.release_unwanted(&mut open)? {
                return Ok(SessionEnd::MustReopen);
            }
            self.take_wanted(&mut open)?;
            let is_due = Instant::now() >= verify_at;
            if is_due {
                self.verify(&mut open)?;
                verify_at = Instant::now() + VERIFY_INTERVAL;
            }
            let listened = self.listen(&mut open, is_due);
            match listened.and_then(|()| self.wait(&mut open, verify_at)) {
                // The listening connection has no locks, so the session goes on without it.
                Err(_) if open.connection.is_pooled() => {
                    open.listener = None;
                    open.channels.clear();
                    self.wait(&mut open, verify_at)?;
                }
                result => result?,
            }
        }
    }

    /// Releases the locks that no job needs. Returns false if that takes closing the connection.
    fn release_unwanted(&self, open: &mut OpenSession<'_>) -> Result<bool> {
        let wishes = self.session.wishes.lock();
        let is_unwanted = |name: &LockName| !wishes.locks.contains_key(name);
        let unwanted = Vec::from_iter(open.held.extract_if(is_unwanted));
        drop(wishes);
        for name in unwanted {
            if !self.dialect.release(&mut open.connection, name)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn take_wanted(&self, open: &mut OpenSession<'_>) -> Result<()> {
        let wishes = self.session.wishes.lock();
        let unanswered =
            (wishes.locks.iter()).filter(|(_, lock)| !matches!(lock.answer, Some(Ok(_))));
        let names = Vec::from_iter(unanswered.map(|(name, _)| *name));
        drop(wishes);
        for name in names {
            // A server never refuses a session a lock that it has itself, so two owners within this
            // process have to be told apart here.
            let is_rival = |held: &LockName| held.rows == name.rows && held.owner != name.owner;
            let mut is_held = false;
            if open.held.contains(&name) {
                is_held = self.dialect.verify(&mut open.connection, &[name])? == [true]
                    && !self.dialect.has_other_owner(&mut open.connection, name)?;
            } else if !open.held.iter().any(is_rival)
                && !self.dialect.has_other_owner(&mut open.connection, name)?
            {
                open.held.insert(name);
                is_held = self.dialect.take(&mut open.connection, name)?;
            }
            self.session.answer(name, Ok(is_held));
        }
        Ok(())
    }

    fn verify(&self, open: &mut OpenSession<'_>) -> Result<()> {
        let names = Vec::from_iter(open.held.iter().copied());
        let answers = self.dialect.verify(&mut open.connection, &names)?;
        for (name, is_held) in names.into_iter().zip(answers) {
            if !is_held {
                self.session.answer(name, Ok(false));
            }
        }
        Ok(())
    }

    /// Listens on the channels of new subscribers.
    fn listen<'d>(&'d self, open: &mut OpenSession<'d>, must_ping: bool) -> Result<()> {
        let subscribers = self.session.wishes.lock().subscribers.clone();
        if open.connection.is_pooled() && open.listener.is_none() && !subscribers.is_empty() {
            let mut listener = self.db.open_dedicated(Duration::ZERO)?;
            listener.shorten_deadline(STATEMENT_DEADLINE);
            open.listener = Some(listener);
        }
        if must_ping && let Some(listener) = &mut open.listener {
            listener.script("SELECT 1")?;
        }
        let is_new = |one: &&Subscriber| !open.channels.contains(&one.channel);
        for subscriber in Vec::from_iter(subscribers.iter().filter(is_new)) {
            self.dialect.listen(open.listening(), &subscriber.channel)?;
            open.channels.insert(subscriber.channel.clone());
            // Rows may have arrived while nobody listened.
            (subscriber.arrived)();
        }
        Ok(())
    }

    /// Passes notifications on until `end`, or until a job wants something new.
    fn wait(&self, open: &mut OpenSession<'_>, end: Instant) -> Result<()> {
        loop {
            let mut wishes = self.session.wishes.lock();
            if wishes.is_new || Instant::now() >= end {
                return Ok(());
            }
            if open.channels.is_empty() {
                self.session.changed.wait_until(&mut wishes, end);
                continue;
            }
            drop(wishes);
            if let Some(channel) = open.listening().await_notification(LISTEN_SLICE)? {
                let wishes = self.session.wishes.lock();
                for subscriber in wishes
                    .subscribers
                    .iter()
                    .filter(|one| one.channel == channel)
                {
                    (subscriber.arrived)();
                }
            }
        }
    }
}

impl OpenSession<'_> {
    fn listening(&mut self) -> &mut Connection {
        self.listener.as_mut().unwrap_or(&mut self.connection)
    }
}
