//! Statements that several parts of a job collect for one commit.

use crate::db::Sql;

/// Statements that are ready to be committed together.
#[derive(Default)]
pub(crate) struct Writes(pub(super) Vec<Sql<'static>>);

impl Writes {
    pub(super) fn push(&mut self, statement: Sql<'_>) {
        self.0.push(statement.into_owned());
    }
}
