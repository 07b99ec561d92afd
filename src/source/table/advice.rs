//! The indexes that a table's polls lack.

use super::clock::Time;
use super::{Table, catalogue};
use crate::config::words;
use crate::db::Dialect;
use crate::error::Result;

impl Table {
    /// For each condition that a poll can only test row by row: its setting, and a statement that mends it.
    pub fn missing_indexes(&self) -> Result<Vec<(&'static str, String)>> {
        let (settings, shape) = (&self.settings, &self.shape);
        let indexed = self
            .db
            .run(|connection| catalogue::index_heads(connection, &shape.schema, &shape.name))?;
        let marked = settings
            .mark
            .as_ref()
            .and_then(|mark| mark.entries().first())
            .map(|(column, _)| column);
        let can_use_index = self.times.send_at.as_ref().is_some_and(Time::can_use_index);
        let send_at = settings.send_at.as_ref().filter(|_| can_use_index);
        let waiting = [
            ("where", settings.filter.as_ref()),
            ("mark", marked),
            ("send_at", send_at),
        ];
        let missing = |conditions: &[(&'static str, Option<&String>)]| {
            let named =
                |text: &str| Vec::from_iter(words(text).filter_map(|word| shape.find(word)));
            let served = Vec::from_iter(
                indexed
                    .iter()
                    .flat_map(|head| named(head))
                    .map(|column| &column.name),
            );
            let used = conditions.iter().flat_map(|(setting, text)| {
                text.iter()
                    .flat_map(|text| named(text))
                    .map(move |column| (*setting, column))
            });
            let used: Vec<_> = used.collect();
            let (setting, column) = used.first().filter(|_| {
                used.iter()
                    .all(|(_, column)| !served.contains(&&column.name))
            })?;
            // SQLite takes no schema here.
            let table = if shape.dialect == Dialect::Sqlite {
                shape.dialect.quote(&shape.name)
            } else {
                shape.quoted.clone()
            };
            let name = shape
                .dialect
                .quote(&format!("{}_{}", shape.name, column.name));
            Some((
                *setting,
                format!(
                    "CREATE INDEX {name} ON {} ({}, {})",
                    table,
                    column.quoted,
                    shape.key_list()
                ),
            ))
        };
        Ok([
            missing(&waiting),
            missing(&[("urgent", settings.urgent.as_ref())]),
        ]
        .into_iter()
        .flatten()
        .collect())
    }
}
