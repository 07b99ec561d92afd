//! The three things that end work early: a stop, an outage that lasts too long, and a lease that
//! runs out.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::error::{Error, Result};

type StopCallback = dyn Fn() + Send + Sync;

/// A request to start nothing new, shared by its clones.
#[derive(Clone, Default)]
pub struct Stop(Arc<StopState>);

#[derive(Default)]
struct StopState {
    is_requested: AtomicBool,
    callbacks: Mutex<Vec<Weak<StopCallback>>>,
    /// Sleeping threads wait on this, with the lock of `callbacks`.
    requested: Condvar,
    /// For a child, this keeps it subscribed to its parent.
    _parent: Option<StopSubscription>,
}

/// Keeps a callback subscribed to a [`Stop`] until it is dropped.
pub(crate) struct StopSubscription {
    _callback: Arc<StopCallback>,
}

/// Requests a [`Stop`] when it is dropped, even by a panic.
pub(crate) struct StopOnDrop(Stop);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.request();
    }
}

impl fmt::Debug for Stop {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("Stop").field(&self.is_requested()).finish()
    }
}

impl Stop {
    /// Asks for the stop, and wakes every thread that waits for it.
    pub fn request(&self) {
        self.0.is_requested.store(true, Ordering::SeqCst);
        let callbacks = std::mem::take(&mut *self.0.callbacks.lock());
        self.0.requested.notify_all();
        for callback in callbacks.iter().filter_map(Weak::upgrade) {
            callback();
        }
    }

    /// Returns whether the stop was asked for.
    pub fn is_requested(&self) -> bool {
        self.0.is_requested.load(Ordering::SeqCst)
    }

    /// Waits for `duration`, or until the stop is asked for. Returns whether to carry on.
    pub fn sleep(&self, duration: Duration) -> bool {
        let mut callbacks = self.0.callbacks.lock();
        self.0
            .requested
            .wait_while_for(&mut callbacks, |_| !self.is_requested(), duration);
        !self.is_requested()
    }

    /// Returns a stop that is requested along with this one, and can also be requested alone.
    pub(crate) fn child(&self) -> Self {
        let child = Self(Arc::new_cyclic(|child: &Weak<StopState>| {
            let child = child.clone();
            let subscription = self.subscribe(move || {
                if let Some(child) = child.upgrade() {
                    Self(child).request();
                }
            });
            StopState {
                _parent: Some(subscription),
                ..StopState::default()
            }
        }));
        // A request that came while the child was being built could not reach it.
        if self.is_requested() {
            child.request();
        }
        child
    }

    /// Has `callback` called at the next request. The caller must look for an earlier one itself.
    pub(crate) fn subscribe(
        &self,
        callback: impl Fn() + Send + Sync + 'static,
    ) -> StopSubscription {
        let callback: Arc<StopCallback> = Arc::new(callback);
        let mut callbacks = self.0.callbacks.lock();
        callbacks.retain(|earlier| earlier.strong_count() > 0);
        callbacks.push(Arc::downgrade(&callback));
        StopSubscription {
            _callback: callback,
        }
    }

    pub(crate) fn on_drop(&self) -> StopOnDrop {
        StopOnDrop(self.clone())
    }

    /// Completes when the stop is asked for.
    pub(crate) async fn requested(&self) {
        let notify = Arc::new(tokio::sync::Notify::new());
        let notifier = notify.clone();
        let _subscription = self.subscribe(move || notifier.notify_one());
        if !self.is_requested() {
            notify.notified().await;
        }
    }
}

/// How long to wait for a server that is away.
#[derive(Debug, Clone)]
pub(crate) struct OutagePolicy {
    pub stop: Stop,
    /// A daemon waits until it is stopped, and a one-shot command only for [`Self::LIMIT`].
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

    pub fn daemon(stop: Stop) -> Self {
        Self {
            stop,
            waits_forever: true,
        }
    }

    /// Returns whether a caller that has waited this long should give up.
    pub fn is_spent(&self, waited: Duration) -> bool {
        waited >= Self::LIMIT && (!self.waits_forever || self.stop.is_requested())
    }
}

/// Says until when this process is surely a job's master, and so may send and delete. Its clones
/// share that deadline, which each renewal of the lease moves on.
#[derive(Debug, Clone, Default)]
pub struct Permit(Arc<Mutex<Option<Instant>>>);

impl Permit {
    pub(crate) fn extend(&self, deadline: Instant) {
        *self.0.lock() = Some(deadline);
    }

    pub(crate) fn revoke(&self) {
        *self.0.lock() = None;
    }

    /// Returns when the permit ends, unless it has ended by `now`.
    pub(crate) fn deadline(&self, now: Instant) -> Option<Instant> {
        self.0.lock().filter(|deadline| *deadline > now)
    }

    /// Fails unless this process is surely still the job's master.
    pub fn require(&self) -> Result<()> {
        match self.deadline(Instant::now()) {
            Some(_) => Ok(()),
            None => Err(Error::LeaseLapsed),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_stops_with_its_parent_and_not_the_other_way_round() {
        let parent = Stop::default();
        let [first, second] = [parent.child(), parent.child()];
        first.request();
        assert!(!parent.is_requested() && !second.is_requested());
        parent.request();
        assert!(second.is_requested() && parent.child().is_requested());
        assert!(!second.sleep(Duration::from_secs(3600)));
    }
}
