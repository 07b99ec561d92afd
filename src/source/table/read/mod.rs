//! Finds the rows that are waiting, reads them, and tells whether a row has changed since.

mod compare;
mod edits;
mod narrowing;
mod oldest_wait;
mod oversize;
mod page;
mod waiting;

pub(crate) use compare::{RowComparer, RowLocking};
pub(crate) use edits::EditRules;
pub(crate) use narrowing::{Narrowing, narrow_to_key, narrow_to_recipient};
pub(crate) use oldest_wait::oldest_wait;
pub(crate) use oversize::OversizeRows;
pub(crate) use page::PageReader;
pub(crate) use waiting::WaitingRows;
