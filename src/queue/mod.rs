//! The states of a queued message, and the bytes in which they are stored. Nothing here does I/O.
//!
//! A [`Chunk`] is a run of messages that were read together, and it never changes. What happens to
//! its messages is a list of [`Event`]s, called the journal. Applying the journal in order gives
//! each message's [`Progress`], so a process that takes over after a crash sees what was committed
//! and nothing else.

mod chunk;
mod format;
mod progress;

pub(crate) use self::chunk::{Chunk, JournalEntry, MessageRef};
pub(crate) use self::progress::{Event, Progress, Tries};
