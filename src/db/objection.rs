//! Why a database would refuse a statement, and what a dialect needs in order to ask it.

use super::sql::Sql;
use crate::error::{Error, Result};

/// Why a database would refuse a statement.
pub(crate) struct Objection {
    pub kind: ObjectionKind,
    pub message: String,
    /// If a table is missing, its name is among these lower-case words.
    pub table_words: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum ObjectionKind {
    Syntax,
    MissingTable,
    /// A column, function or grant is missing, or a value has the wrong type.
    Other,
}

/// The part of a connection that a dialect uses to try a statement.
pub(super) trait TrialSession {
    fn script(&mut self, text: &str) -> Result<()>;

    fn execute(&mut self, statement: &Sql<'_>) -> Result<()>;

    /// Runs `query`, and discards its rows.
    fn query(&mut self, query: &Sql<'_>) -> Result<()>;

    fn number(&mut self, query: &Sql<'_>) -> Result<i64>;

    /// Returns the SQLSTATE of the last statement that the server refused, and forgets it.
    fn take_sqlstate(&mut self) -> Option<String>;
}

/// Returns the objection in a database's `answer`, if it refused. An outage stays an error.
pub(super) fn objection_in(
    answer: Result<()>,
    kind_of: impl FnOnce(&str) -> Result<ObjectionKind>,
) -> Result<Option<Objection>> {
    match answer {
        Ok(()) => Ok(None),
        Err(Error::Failed(message)) => Ok(Some(Objection {
            kind: kind_of(&message)?,
            message,
            table_words: Vec::new(),
        })),
        Err(error) => Err(error),
    }
}
