//! The cap on the server's connections. At the cap, the connection whose client has kept the server
//! waiting longest is closed, to make room for a new one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::task::JoinHandle;

/// A connection is not closed for room until its client has kept the server waiting this long, so
/// that a burst of prompt clients loses no request.
const GRACE: Duration = Duration::from_millis(250);
/// While no connection can be closed, the server looks for room this often.
const RECHECK_INTERVAL: Duration = Duration::from_millis(5);

/// Who has to act next on a connection.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ConnectionPhase {
    /// The client has yet to send a request, to finish one, or to read an answer.
    AwaitingClient { since: Instant },
    /// A whole request has arrived, and its answer is being worked out.
    Answering,
}

/// The phase of one connection, which its task sets and [`OpenConnections`] reads.
#[derive(Clone)]
pub(super) struct SharedPhase(Arc<Mutex<ConnectionPhase>>);

impl SharedPhase {
    fn new() -> Self {
        let since = Instant::now();
        Self(Arc::new(Mutex::new(ConnectionPhase::AwaitingClient {
            since,
        })))
    }

    pub fn get(&self) -> ConnectionPhase {
        *self.0.lock()
    }

    pub fn await_client(&self) {
        let since = Instant::now();
        *self.0.lock() = ConnectionPhase::AwaitingClient { since };
    }

    pub fn start_answering(&self) {
        *self.0.lock() = ConnectionPhase::Answering;
    }
}

struct OpenConnection {
    task: JoinHandle<()>,
    phase: SharedPhase,
}

pub(super) struct OpenConnections {
    most: usize,
    open: Vec<OpenConnection>,
}

impl OpenConnections {
    pub fn new(most: usize) -> Self {
        let open = Vec::new();
        Self { most, open }
    }

    /// Waits until there is room for another connection, and then starts the task that serves it.
    pub async fn admit<F>(&mut self, serve: impl FnOnce(SharedPhase) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.make_room().await;
        let phase = SharedPhase::new();
        let task = tokio::spawn(serve(phase.clone()));
        self.open.push(OpenConnection { task, phase });
    }

    async fn make_room(&mut self) {
        loop {
            // The connections first read what has arrived, so that a client is not taken for
            // stalled when it is the server that is late.
            tokio::task::yield_now().await;
            self.open.retain(|open| !open.task.is_finished());
            if self.open.len() < self.most {
                return;
            }
            if let Some(position) = self.longest_stalled() {
                let task = self.open.swap_remove(position).task;
                task.abort();
                // Its file is closed only once the task has ended.
                let _ = task.await;
                return;
            }
            tokio::time::sleep(RECHECK_INTERVAL).await;
        }
    }

    /// Returns the position of the connection whose client has kept the server waiting longest.
    fn longest_stalled(&self) -> Option<usize> {
        let phases = self.open.iter().map(|open| open.phase.get()).enumerate();
        let waits = phases.filter_map(|(position, phase)| match phase {
            ConnectionPhase::AwaitingClient { since } => Some((since, position)),
            ConnectionPhase::Answering => None,
        });
        let (since, position) = waits.min()?;
        (since.elapsed() >= GRACE).then_some(position)
    }
}
