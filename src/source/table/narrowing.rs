//! A table as an operator searches it: only some of its rows, but also those that are not due yet.

use super::codec::Kind;
use super::{Table, enclosed};
use crate::config::ConfigLocation;
use crate::db::{Dialect, Sql};
use crate::error::Result;

pub(crate) enum Narrowing<'a> {
    /// Exactly the rows for which this SQL holds.
    Where(&'a str),
    /// At least the rows with this key, and whose column holds this recipient in any spelling.
    Search {
        key: Option<&'a str>,
        recipient: Option<(&'a str, &'a str)>,
    },
}

impl Table {
    pub fn narrowed(mut self, narrowing: &Narrowing<'_>) -> Result<Self> {
        self.times.send_at = None;
        let mut condition = Sql::raw("1 = 1");
        match *narrowing {
            Narrowing::Where(text) => {
                self.try_condition(
                    &ConfigLocation::default().child("--where"),
                    &Sql::raw(enclosed(text)),
                )?;
                condition = Sql::raw(enclosed(text));
            }
            Narrowing::Search { key, recipient } => {
                // With `mark`, only `where` keeps a search out of the table's whole past.
                if self.mark.is_none() && (key.is_some() || recipient.is_some()) {
                    self.settings.filter = None;
                }
                key.inspect(|key| self.push_key(&mut condition, key));
                recipient.inspect(|(column, recipient)| {
                    self.push_recipient(&mut condition, column, recipient)
                });
            }
        }
        Ok(Self {
            narrowed_to: Some(condition),
            ..self
        })
    }

    /// Only where the server is sure to take the text as a value of the key.
    fn push_key(&self, condition: &mut Sql<'_>, key: &str) {
        let [column] = self.shape.key_columns().collect::<Vec<_>>()[..] else {
            return;
        };
        let holds_integers = column.kind == Kind::Integer || self.shape.dialect == Dialect::Sqlite;
        match key.parse::<i64>() {
            _ if column.is_text => column.bind_text(
                condition.push(" AND ").push(&column.quoted).push(" = "),
                key,
            ),
            Ok(number) if holds_integers => {
                _ = condition
                    .push(" AND ")
                    .push(&column.quoted)
                    .push(" = ")
                    .bind(number)
            }
            _ => {}
        }
    }

    /// No prefix and no dash changes the last few letters and digits.
    fn push_recipient(&self, condition: &mut Sql<'_>, column: &str, recipient: &str) {
        let Some(column) = self.shape.find(column).filter(|_| self.expansion.is_none()) else {
            return;
        };
        let characters: Vec<char> = recipient
            .chars()
            .filter(char::is_ascii_alphanumeric)
            .collect();
        let last = &characters[characters.len().saturating_sub(7)..];
        let pattern: String = last
            .iter()
            .flat_map(|character| ['%', *character])
            .chain(['%'])
            .collect();
        condition.push(&format!(
            " AND {} LIKE '{pattern}'",
            self.shape.dialect.as_text(&column.quoted)
        ));
    }
}
