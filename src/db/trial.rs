//! Asking a database whether it would take a statement, without running it.

use super::connection::Connection;
use super::sql::{Sql, sql};
use super::url::Dialect;
use crate::error::{Error, Result};

/// Why a database would refuse a statement.
pub(crate) struct Objection {
    pub kind: ObjectionKind,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum ObjectionKind {
    Syntax,
    MissingTable,
    /// A missing column, function or grant, or a value of the wrong type.
    Other,
}

/// A statement of the user's, in the forms that the databases need.
pub(crate) struct Trial<'a> {
    /// As it is written, with `:name` for each value.
    pub text: &'a str,
    /// As a run would send it.
    pub bound: Sql<'a>,
}

/// The names and keywords of a statement in lower case, without the comments at its start.
pub(crate) fn words(statement: &str) -> Vec<String> {
    let mut rest = statement.trim_start();
    while let Some((_, end)) = [("--", "\n"), ("/*", "*/")]
        .iter()
        .find(|(start, _)| rest.starts_with(start))
    {
        rest = rest.split_once(end).unwrap_or_default().1.trim_start();
    }
    let words = rest.split(|character: char| !character.is_alphanumeric() && character != '_');
    words
        .filter(|word| !word.is_empty())
        .map(str::to_lowercase)
        .collect()
}

/// Whether a statement that starts with this word only reads or writes rows.
pub(crate) fn is_about_rows(first_word: &str) -> bool {
    [
        "select", "insert", "update", "delete", "merge", "replace", "with", "values",
    ]
    .contains(&first_word)
}

impl Trial<'_> {
    /// An error means that the database could not be asked.
    pub fn objection(&self, connection: &mut Connection) -> Result<Option<Objection>> {
        let first_word = words(self.text).into_iter().next().unwrap_or_default();
        let objection = match connection.dialect() {
            Dialect::Sqlite => self.ask_sqlite(connection, &first_word),
            Dialect::Postgres => self.ask_postgres(connection, &first_word),
            Dialect::Mysql => self.ask_mysql(connection),
        }?;
        // No server looks up the table of a TRUNCATE before it runs it.
        if objection.is_none() && first_word == "truncate" {
            let mut parts = self
                .text
                .split_whitespace()
                .skip_while(|part| !part.eq_ignore_ascii_case("truncate"));
            let is_keyword =
                |part: &str| ["truncate", "table", "only"].contains(&part.to_lowercase().as_str());
            let table = parts.find(|part| !is_keyword(part)).unwrap_or_default();
            let query = format!(
                "SELECT 1 FROM {}",
                table.split([',', ';']).next().unwrap_or_default()
            );
            let objection = Trial {
                text: &query,
                bound: Sql::raw(&query),
            }
            .objection(connection)?;
            return Ok(objection.filter(|objection| objection.kind == ObjectionKind::MissingTable));
        }
        Ok(objection)
    }

    fn ask_sqlite(
        &self,
        connection: &mut Connection,
        first_word: &str,
    ) -> Result<Option<Objection>> {
        // Some pragmas take effect when they are compiled, and EXPLAIN cannot be explained.
        if ["pragma", "explain"].contains(&first_word) {
            return Ok(None);
        }
        let answer = connection.each(Sql::raw("EXPLAIN ").append(&self.bound), |_| ());
        // SQLite has one code for all of these, and never translates its messages.
        objection_in(answer, |message| {
            let syntax = ["syntax error", "unrecognized token", "incomplete input"];
            Ok(if syntax.iter().any(|text| message.contains(text)) {
                ObjectionKind::Syntax
            } else if message.contains("no such table") {
                ObjectionKind::MissingTable
            } else {
                ObjectionKind::Other
            })
        })
    }

    fn ask_postgres(
        &self,
        connection: &mut Connection,
        first_word: &str,
    ) -> Result<Option<Objection>> {
        const SYNTAX_ERROR: &str = "42601";
        const DIVISION_BY_ZERO: &str = "22012";
        const UNDEFINED_TABLE: &str = "42P01";
        // The server parses a whole script before it runs any of it, and runs nothing after an error.
        // This tries the syntax of every kind of statement, which PREPARE and EXPLAIN cannot.
        connection.sqlstate = None;
        let answer = connection.script(&format!("SELECT 1 / 0; {}", self.with_values_as("NULL")));
        match connection.sqlstate.as_deref() {
            Some(DIVISION_BY_ZERO) => {}
            Some(SYNTAX_ERROR) => return objection_in(answer, |_| Ok(ObjectionKind::Syntax)),
            _ => return objection_in(answer, |_| Ok(ObjectionKind::Other)),
        }
        if !is_about_rows(first_word) {
            return Ok(None);
        }
        let answer = connection
            .execute(Sql::raw("EXPLAIN ").append(&self.bound))
            .map(drop);
        objection_in(answer, |_| match connection.sqlstate.as_deref() {
            Some(UNDEFINED_TABLE) => Ok(ObjectionKind::MissingTable),
            _ => Ok(ObjectionKind::Other),
        })
    }

    fn ask_mysql(&self, connection: &mut Connection) -> Result<Option<Objection>> {
        const PARSE_ERROR: i64 = 1064;
        const NO_SUCH_TABLE: i64 = 1146;
        connection.execute(&sql!("SET @pitcher_trial = ?", self.with_values_as("?")))?;
        let answer = connection.script("PREPARE pitcher_trial FROM @pitcher_trial");
        objection_in(answer, |_| {
            // A syntax error shares its SQLSTATE with a missing grant or function.
            connection.script("GET DIAGNOSTICS CONDITION 1 @pitcher_error = MYSQL_ERRNO")?;
            Ok(
                match connection.number(&sql!("SELECT CAST(@pitcher_error AS SIGNED)"))? {
                    PARSE_ERROR => ObjectionKind::Syntax,
                    NO_SUCH_TABLE => ObjectionKind::MissingTable,
                    _ => ObjectionKind::Other,
                },
            )
        })
    }

    fn with_values_as(&self, placeholder: &str) -> String {
        let (pieces, tail) = super::split_named(self.text);
        pieces
            .into_iter()
            .flat_map(|(text, _)| [text, placeholder])
            .chain([tail])
            .collect()
    }
}

fn objection_in(
    answer: Result<()>,
    kind_of: impl FnOnce(&str) -> Result<ObjectionKind>,
) -> Result<Option<Objection>> {
    match answer {
        Ok(()) => Ok(None),
        Err(Error::Failed(message)) => Ok(Some(Objection {
            kind: kind_of(&message)?,
            message,
        })),
        Err(error) => Err(error),
    }
}
