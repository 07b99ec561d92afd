//! Runs an asynchronous driver on the calling thread, so that callers can block with a deadline.

use std::pin::pin;
use std::time::Duration;

use diesel::QueryResult;
use futures_util::{Stream, StreamExt};
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

use super::driver::{DriverFailure, DriverResult};
use super::record::Record;
use crate::error::{Error, Result};
use crate::stop::Stop;

const CONNECT_DEADLINE: Duration = Duration::from_secs(4);

/// The runtime of one connection. It is `None` only while it is dropped.
pub(super) struct Reactor(Option<Runtime>);

impl Reactor {
    pub fn new() -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        Ok(Self(Some(runtime)))
    }

    /// Runs `action` once `stop` is requested, provided that a statement is being waited for.
    pub fn on_stop(&self, stop: Stop, action: impl Future<Output = ()> + Send + 'static) {
        if let Some(runtime) = &self.0 {
            runtime.spawn(async move {
                stop.requested().await;
                action.await;
            });
        }
    }

    /// Returns the output of `work`, or `None` if `deadline` passes first.
    pub fn wait<T>(&self, deadline: Duration, work: impl Future<Output = T>) -> Option<T> {
        let runtime = self.0.as_ref()?;
        runtime.block_on(async { timeout(deadline, work).await.ok() })
    }

    /// Waits for a connection to open. A server that stays silent counts as unavailable.
    pub fn connect<T>(&self, opening: impl Future<Output = Result<T>>) -> Result<T> {
        match self.wait(CONNECT_DEADLINE, opening) {
            Some(result) => result,
            None => Err(Error::Unavailable(format!(
                "no answer within {CONNECT_DEADLINE:?}"
            ))),
        }
    }

    /// Waits for the result of a statement.
    pub fn run<T>(
        &self,
        deadline: Duration,
        statement: impl Future<Output = QueryResult<T>>,
    ) -> DriverResult<T> {
        match self.wait(deadline, statement) {
            Some(result) => Ok(result?),
            None => Err(DriverFailure::TimedOut),
        }
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        // A plain drop would wait for a name lookup that hangs.
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

/// Decodes each row of a server's result into `record` as it arrives, and visits it.
pub(super) async fn visit_rows<R>(
    rows: impl Future<Output = QueryResult<impl Stream<Item = QueryResult<R>>>>,
    decode: impl Fn(&R, &mut Record) -> QueryResult<()>,
    record: &mut Record,
    visit: &mut dyn FnMut(&Record),
) -> QueryResult<()> {
    let mut rows = pin!(rows.await?);
    while let Some(row) = rows.next().await {
        record.clear();
        decode(&row?, record)?;
        visit(record);
    }
    Ok(())
}
