//! Deletes or marks the rows whose messages have ended, and runs `on_result` for them.

mod mark;
mod on_result;
mod remover;
mod rollback;
mod source_time;

pub(crate) use mark::Mark;
pub(crate) use on_result::OnResult;
pub(crate) use remover::Remover;
pub(crate) use rollback::RollbackSupport;
pub(crate) use source_time::SourceTime;
