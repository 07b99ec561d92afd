//! Keeps the content of a row that is too large out of every poll.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::message::Key;
use crate::source::table::column::LARGEST_ROW;
use crate::source::table::schema::TableSchema;

/// The query leaves a large cell out if its group of this many columns is too large in total. Each
/// cell repeats its group's sum, so one group of all columns would make the query's length grow
/// with the square of their number.
const COLUMNS_PER_GROUP: usize = 8;
/// MySQL and SQLite go through the whole of a large row just to measure it or to get past it. So a
/// row that is too large is not looked at again for this long.
const MEASURE_AGAIN_AFTER: Duration = Duration::from_secs(10);

pub(crate) struct OversizeRows {
    /// An expression for each column, which gives NULL for a large cell of a row that is too large.
    pub cells: Vec<String>,
    /// The condition that a row is too large, or `None` if the columns' types rule that out.
    pub condition: Option<String>,
    known: Mutex<HashMap<Key, OversizeRow>>,
}

#[derive(Clone)]
pub(super) struct OversizeRow {
    /// What to tell the user.
    pub warning: String,
    measured_at: Instant,
}

impl OversizeRows {
    pub fn new(schema: &TableSchema) -> Self {
        let mut cells = Vec::new();
        let mut sizes = Vec::new();
        for (position, column) in schema.columns.iter().enumerate() {
            cells.push(column.read_expression.clone());
            if let Some(size) = &column.size_expression
                && !column.hidden
                && !schema.key.positions.contains(&position)
            {
                sizes.push((position, format!("COALESCE({size}, 0)")));
            }
        }
        let mut totals = Vec::new();
        for group in sizes.chunks(COLUMNS_PER_GROUP) {
            let terms: Vec<&str> = group.iter().map(|(_, size)| size.as_str()).collect();
            let total = terms.join(" + ");
            for (position, size) in group {
                // The first test is true for a usual cell, so the database need not work out the
                // sum.
                cells[*position] = format!(
                    "CASE WHEN {size} <= {} OR {total} <= {LARGEST_ROW} THEN {} END",
                    LARGEST_ROW / COLUMNS_PER_GROUP,
                    cells[*position]
                );
            }
            totals.push(format!("({total})"));
        }
        Self {
            cells,
            condition: (!totals.is_empty())
                .then(|| format!("{} > {LARGEST_ROW}", totals.join(" + "))),
            known: Mutex::default(),
        }
    }

    pub(super) fn remember(&self, key: Key, warning: String) {
        let measured_at = Instant::now();
        self.known.lock().insert(
            key,
            OversizeRow {
                warning,
                measured_at,
            },
        );
    }

    /// Returns the rows that were lately found too large.
    pub(super) fn known(&self) -> HashMap<Key, OversizeRow> {
        let mut known = self.known.lock();
        known.retain(|_, row| row.measured_at.elapsed() < MEASURE_AGAIN_AFTER);
        known.clone()
    }
}
