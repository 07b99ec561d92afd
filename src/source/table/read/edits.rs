//! Decides which changes to a row are edits.
//!
//! An edited row is a new message, so a change that is wrongly taken for an edit sends a row twice.

use std::collections::HashMap;

use serde_json::value::RawValue;

use crate::config::{is_word_break, words};
use crate::db::Database;
use crate::error::Result;
use crate::source::table::schema::TableSchema;

/// The words with which an expression for the current time begins.
const CLOCK_FUNCTIONS: [&str; 13] = [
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

/// What is known about the columns that change without the application's doing.
pub(crate) struct EditRules {
    /// The columns that the database sets by itself whenever a row is written.
    automatic: Vec<String>,
    /// For each generated column, the columns that it is made from.
    generated_from: HashMap<String, Vec<String>>,
    time_columns: Vec<String>,
}

impl EditRules {
    pub fn read(db: &Database, schema: &TableSchema) -> Result<Self> {
        let dialect = &schema.dialect;
        let computed = db.run(|connection| dialect.computed_columns(connection, &schema.table))?;
        let triggers = db.run(|connection| dialect.update_triggers(connection, &schema.table))?;
        let mut rules = Self {
            automatic: Vec::new(),
            generated_from: HashMap::new(),
            time_columns: Vec::new(),
        };
        for column in &schema.columns {
            if triggers
                .iter()
                .any(|trigger| sets_automatically(trigger, &column.name))
            {
                rules.automatic.push(column.name.clone());
            }
            if column.is_time() {
                rules.time_columns.push(column.name.clone());
            }
        }
        for column in computed {
            match column.expression {
                None => rules.automatic.push(column.name),
                Some(expression) => {
                    let inputs = words(&expression).filter_map(|word| schema.find(word));
                    let inputs = inputs.map(|input| input.name.clone()).collect();
                    rules.generated_from.insert(column.name, inputs);
                }
            }
        }
        Ok(rules)
    }

    /// Returns whether the `current` payload of a row has the content that was read. Adding or
    /// dropping a column is no edit, and nor is a change to the columns that other jobs mark.
    pub fn is_unedited(&self, as_read: &str, current: &str, marked_by_others: &[String]) -> bool {
        if as_read == current {
            return true;
        }
        let parse = |json| serde_json::from_str::<HashMap<String, &RawValue>>(json);
        let (Ok(as_read), Ok(current)) = (parse(as_read), parse(current)) else {
            return false;
        };
        let has_changed = |name: &String| match (as_read.get(name), current.get(name)) {
            (Some(before), Some(after)) => before.get() != after.get(),
            _ => false,
        };
        // A trigger that this user cannot see may have stored the time of another job's mark.
        let was_marked = marked_by_others.iter().any(has_changed);
        let may_change = |name: &String| {
            self.automatic.contains(name)
                || marked_by_others.contains(name)
                || (was_marked && self.time_columns.contains(name))
        };
        let input_may_change = |name: &String| {
            self.generated_from
                .get(name)
                .is_some_and(|inputs| inputs.iter().any(may_change))
        };
        as_read
            .keys()
            .all(|name| !has_changed(name) || may_change(name) || input_may_change(name))
    }
}

/// Returns whether a trigger's source sets `column` to the current time, or counts it up.
///
/// Other assignments do not count: a column that a trigger only tidies is still the application's.
fn sets_automatically(trigger: &str, column: &str) -> bool {
    let trigger = trigger.to_lowercase();
    let column = column.to_lowercase();
    // PostgreSQL's extension `moddatetime` is written in C, and takes the column as its argument.
    if trigger.contains(&format!("moddatetime('{column}')")) {
        return true;
    }
    let sides: Vec<&str> = trigger.split('=').collect();
    sides.windows(2).any(|pair| {
        let value = pair[1].trim_start_matches(is_word_break);
        assigns_to(pair[0], &column) && (reads_clock(value) || counts_up(value, &column))
    })
}

/// Returns whether the text before an `=` makes it an assignment to `column`, and not a comparison
/// such as `>=`.
fn assigns_to(before: &str, column: &str) -> bool {
    !before.ends_with(['<', '>', '!']) && words(before).last() == Some(column)
}

fn reads_clock(value: &str) -> bool {
    words(value)
        .next()
        .is_some_and(|word| CLOCK_FUNCTIONS.contains(&word))
}

/// Returns whether `value` begins by adding something to `column`, as `old.version + 1` does.
fn counts_up(value: &str, column: &str) -> bool {
    let unqualified = value
        .strip_prefix("old.")
        .or(value.strip_prefix("new."))
        .unwrap_or(value);
    match unqualified
        .trim_start_matches(['"', '`'])
        .strip_prefix(column)
    {
        Some(rest) => rest.trim_start_matches(['"', '`', ' ']).starts_with('+'),
        None => false,
    }
}
