//! Runs an asynchronous driver on the calling thread, so that callers can block with a deadline.

use std::pin::pin;
use std::time::Duration;

use diesel::QueryResult;
use futures_util::{Stream, StreamExt};
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

use super::cancel::{self, Canceller};
use super::driver::{DriverFailure, DriverResult};
use super::record::Record;
use crate::error::{Error, Result};
use crate::stop::Stop;

const CONNECT_DEADLINE: Duration = Duration::from_secs(4);
const LONGEST_WAIT_FOR_CANCEL: Duration = Duration::from_millis(500);

/// The runtime of one connection.
pub(super) struct Reactor {
    /// This is `None` only while it is dropped.
    runtime: Option<Runtime>,
    /// This is `None` until the connection is open.
    canceller: Option<Canceller>,
}

impl Reactor {
    pub fn new() -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        Ok(Self {
            runtime: Some(runtime),
            canceller: None,
        })
    }

    pub fn cancel_with(&mut self, canceller: Canceller) {
        self.canceller = Some(canceller);
    }

    /// Cancels the statement that is being waited for once `stop` is requested.
    pub fn cancel_on(&self, stop: Stop) {
        if let (Some(runtime), Some(canceller)) = (&self.runtime, &self.canceller) {
            let request = canceller();
            runtime.spawn(async move {
                stop.requested().await;
                request.await;
            });
        }
    }

    /// Returns the output of `work`, or `None` if `deadline` passes first.
    pub fn wait<T>(&self, deadline: Duration, work: impl Future<Output = T>) -> Option<T> {
        let runtime = self.runtime.as_ref()?;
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

    /// Waits for the result of a statement, and cancels it if `deadline` passes first.
    pub fn run<T>(
        &self,
        deadline: Duration,
        statement: impl Future<Output = QueryResult<T>>,
    ) -> DriverResult<T> {
        let mut statement = pin!(statement);
        if let Some(result) = self.wait(deadline, &mut statement) {
            return Ok(result?);
        }
        if let Some(canceller) = &self.canceller {
            cancel::send_in_background(canceller());
            // A pooler passes a cancel on only while the statement's own connection is open.
            self.wait(LONGEST_WAIT_FOR_CANCEL.min(deadline / 16), statement);
        }
        Err(DriverFailure::TimedOut)
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        // A plain drop would wait for a name lookup that hangs.
        if let Some(runtime) = self.runtime.take() {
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
