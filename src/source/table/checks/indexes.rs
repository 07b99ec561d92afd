//! Finds the indexes that a table's polls lack.

use crate::config::{SourceSettings, words};
use crate::db::Database;
use crate::error::Result;
use crate::source::table::column::Column;
use crate::source::table::schema::TableSchema;
use crate::source::table::times::RowTimes;

pub(crate) struct MissingIndex {
    /// The setting whose condition the index would serve.
    pub setting: &'static str,
    /// The statement that creates the index.
    pub statement: String,
}

/// A column that a poll tests, with the setting that names it.
struct TestedColumn<'a> {
    setting: &'static str,
    column: &'a Column,
}

/// Returns an index for the poll of the waiting rows, and one for that of the urgent rows, unless
/// some index starts with a column that the poll tests.
pub(crate) fn find_missing(
    db: &Database,
    schema: &TableSchema,
    settings: &SourceSettings,
    times: &RowTimes,
) -> Result<Vec<MissingIndex>> {
    let prefixes = db.run(|connection| schema.dialect.index_prefixes(connection, &schema.table))?;
    let is_indexed = |column: &Column| {
        let mut indexed = prefixes
            .iter()
            .flat_map(|prefix| words(prefix))
            .filter_map(|word| schema.find(word));
        indexed.any(|indexed| indexed.name == column.name)
    };

    let mut waiting = tested_columns(schema, "where", settings.filter.as_deref());
    waiting.extend(tested_columns(
        schema,
        "mark",
        settings.marked_columns().next(),
    ));
    if times
        .send_at
        .as_ref()
        .is_some_and(|time| time.can_use_index())
    {
        waiting.extend(tested_columns(
            schema,
            "send_at",
            settings.send_at.as_deref(),
        ));
    }
    let urgent = tested_columns(schema, "urgent", settings.urgent.as_deref());

    let mut missing = Vec::new();
    for poll in [waiting, urgent] {
        if let Some(first) = poll.first()
            && !poll.iter().any(|tested| is_indexed(tested.column))
        {
            let name = schema
                .dialect
                .quote(&format!("{}_{}", schema.table.name, first.column.name));
            let columns = format!("{}, {}", first.column.quoted, schema.key.column_list());
            missing.push(MissingIndex {
                setting: first.setting,
                statement: schema.dialect.create_index(&name, &schema.table, &columns),
            });
        }
    }
    Ok(missing)
}

/// Returns the columns that the `sql` of a setting names.
fn tested_columns<'a>(
    schema: &'a TableSchema,
    setting: &'static str,
    sql: Option<&str>,
) -> Vec<TestedColumn<'a>> {
    words(sql.unwrap_or_default())
        .filter_map(|word| schema.find(word))
        .map(|column| TestedColumn { setting, column })
        .collect()
}
