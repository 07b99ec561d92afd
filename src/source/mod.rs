//! Where rows come from.

mod table;

pub(crate) use table::Table;

use crate::error::Result;
use crate::message::{Key, Message, Outcome, Row};
use crate::stop::{Permit, Stop};

/// A stretch of the waiting rows, in key order.
#[non_exhaustive]
pub struct Scan<'a> {
    /// Start behind this key.
    pub after: Option<&'a Key>,
    /// End with this key.
    pub through: Option<&'a Key>,
    /// Look at no more rows than this.
    pub rows: usize,
    /// Stop once the payloads add up to this.
    pub bytes: usize,
    /// Whether the row with this key is in the queue already, and must be left out.
    pub is_held: &'a dyn Fn(&Key) -> bool,
}

/// What a [`Scan`] found.
#[derive(Debug, Default)]
pub struct Page {
    /// The rows, in key order.
    pub rows: Vec<Row>,
    /// The last key that was looked at, unless the stretch has ended.
    pub more_after: Option<Key>,
    /// Why some waiting rows cannot even be queued.
    pub stranded: Option<String>,
}

/// A store of rows that ask for messages. pitcher calls it from several threads.
pub trait Source: Send + Sync {
    /// The names in each row's payload. Templates are checked against them at start-up.
    fn columns(&self) -> Vec<String>;

    /// Reads waiting rows, and changes nothing.
    fn read(&self, scan: &Scan<'_>) -> Result<Page>;

    /// The highest key that is waiting.
    fn last_key(&self) -> Result<Option<Key>>;

    /// How many rows are waiting.
    fn count(&self) -> Result<u64>;

    /// For each message, whether its row is still there as it was read.
    fn still_there(&self, messages: &[&Message]) -> Result<Vec<bool>>;

    /// Takes away those rows that are still there as they were read: all of them, or none.
    ///
    /// It may be called again for the same rows, and must commit only while `permit` is valid.
    fn remove(&self, ended: &[(&Message, &Outcome)], permit: &Permit) -> Result<()>;

    /// Fails if a reader that is not `owner` is at work on the same rows.
    fn claim(&self, _owner: &str) -> Result<()> {
        Ok(())
    }

    /// Calls `arrived` whenever rows may have arrived, until `stop`. Polling goes on regardless.
    fn watch(&self, _arrived: &dyn Fn(), _stop: &Stop) {}
}
