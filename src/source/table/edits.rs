//! Which changes to a row are edits. An edited row is a new message, so a false edit sends a row twice.

use std::collections::HashMap;

use serde_json::value::RawValue;

use super::catalogue;
use super::catalogue::Computed;
use super::domain::Domain;
use super::schema::TableSchema;
use crate::config::{is_word_break, words};
use crate::db::Database;
use crate::error::Result;

/// How an expression for the current time begins.
const CLOCKS: [&str; 13] = [
    "now",
    "current_timestamp",
    "localtimestamp",
    "clock_timestamp",
    "statement_timestamp",
    "transaction_timestamp",
    "sysdate",
    "utc_timestamp",
    "unix_timestamp",
    "datetime",
    "strftime",
    "unixepoch",
    "julianday",
];

pub(super) struct Edits {
    /// The columns that the database sets by itself whenever a row is written.
    automatic: Vec<String>,
    /// Each generated column, with the shown columns that it is made from.
    generated: Vec<(String, Vec<String>)>,
    times: Vec<String>,
}

impl Edits {
    pub fn read(db: &Database, shape: &TableSchema) -> Result<Self> {
        let (schema, name) = (&shape.schema, &shape.name);
        let (computed, triggers) = db.run(|connection| {
            Ok((
                catalogue::computed(connection, schema, name)?,
                catalogue::update_triggers(connection, schema, name)?,
            ))
        })?;
        let is_stamped = |column: &&str| triggers.iter().any(|trigger| stamps(trigger, column));
        let is_time = |name: &&str| {
            shape
                .find(name)
                .is_some_and(|column| column.domain == Domain::Time)
        };
        let mut edits = Self {
            automatic: shape
                .names()
                .filter(is_stamped)
                .map(str::to_owned)
                .collect(),
            generated: Vec::new(),
            times: shape.names().filter(is_time).map(str::to_owned).collect(),
        };
        for Computed { column, expression } in computed {
            match expression {
                None => edits.automatic.push(column),
                Some(expression) => {
                    let inputs = words(&expression).filter_map(|word| shape.find(word));
                    edits
                        .generated
                        .push((column, inputs.map(|input| input.name.clone()).collect()));
                }
            }
        }
        Ok(edits)
    }

    /// Whether a row still has the content that was read. Adding or dropping a column is no edit, and
    /// nor is a change to `marked_by_others`, the columns that other jobs mark.
    pub fn same_content(&self, read: &str, now: &str, marked_by_others: &[String]) -> bool {
        if read == now {
            return true;
        }
        let columns = |json| serde_json::from_str::<HashMap<String, &RawValue>>(json).ok();
        let Some((read, now)) = columns(read).zip(columns(now)) else {
            return false;
        };
        let has_changed = |name: &String| {
            read.get(name)
                .zip(now.get(name))
                .is_some_and(|(read, now)| read.get() != now.get())
        };
        // A trigger that this user cannot see may have stamped the time of the other job's mark.
        let was_marked = marked_by_others.iter().any(has_changed);
        let is_excused = |name: &String| {
            self.automatic.contains(name)
                || marked_by_others.contains(name)
                || was_marked && self.times.contains(name)
        };
        let follows_excused = |name: &String| {
            self.generated
                .iter()
                .any(|(column, inputs)| column == name && inputs.iter().any(is_excused))
        };
        read.keys()
            .all(|name| !has_changed(name) || is_excused(name) || follows_excused(name))
    }
}

/// Whether a trigger's source sets `column` to the current time, or counts it up.
///
/// Other assignments do not count: a column that a trigger only tidies is still the application's.
fn stamps(trigger: &str, column: &str) -> bool {
    let (trigger, column) = (trigger.to_lowercase(), column.to_lowercase());
    let sides: Vec<&str> = trigger.split('=').collect();
    let is_stamp = |sides: &[&str]| {
        let value = sides[1].trim_start_matches(is_word_break);
        let rest = value
            .strip_prefix("old.")
            .or_else(|| value.strip_prefix("new."))
            .unwrap_or(value);
        let counts = rest.trim_start_matches(['"', '`']).strip_prefix(&column);
        let reads_clock = words(value)
            .next()
            .is_some_and(|word| CLOCKS.contains(&word));
        // `>=` and `<=` are comparisons.
        !sides[0].ends_with(['<', '>', '!'])
            && words(sides[0]).last() == Some(&column)
            && (reads_clock
                || counts
                    .is_some_and(|rest| rest.trim_start_matches(['"', '`', ' ']).starts_with('+')))
    };
    // PostgreSQL's extension `moddatetime` is written in C, and takes the column as its argument.
    sides.windows(2).any(is_stamp) || trigger.contains(&format!("moddatetime('{column}')"))
}
