//! A value that follows the repository, so that no step waits for a query.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::Repository;
use crate::db::Connection;
use crate::error::Result;

pub(super) const REFRESH_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct Watched<T> {
    value: Mutex<T>,
}

impl<T> Watched<T> {
    pub fn get(&self) -> MutexGuard<'_, T> {
        self.value.lock()
    }
}

/// Returns `value`, which a thread refreshes from `query` until it is dropped.
pub(super) fn start<T: Send + 'static>(
    repository: &Repository,
    value: T,
    query: impl Fn(&mut Connection) -> Result<T> + Send + 'static,
) -> Arc<Watched<T>> {
    let watched = Arc::new(Watched {
        value: Mutex::new(value),
    });
    let weak = Arc::downgrade(&watched);
    let db = repository.db.clone();
    thread::spawn(move || {
        loop {
            thread::sleep(REFRESH_INTERVAL);
            let Some(watched) = weak.upgrade() else { break };
            if let Ok(new) = db.run_once(&query) {
                *watched.get() = new;
            }
        }
    });
    watched
}
