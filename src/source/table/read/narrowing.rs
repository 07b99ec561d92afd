//! The conditions with which an operator searches a table.

use crate::db::Sql;
use crate::source::table::column::CellFormat;
use crate::source::table::schema::TableSchema;

/// How many of a recipient's last letters and digits a search compares. No prefix, such as a
/// country code, reaches this far from the end.
const COMPARED_CHARACTERS: usize = 7;

/// The rows that an operator asks for.
pub(crate) enum Narrowing<'a> {
    /// Exactly the rows for which this SQL is true.
    Where(&'a str),
    /// At least the rows that have this key and this recipient. The caller drops the others.
    Search {
        key: Option<&'a str>,
        /// The name of a column, and the recipient that it contains in any spelling.
        recipient: Option<(&'a str, &'a str)>,
    },
}

/// Appends the condition for the row that has `key`, but only if the database is sure to take that
/// text as a value of the key. Otherwise the query would fail.
pub(crate) fn narrow_to_key(condition: &mut Sql<'_>, schema: &TableSchema, key: &str) {
    let [column] = schema.key.columns.as_slice() else {
        return;
    };
    if column.is_text() {
        condition.push(" AND ").push(&column.quoted).push(" = ");
        column.bind_text(condition, key);
    } else if let Ok(number) = key.parse::<i64>()
        && (column.format == CellFormat::Integer || column.takes_any_type)
    {
        condition
            .push(" AND ")
            .push(&column.quoted)
            .push(" = ")
            .bind(number);
    }
}

/// Appends the condition that `column` has the last letters and digits of `recipient`, with
/// anything between them, such as dashes.
pub(crate) fn narrow_to_recipient(
    condition: &mut Sql<'_>,
    schema: &TableSchema,
    column: &str,
    recipient: &str,
) {
    let Some(column) = schema.find(column) else {
        return;
    };
    let characters: Vec<char> = recipient
        .chars()
        .filter(char::is_ascii_alphanumeric)
        .collect();
    let mut pattern = "%".to_owned();
    for character in &characters[characters.len().saturating_sub(COMPARED_CHARACTERS)..] {
        pattern.push(*character);
        pattern.push('%');
    }
    let text = schema.dialect.as_text(&column.quoted);
    condition.push(&format!(" AND {text} LIKE '{pattern}'"));
}
