//! Where a pool's connections are kept between uses, and closed once they have been idle for long.
//!
//! r2d2 opens connections on background threads and retries there, so a caller would wait and then
//! see only a time-out. It therefore keeps slots, which start empty. The caller connects an empty
//! one, and sees the server's real error at once.

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::Duration;

use scheduled_thread_pool::ScheduledThreadPool;

use super::connection::Connection;
use super::driver::Role;
use crate::error::{Error, Result};

const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// These threads make empty slots and close idle connections for every pool. There are two, so that
/// a connection that is slow to close does not keep a caller waiting for a slot.
static POOL_THREADS: LazyLock<Arc<ScheduledThreadPool>> = LazyLock::new(|| {
    let builder = ScheduledThreadPool::builder().num_threads(2);
    Arc::new(builder.thread_name_pattern("db-pool-{}").build())
});

#[derive(Default)]
pub(super) struct ConnectionSlot {
    pub connection: Option<Connection>,
    /// How many of the pool's connections had broken when this slot was last used. If more have
    /// broken since, this slot's connection is replaced.
    pub generation: u64,
}

pub(super) type TakenSlot = r2d2::PooledConnection<SlotManager>;

pub(super) struct Slots(r2d2::Pool<SlotManager>);

impl Slots {
    pub fn new(size: usize) -> Self {
        let builder = r2d2::Pool::builder()
            .thread_pool(POOL_THREADS.clone())
            .max_size(size as u32)
            .min_idle(Some(0))
            .test_on_check_out(false)
            .idle_timeout(Some(IDLE_TIMEOUT));
        Self(builder.build_unchecked(SlotManager))
    }

    /// Prefers a connection that has `role` already, and then a new one, since changing a role
    /// costs round trips. The caller must know that a slot is free, and calls must not overlap.
    pub fn take(&self, role: Role) -> Result<TakenSlot> {
        let mut others = Vec::new();
        while let Some(slot) = self.0.try_get() {
            if slot
                .connection
                .as_ref()
                .is_some_and(|open| open.role == role)
            {
                return Ok(slot);
            }
            others.push(slot);
        }
        if self.0.state().connections >= self.0.max_size()
            && let Some(oldest) = others.pop()
        {
            return Ok(oldest);
        }
        self.0
            .get()
            .map_err(|busy| Error::Unavailable(busy.to_string()))
    }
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
        // A panic may have left a transaction open. The connection is closed here, before another
        // can be opened in its place, so that the pool's bound holds.
        slot.connection.take_if(|_| thread::panicking());
        slot.connection.is_none()
    }
}
