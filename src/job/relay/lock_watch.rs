//! Retries the removal of the rows that a cycle left because they were locked.
//!
//! The cycle has ended, so those rows take no thread and no place among the running cycles. One
//! thread retries them all, and writes no executions for that. Once it has removed any row of an
//! instance, the master restarts that instance, and the restart records the removal.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, mpsc};
use std::thread;
use std::thread::Scope;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::inbox::MasterEvent;
use crate::backoff::Backoff;
use crate::error::Result;
use crate::message::Priority;
use crate::relay::{LockedRows, RelayContext, remove_rows};

const BETWEEN_TRIES: Backoff = Backoff {
    first: Duration::from_millis(50),
    most: Duration::from_millis(400),
};
/// After each round, the thread sleeps this many times as long as the round took. That bounds its
/// load on the source, however many rows are locked.
const REST_PER_TRY: u32 = 3;
/// A warning is logged once rows have been locked for this long.
const WARN_AFTER: Duration = Duration::from_secs(3);

/// This is `None` once the rows are no longer to be tried. It is locked during a try.
type SharedRows = Arc<Mutex<Option<LockedRows>>>;

pub(super) struct LockWatch<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    context: &'env RelayContext<'env>,
    events: Sender<MasterEvent>,
    /// This is `None` until the thread is first needed. The thread ends when this is dropped.
    to_thread: Option<Sender<WatchedInstance>>,
}

/// Keeps the locked rows of one instance watched until it is dropped.
pub(super) struct WatchedRows {
    pub count: usize,
    /// Whether the thread has a copy of every row to retry. If not, only a restart tries the
    /// others.
    pub covers_all: bool,
    pub since: Instant,
    rows: SharedRows,
}

impl Drop for WatchedRows {
    /// This waits for a try that is under way. If that try overlapped the instance's restart,
    /// `on_result` could run twice.
    fn drop(&mut self) {
        *self.rows.lock() = None;
    }
}

impl<'scope, 'env> LockWatch<'scope, 'env> {
    pub fn new(
        scope: &'scope Scope<'scope, 'env>,
        context: &'env RelayContext<'env>,
        events: Sender<MasterEvent>,
    ) -> Self {
        Self {
            scope,
            context,
            events,
            to_thread: None,
        }
    }

    /// Sends [`MasterEvent::RowsFreed`] once any of `rows` is no longer locked.
    pub fn watch(
        &mut self,
        instance_id: i64,
        priority: Priority,
        rows: LockedRows,
    ) -> Result<WatchedRows> {
        let watched = WatchedRows {
            count: rows.count,
            covers_all: rows.has_copies_of_all(),
            since: Instant::now(),
            rows: Arc::new(Mutex::new(Some(rows))),
        };
        let to_thread = match &mut self.to_thread {
            Some(sender) => sender,
            absent => {
                let (sender, receiver) = mpsc::channel();
                let (context, events) = (self.context, self.events.clone());
                thread::Builder::new()
                    .name("lock-watch".to_owned())
                    .spawn_scoped(self.scope, move || keep_trying(context, &receiver, &events))?;
                absent.insert(sender)
            }
        };
        // The thread is gone only after a panic, which the scope passes on.
        _ = to_thread.send(WatchedInstance {
            id: instance_id,
            priority,
            rows: watched.rows.clone(),
            tries: 0,
            try_at: watched.since + BETWEEN_TRIES.first,
            warn_at: Some(watched.since + WARN_AFTER),
        });
        Ok(watched)
    }
}

struct WatchedInstance {
    id: i64,
    priority: Priority,
    rows: SharedRows,
    tries: u32,
    try_at: Instant,
    /// This is `None` once the warning has been logged.
    warn_at: Option<Instant>,
}

impl WatchedInstance {
    /// Tries to remove the rows if that is due, and returns whether to go on watching them.
    fn try_again(&mut self, context: &RelayContext<'_>, events: &Sender<MasterEvent>) -> bool {
        if Instant::now() < self.try_at {
            return true;
        }
        let shared = self.rows.lock();
        let Some(rows) = &*shared else {
            return false;
        };
        // A pause would put off the restart that records a removal. If the process ended meanwhile,
        // the next one would take a new row with the same key and content for the removed one.
        if !context.control.may_send(self.priority) {
            return true;
        }
        let report = remove_rows(context, &rows.messages());
        let removed = report
            .removed
            .iter()
            .map(|position| rows.copied_ids[*position]);
        context.freed_rows.lock().extend(removed);
        // A refusal or an error also causes a restart, which meets it again and records it.
        if !report.removed.is_empty() || !report.refused.is_empty() || report.error.is_some() {
            _ = events.send(MasterEvent::RowsFreed {
                instance_id: self.id,
            });
            return false;
        }
        if self.warn_at.take_if(|at| *at <= Instant::now()).is_some() {
            log::warn!(
                "{}: another transaction has locked {} row(s) that are to be removed; waiting for it",
                context.lease.job(),
                rows.count
            );
        }
        self.tries += 1;
        self.try_at = Instant::now() + BETWEEN_TRIES.after(self.tries);
        true
    }
}

fn keep_trying(
    context: &RelayContext<'_>,
    arrivals: &Receiver<WatchedInstance>,
    events: &Sender<MasterEvent>,
) {
    let mut instances = Vec::new();
    while let Ok(first) = arrivals.recv() {
        instances.push(first);
        while !instances.is_empty() {
            let started = Instant::now();
            instances.retain_mut(|instance| instance.try_again(context, events));
            let rest = BETWEEN_TRIES.first.max(started.elapsed() * REST_PER_TRY);
            let rest_until = Instant::now() + rest;
            loop {
                match arrivals.recv_timeout(rest_until.saturating_duration_since(Instant::now())) {
                    Ok(instance) => instances.push(instance),
                    Err(RecvTimeoutError::Timeout) => break,
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        }
    }
}
