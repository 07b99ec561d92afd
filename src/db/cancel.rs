//! Has a server cancel a statement that outlasted its deadline.
//!
//! A server does not notice that a connection was closed while its statement runs or waits. Without
//! a cancel, each try would leave one more session there, with the locks that it has taken.

use std::thread;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::{Condvar, Mutex};
use tokio::runtime::Builder;
use tokio::time::timeout;

/// This is long, because an overloaded server is also slow to accept the connection for a cancel.
const CANCEL_DEADLINE: Duration = Duration::from_secs(60);
const LONGEST_WAIT_AT_EXIT: Duration = Duration::from_secs(5);

static PENDING_CANCELS: Mutex<usize> = Mutex::new(0);
static CANCEL_ENDED: Condvar = Condvar::new();

/// Makes a request that cancels whichever statement one connection is running.
pub(super) type Canceller = Box<dyn Fn() -> BoxFuture<'static, ()> + Send>;

/// Sends `request` from a thread of its own, so that it outlives the connection and delays no
/// caller.
pub(super) fn send_in_background(request: BoxFuture<'static, ()>) {
    let pending = PendingCancel::new();
    let send = move || {
        if let Ok(runtime) = Builder::new_current_thread().enable_all().build() {
            runtime.block_on(async { _ = timeout(CANCEL_DEADLINE, request).await });
            runtime.shutdown_background();
        }
        drop(pending);
    };
    if let Err(error) = thread::Builder::new().name("cancel".to_owned()).spawn(send) {
        log::warn!("a statement that took too long cannot be cancelled: {error}");
    }
}

/// Waits a few seconds for the cancels that are under way, since the process's exit would drop
/// them.
pub(crate) fn await_cancels() {
    let mut pending = PENDING_CANCELS.lock();
    CANCEL_ENDED.wait_while_for(&mut pending, |count| *count > 0, LONGEST_WAIT_AT_EXIT);
}

/// Counts a cancel as under way until it is dropped.
struct PendingCancel;

impl PendingCancel {
    fn new() -> Self {
        *PENDING_CANCELS.lock() += 1;
        Self
    }
}

impl Drop for PendingCancel {
    fn drop(&mut self) {
        *PENDING_CANCELS.lock() -= 1;
        CANCEL_ENDED.notify_all();
    }
}
