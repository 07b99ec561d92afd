//! Where rows come from.

mod table;

use std::time::Duration;

pub(crate) use table::{Narrowing, Table};

use crate::error::Result;
use crate::message::{Ended, Key, Message, Row};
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
    /// Only the urgent rows, only the others, or any.
    pub urgent: Option<bool>,
    /// Leave out the rows that the job's sending window applies to.
    pub outside_window: bool,
    /// Give the last rows of the stretch, and not the first. A source may ignore this.
    pub from_end: bool,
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
///
/// ```no_run
#[doc = include_str!("../../examples/own_source.rs")]
/// ```
pub trait Source: Send + Sync {
    /// The names in each row's payload. Templates are checked against them at start-up.
    fn columns(&self) -> Vec<String>;

    /// The text that means false in `column`, if that holds booleans as text, which a template would take as true.
    fn false_as_text(&self, _column: &str) -> Result<Option<String>> {
        Ok(None)
    }

    /// Reads waiting rows, and changes nothing.
    fn read(&self, scan: &Scan<'_>) -> Result<Page>;

    /// For each of `rows`, the payloads of its messages. `None` if each row is its own message.
    ///
    /// It may answer for only the first few rows, once their payloads add up to `bytes`.
    fn expand(&self, _rows: &mut [Row], _bytes: usize) -> Result<Option<Vec<Vec<Box<str>>>>> {
        Ok(None)
    }

    /// Whether any row can be urgent.
    fn has_urgent(&self) -> bool {
        false
    }

    /// A key that no waiting row is above. `None` if there are no rows.
    fn last_key(&self) -> Result<Option<Key>>;

    /// How many rows are waiting.
    fn count(&self) -> Result<u64>;

    /// How long the oldest of them has waited, if the rows tell. Time outside the sending window does not count.
    fn oldest_wait(&self) -> Result<Option<Duration>> {
        Ok(None)
    }

    /// What a person should act on, although rows can still be sent. `check`, `status` and the log show each.
    fn warnings(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// For each message, whether its row is still waiting as it was read.
    fn still_there(&self, messages: &[&Message]) -> Result<Vec<bool>>;

    /// Takes away those rows that are still there as they were read: all of them, or none.
    ///
    /// The messages of one row stand next to each other. It may be called again for the same rows, and must commit only while `permit` is valid.
    fn remove(&self, ended: &[Ended<'_>], permit: &Permit) -> Result<()>;

    /// Whether [`Self::remove`] must get one row at a time, because it cannot undo a part of its work.
    fn removes_singly(&self) -> Result<bool> {
        Ok(false)
    }

    /// Fails if a reader that is not `owner` is at work on the same rows.
    fn claim(&self, _owner: &str) -> Result<()> {
        Ok(())
    }

    /// Calls `arrived` whenever rows may have arrived, until `stop`. Polling goes on regardless.
    fn watch(&self, _arrived: &dyn Fn(), _stop: &Stop) {}
}
