//! The pool of one database's connections.
//!
//! r2d2 opens connections on background threads and retries there, so a caller would wait, and
//! then see only a time-out. The pool therefore holds slots, which start empty. The caller that
//! checks out an empty slot connects it, and sees the server's real error at once.

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::Duration;

use scheduled_thread_pool::ScheduledThreadPool;

use super::connection::Connection;

const MOST_CONNECTIONS: u32 = 8;
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// These threads make empty slots and close idle connections for every pool. There are several, so
/// that a connection that is slow to close does not keep a caller waiting for a slot.
static POOL_THREADS: LazyLock<Arc<ScheduledThreadPool>> = LazyLock::new(|| {
    let builder = ScheduledThreadPool::builder().num_threads(3);
    Arc::new(builder.thread_name_pattern("db-pool-{}").build())
});

pub(super) type ConnectionPool = r2d2::Pool<SlotManager>;

pub(super) fn new_pool() -> ConnectionPool {
    r2d2::Pool::builder()
        .thread_pool(POOL_THREADS.clone())
        .max_size(MOST_CONNECTIONS)
        .min_idle(Some(0))
        .test_on_check_out(false)
        .idle_timeout(Some(IDLE_TIMEOUT))
        .build_unchecked(SlotManager)
}

#[derive(Default)]
pub(super) struct ConnectionSlot {
    pub connection: Option<Connection>,
    /// How many of the database's connections had broken when this slot was last checked out.
    pub generation: u64,
}

pub(super) struct SlotManager;

impl r2d2::ManageConnection for SlotManager {
    type Connection = ConnectionSlot;
    type Error = Infallible;

    fn connect(&self) -> Result<ConnectionSlot, Infallible> {
        Ok(ConnectionSlot::default())
    }

    fn is_valid(&self, _: &mut ConnectionSlot) -> Result<(), Infallible> {
        Ok(())
    }

    fn has_broken(&self, slot: &mut ConnectionSlot) -> bool {
        thread::panicking()
            || slot
                .connection
                .as_ref()
                .is_none_or(|connection| connection.broken)
    }
}
