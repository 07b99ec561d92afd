//! Many rows in few statements.

use super::connection::Connection;
use super::sql::{Sql, Value};
use super::url::Dialect;
use crate::error::Result;

/// The values of one column of a bulk insert.
pub(crate) enum Values<'a> {
    Same(Value<'a>),
    Each(Vec<Value<'a>>),
}

impl<'a> Values<'a> {
    pub fn same(value: impl Into<Value<'a>>) -> Self {
        Self::Same(value.into())
    }

    /// For a column that usually has one value.
    pub fn alike<T: Into<Value<'a>> + PartialEq>(values: impl Iterator<Item = T> + Clone) -> Self {
        match values.clone().next() {
            Some(first) if values.clone().all(|value| value == first) => Self::same(first),
            _ => Self::each(values),
        }
    }

    pub fn each<T: Into<Value<'a>>>(values: impl IntoIterator<Item = T>) -> Self {
        Self::Each(values.into_iter().map(Into::into).collect())
    }
}

/// Cuts a list for statements that bind each item by itself.
pub(crate) struct Bulk;

impl Bulk {
    /// Keeps a statement far below the limits on bound values and on packet size.
    const MOST_ITEMS: usize = 256;

    /// Pieces whose lengths are powers of two, so that few distinct statements are ever prepared.
    pub fn pieces<T>(mut items: &[T]) -> impl Iterator<Item = &[T]> {
        std::iter::from_fn(move || {
            let length = 1 << items.len().min(Self::MOST_ITEMS).checked_ilog2()?;
            items.split_off(..length)
        })
    }
}

impl<'a> Sql<'a> {
    /// An INSERT of one row.
    pub fn insert<'n>(table: &str, row: impl IntoIterator<Item = (&'n str, Value<'a>)>) -> Self {
        let (names, values): (Vec<_>, Vec<_>) = row.into_iter().unzip();
        let mut insert = Sql::raw(format!(
            "INSERT INTO {table} ({}) VALUES ",
            names.join(", ")
        ));
        insert.list(values);
        insert
    }

    /// `head IN (…)`, as often as it takes to cover `ids`.
    pub fn for_ids<T: Into<Value<'a>> + Copy>(head: &str, ids: &[T]) -> impl Iterator<Item = Self> {
        Bulk::pieces(ids).map(move |piece| {
            let mut statement = Sql::raw(head);
            statement.push(" IN ").list(piece.iter().copied());
            statement.replanned()
        })
    }
}

impl Connection {
    /// Inserts a row for each value of the [`Values::Each`] columns, which are equally long.
    pub fn insert_all(&mut self, table: &str, columns: Vec<(&str, Values<'_>)>) -> Result<()> {
        let (names, columns): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
        let head = format!("INSERT INTO {table} ({}) ", names.join(", "));
        let count = columns.iter().find_map(|column| match column {
            Values::Same(_) => None,
            Values::Each(values) => Some(values.len()),
        });
        let rows: Vec<usize> = (0..count.unwrap_or(1)).collect();
        if self.dialect() == Dialect::Postgres && rows.len() > 1 {
            return self.execute(&from_arrays(head, columns)).map(drop);
        }
        for piece in Bulk::pieces(&rows) {
            self.execute(&from_rows(&head, &columns, piece))?;
        }
        Ok(())
    }
}

fn from_arrays<'a>(head: String, columns: Vec<Values<'a>>) -> Sql<'a> {
    let mut insert = Sql::raw(head);
    for (position, column) in columns.into_iter().enumerate() {
        insert.push(if position == 0 { "SELECT " } else { ", " });
        match column {
            Values::Same(value) => insert.bind(value),
            Values::Each(values) => insert.push("unnest(").bind(Value::Array(values)).push(")"),
        };
    }
    insert
}

fn from_rows<'a>(head: &str, columns: &'a [Values<'_>], rows: &[usize]) -> Sql<'a> {
    let mut insert = Sql::raw(head);
    for &row in rows {
        let values = columns.iter().map(|column| match column {
            Values::Same(value) => value.borrowed(),
            Values::Each(values) => values[row].borrowed(),
        });
        insert
            .push(if row == rows[0] { "VALUES " } else { ", " })
            .list(values);
    }
    insert
}
