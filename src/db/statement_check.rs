//! Asks a database whether it would take a statement, without running it.

use super::connection::Connection;
use super::objection::{Objection, ObjectionKind};
use super::sql::Sql;
use super::user_sql::{first_word, words};
use crate::error::Result;

/// A user's statement, in the two forms that the databases need.
pub(crate) struct StatementCheck<'a> {
    /// The statement as it was written, with `:name` for each value.
    pub text: &'a str,
    /// The statement as a run would send it.
    pub bound: Sql<'a>,
}

impl StatementCheck<'_> {
    /// Returns why the database would refuse the statement. An error means that it could not be
    /// asked.
    pub fn objection(&self, connection: &mut Connection) -> Result<Option<Objection>> {
        let syntax = connection.dialect().syntax();
        let mut objection = syntax.objection(connection, self.text, &self.bound)?;
        // No server looks up the table of a TRUNCATE before it runs it, so a SELECT is tried too.
        if objection.is_none() && first_word(self.text) == "truncate" {
            let query = format!("SELECT 1 FROM {}", truncated_table(self.text));
            objection = syntax
                .objection(connection, &query, &Sql::raw(&query))?
                .filter(|objection| objection.kind == ObjectionKind::MissingTable);
        }
        if let Some(objection) = &mut objection
            && objection.kind == ObjectionKind::MissingTable
        {
            objection.table_words = shared_words(&objection.message, self.text);
        }
        Ok(objection)
    }
}

/// Returns the words that are in both texts. No database reports a missing table's name apart from
/// its message, but in any language the message spells it as the statement does.
fn shared_words(message: &str, statement: &str) -> Vec<String> {
    let in_statement = words(statement);
    let mut shared = words(message);
    shared.retain(|word| in_statement.contains(word));
    shared
}

/// Returns the first table that a TRUNCATE names.
fn truncated_table(statement: &str) -> &str {
    let is_keyword =
        |part: &str| ["truncate", "table", "only"].contains(&part.to_lowercase().as_str());
    let tables = statement
        .split_whitespace()
        .skip_while(|part| !part.eq_ignore_ascii_case("truncate"))
        .find(|part| !is_keyword(part))
        .unwrap_or_default();
    tables.split([',', ';']).next().unwrap_or_default()
}
