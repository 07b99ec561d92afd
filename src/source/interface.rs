//! What pitcher asks of a source of rows.

use std::sync::Arc;
use std::time::Duration;

use crate::error::Result;
use crate::message::{Ended, Key, Message, Row};
use crate::stop::{Permit, Stop};

/// A request for a range of the waiting rows, in key order.
#[non_exhaustive]
pub struct Scan<'a> {
    /// The range starts after this key.
    pub after: Option<&'a Key>,
    /// The range ends with this key, and includes it.
    pub through: Option<&'a Key>,
    /// The source looks at no more rows than this.
    pub rows: usize,
    /// The source stops once the payloads add up to this many bytes.
    pub bytes: usize,
    /// `Some(true)` asks for only the urgent rows, `Some(false)` for only the others, and `None`
    /// for both.
    pub urgent: Option<bool>,
    /// Whether the source must leave out the rows that the job's sending window applies to.
    pub outside_window: bool,
    /// Whether the last rows of the range are wanted, and not the first. A source may ignore this.
    pub from_end: bool,
    /// Returns whether the row with this key is in the queue already, and so must be left out.
    pub is_held: &'a dyn Fn(&Key) -> bool,
}

/// What a [`Scan`] found.
#[derive(Debug, Default)]
pub struct Page {
    /// The rows that were read, in key order.
    pub rows: Vec<Row>,
    /// The last key that the source looked at, where the next scan goes on. It is `None` once the
    /// range has ended.
    pub more_after: Option<Key>,
    /// The reason why some waiting rows cannot even be queued, if there are such rows.
    pub stranded: Option<String>,
}

/// What [`Source::remove_unlocked`] did.
#[derive(Debug)]
#[non_exhaustive]
pub enum Removal {
    /// It removed all rows but those with these keys, which are locked.
    AllExcept(Vec<Key>),
    /// It removed no row, because it met a lock and cannot tell which row that belongs to. pitcher
    /// then tries smaller sets of the rows.
    Blocked,
}

/// A store of rows that ask for messages. pitcher calls it from several threads.
///
/// ```no_run
#[doc = include_str!("../../examples/own_source.rs")]
/// ```
pub trait Source: Send + Sync {
    /// Returns the names in each row's payload. Templates are checked against them at start-up.
    fn columns(&self) -> Vec<String>;

    /// Returns the text that means false in `column`, if the column stores booleans as text. A
    /// template would take that text as true.
    fn false_as_text(&self, _column: &str) -> Result<Option<String>> {
        Ok(None)
    }

    /// Reads waiting rows, and changes nothing.
    fn read(&self, scan: &Scan<'_>) -> Result<Page>;

    /// Returns the payloads of the messages of each of `rows`, or `None` if each row is its own
    /// message.
    ///
    /// It may answer for only the first few rows, once their payloads add up to `bytes`.
    fn expand(&self, _rows: &mut [Row], _bytes: usize) -> Result<Option<Vec<Vec<Box<str>>>>> {
        Ok(None)
    }

    /// Returns whether any row can be urgent.
    fn has_urgent(&self) -> bool {
        false
    }

    /// Returns a key that no waiting row is above, or `None` if there are no rows.
    fn last_key(&self) -> Result<Option<Key>>;

    /// Returns how many rows are waiting.
    fn count(&self) -> Result<u64>;

    /// Returns how long the oldest waiting row has waited, if the rows tell. Time outside the
    /// sending window does not count.
    fn oldest_wait(&self) -> Result<Option<Duration>> {
        Ok(None)
    }

    /// Returns what a person should act on, although rows can still be sent. `check`, `status` and
    /// the log show each warning.
    fn warnings(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Returns for each message whether its row is still waiting as it was read.
    fn still_there(&self, messages: &[&Message]) -> Result<Vec<bool>>;

    /// Removes the rows that are still there as they were read: either all of them, or none.
    ///
    /// The messages of one row are next to each other in `ended`. pitcher may call this again for
    /// the same rows. The source must commit only while `permit` is valid.
    fn remove(&self, ended: &[Ended<'_>], permit: &Permit) -> Result<()>;

    /// Works like [`Self::remove`], but leaves the rows that someone else has locked, and does not
    /// wait for them. pitcher holds those rows, and asks again until they are free.
    ///
    /// This is the method that pitcher calls. A source that has no locks need not implement it.
    fn remove_unlocked(&self, ended: &[Ended<'_>], permit: &Permit) -> Result<Removal> {
        self.remove(ended, permit)?;
        Ok(Removal::AllExcept(Vec::new()))
    }

    /// Returns the most rows that one removal may get, so that its locks do not last long.
    fn most_rows_per_removal(&self) -> usize {
        usize::MAX
    }

    /// Returns whether [`Self::remove`] must get one row at a time, because it cannot undo a part
    /// of its work.
    fn removes_singly(&self) -> Result<bool> {
        Ok(false)
    }

    /// Returns statements that would make [`Self::read`] cheaper. They are logged when polls are
    /// slow.
    fn index_advice(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Fails if a reader that is not `owner` is at work on the same rows.
    fn claim(&self, _owner: &str) -> Result<()> {
        Ok(())
    }

    /// Calls `arrived` whenever rows may have arrived, until `stop`. Polling goes on regardless.
    fn watch(&self, _arrived: &dyn Fn(), _stop: &Stop) {}

    /// Does what [`Self::watch`] does, for a source that needs no thread for it. It returns at
    /// once, and has `arrived` called until `stop`.
    fn subscribe(&self, _arrived: Arc<dyn Fn() + Send + Sync>, _stop: &Stop) -> Result<()> {
        Ok(())
    }
}
