//! A value that follows the repository, so that no sender or step waits for a query.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::Repository;
use crate::db::{Connection, Database};
use crate::error::Result;

const REFRESH_INTERVAL: Duration = Duration::from_millis(500);

type WatchQuery<T> = Box<dyn Fn(&mut Connection) -> Result<T> + Send>;

pub(crate) struct Watched<T> {
    value: Mutex<T>,
    /// This stays locked until the query's answer is stored, so that an older answer never replaces
    /// a newer one.
    query: Mutex<WatchQuery<T>>,
    db: Database,
}

impl<T> Watched<T> {
    pub fn get(&self) -> MutexGuard<'_, T> {
        self.value.lock()
    }

    /// Runs the query at once, and waits out an outage.
    pub fn refresh(&self) -> Result<()> {
        let query = self.query.lock();
        *self.get() = self.db.run(&*query)?;
        Ok(())
    }
}

/// Returns `value`, which a thread refreshes from `query` until it is dropped. The thread calls
/// `on_change` after each change.
pub(super) fn start<T: PartialEq + Send + 'static>(
    repository: &Repository,
    value: T,
    query: impl Fn(&mut Connection) -> Result<T> + Send + 'static,
    on_change: impl Fn() + Send + 'static,
) -> Arc<Watched<T>> {
    let watched = Arc::new(Watched {
        value: Mutex::new(value),
        query: Mutex::new(Box::new(query)),
        db: repository.db.clone(),
    });
    let weak = Arc::downgrade(&watched);
    thread::spawn(move || {
        loop {
            thread::sleep(REFRESH_INTERVAL);
            let Some(watched) = weak.upgrade() else { break };
            let query = watched.query.lock();
            if let Ok(new) = watched.db.run_once(&*query)
                && new != *watched.get()
            {
                *watched.get() = new;
                on_change();
            }
        }
    });
    watched
}
