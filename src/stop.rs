//! Asking work to end, and deciding how long it waits for a server.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::thread::Thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::{Error, Result};

/// A request to start nothing new, shared by its clones.
#[derive(Debug, Clone, Default)]
pub struct Stop(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    requested: AtomicBool,
    sleepers: Mutex<Vec<Thread>>,
}

impl Stop {
    /// Asks for the stop, and wakes whoever waits.
    pub fn request(&self) {
        self.0.requested.store(true, Ordering::SeqCst);
        self.0.sleepers.lock().iter().for_each(Thread::unpark);
    }

    /// Whether the stop was asked for.
    pub fn is_requested(&self) -> bool {
        self.0.requested.load(Ordering::SeqCst)
    }

    /// Asks for the stop when the returned guard is dropped, even by a panic.
    pub(crate) fn on_drop(&self) -> impl Drop {
        struct Guard(Stop);
        impl Drop for Guard {
            fn drop(&mut self) {
                self.0.request();
            }
        }
        Guard(self.clone())
    }

    /// Ends soon after the stop is asked for.
    pub(crate) async fn requested(&self) {
        while !self.is_requested() {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }

    /// Waits for `limit` at most: until the stop is asked for, or this thread is unparked.
    pub(crate) fn park(&self, limit: Duration) {
        let me = thread::current();
        self.0.sleepers.lock().push(me.clone());
        if !self.is_requested() {
            thread::park_timeout(limit);
        }
        self.0.sleepers.lock().retain(|other| other.id() != me.id());
    }

    /// Calls `work` on a new thread, and again after each `interval`, until the stop is asked for. A panic ends
    /// only that call, so that a daemon never goes on without one of its background tasks.
    pub(crate) fn spawn_until_requested(
        &self,
        interval: Duration,
        mut work: impl FnMut() + Send + 'static,
    ) {
        let stop = self.clone();
        thread::spawn(move || {
            while !stop.is_requested() {
                // The panic has been printed.
                let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(&mut work));
                stop.sleep(interval);
            }
        });
    }

    /// Waits for `duration`, or until the stop is asked for. Returns whether to carry on.
    pub fn sleep(&self, duration: Duration) -> bool {
        let end = Instant::now() + duration;
        while !self.is_requested() && Instant::now() < end {
            self.park(end.saturating_duration_since(Instant::now()));
        }
        !self.is_requested()
    }
}

/// How long to wait for a server that is away.
#[derive(Debug, Clone)]
pub(crate) struct OutagePolicy {
    pub stop: Stop,
    /// A daemon waits until it is stopped. A one-shot command never waits out an outage.
    pub waits_forever: bool,
}

impl OutagePolicy {
    /// How long a one-shot command, or a daemon that is stopping, goes on without progress.
    pub const LIMIT: Duration = Duration::from_secs(10);

    pub fn one_shot(stop: Stop) -> Self {
        Self {
            stop,
            waits_forever: false,
        }
    }

    pub fn is_spent(&self, waited: Duration) -> bool {
        waited >= Self::LIMIT && (!self.waits_forever || self.stop.is_requested())
    }
}

/// Leave to act on the outside world until a deadline, shared by its clones.
#[derive(Debug, Clone, Default)]
pub struct Permit(Arc<Mutex<Option<Instant>>>);

impl Permit {
    pub(crate) fn extend(&self, deadline: Instant) {
        *self.0.lock() = Some(deadline);
    }

    pub(crate) fn revoke(&self) {
        *self.0.lock() = None;
    }

    /// When it ends, unless it has by `now`.
    pub(crate) fn deadline(&self, now: Instant) -> Option<Instant> {
        self.0.lock().filter(|deadline| *deadline > now)
    }

    /// Fails unless this process is certainly still the job's master.
    pub fn require(&self) -> Result<()> {
        self.deadline(Instant::now())
            .map(drop)
            .ok_or(Error::LeaseLapsed)
    }
}
