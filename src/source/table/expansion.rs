//! `select` and `recipients`: the messages of a row, where it is not simply its own.
//!
//! The table's row stays the unit that is held, compared and removed. So a change in a joined
//! table never makes a row that was sent look new.

use std::collections::HashMap;

use indexmap::IndexMap;
use serde_json::value::RawValue;
use uuid::Uuid;

use super::enclosed;
use super::shape::{Column, Shape};
use super::statement::Statement;
use crate::config::{Place, SourceSettings};
use crate::db::{Connection, Database, Sql};
use crate::error::{Error, Result};
use crate::message::{Key, Row};

/// A row with more messages, or more bytes of them, is rejected.
const MOST_MESSAGES: usize = 10_000;
const MOST_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(super) struct Expansion {
    /// The query, as a table of its own with the source's key.
    select: Option<Shape>,
    recipients: Option<(Statement, Shape)>,
}

impl Expansion {
    pub fn open(db: &Database, table: &Shape, settings: &SourceSettings, place: &Place) -> Result<Self> {
        let mut expansion = Self::default();
        let describe = |key: &str, query: &Sql<'_>| {
            let shape = db.run(|connection| table.of_query(connection, query));
            shape.map_err(|error| {
                error.caused_by_setting(
                    &place.child(key),
                    "It must be one SELECT, with a different name for each column",
                )
            })
        };
        if let Some(select) = &settings.select {
            let mut shape = describe("select", &Sql::raw(enclosed(select)))?;
            shape.quoted = format!("{} pitcher_query", enclosed(select));
            for column in table.key_columns() {
                let missing = |_| {
                    place
                        .child("select")
                        .error(format!("it must also give the table's key `{}`", column.name))
                };
                shape.key.push(shape.position(&column.name, place).map_err(missing)?);
            }
            expansion.select = Some(shape);
        }
        if let Some(text) = &settings.recipients {
            let statement = Statement::parse(text, &expansion.columns(table), &[])
                .map_err(|cause| place.child("recipients").error(cause))?;
            let query =
                statement.bound(db.dialect(), &statement.variables.over("{}", Uuid::nil()), str::to_owned);
            let shape = describe("recipients", Sql::raw("(").append(&query).push(")"))?;
            expansion.recipients = Some((statement, shape));
        }
        Ok(expansion)
    }

    pub fn is_none(&self) -> bool {
        self.select.is_none() && self.recipients.is_none()
    }

    /// The columns of a message.
    pub fn columns<'a>(&'a self, table: &'a Shape) -> Vec<&'a Column> {
        let shapes = [self.select.as_ref().unwrap_or(table)]
            .into_iter()
            .chain(self.recipients.as_ref().map(|(_, shape)| shape));
        shapes.flat_map(|shape| &shape.columns).filter(|column| !column.hidden).collect()
    }

    /// The condition that `select` gives something for a row.
    pub fn condition(&self, table: &Shape) -> Option<String> {
        let select = self.select.as_ref()?;
        let same = |(inner, outer): (&Column, &Column)| {
            format!("pitcher_query.{} = {}.{}", inner.quoted, table.quoted, outer.quoted)
        };
        let same: Vec<_> = select.key_columns().zip(table.key_columns()).map(same).collect();
        Some(format!("EXISTS (SELECT 1 FROM {} WHERE {})", select.quoted, same.join(" AND ")))
    }

    pub fn expand(
        &self,
        connection: &mut Connection,
        rows: &mut [Row],
        bytes: usize,
    ) -> Result<Vec<Vec<Box<str>>>> {
        let (mut all, mut size) = (Vec::new(), 0);
        for rows in rows.chunks_mut(256) {
            let mut selected = self.selected(connection, rows)?;
            for row in rows {
                let bases = selected.as_mut().map(|selected| selected.remove(&row.key).unwrap_or_default());
                let mut payloads = Payloads::default();
                for base in bases.unwrap_or_else(|| vec![Row::new(row.key.clone(), row.payload.clone())]) {
                    row.defect = row.defect.take().or(base.defect);
                    match self.add_recipients(connection, base.payload, &mut payloads) {
                        // A value that the query cannot take is this row's fault.
                        Err(Error::Failed(cause)) if is_about_a_value(&cause) => {
                            payloads.defect = Some(cause.into())
                        }
                        other => other?,
                    }
                }
                // A row that left the query since it was read is not waiting after all.
                let has_left = self.recipients.is_none() && payloads.all.is_empty();
                let nobody = (payloads.all.is_empty() && !has_left).then(|| "it has no recipient".into());
                row.defect = row.defect.take().or(payloads.defect).or(nobody);
                size += payloads.bytes;
                all.push(payloads.all);
                if size >= bytes {
                    return Ok(all);
                }
            }
        }
        Ok(all)
    }

    fn selected(&self, connection: &mut Connection, rows: &[Row]) -> Result<Option<HashMap<Key, Vec<Row>>>> {
        let Some(select) = &self.select else { return Ok(None) };
        let (mut found, mut buffer) = (HashMap::<Key, Vec<Row>>::new(), Vec::new());
        let keys: Vec<&Key> = rows.iter().map(|row| &row.key).collect();
        for query in select.select_by_keys(&keys, &Sql::raw("1 = 1"), false) {
            connection.each(&query, |record| {
                let row = select.row_of(select.key_of(record), record, &mut buffer);
                let same = found.entry(row.key.clone()).or_default();
                same.extend((same.len() <= MOST_MESSAGES).then_some(row));
            })?;
        }
        Ok(Some(found))
    }

    fn add_recipients(
        &self,
        connection: &mut Connection,
        base: Box<str>,
        payloads: &mut Payloads,
    ) -> Result<()> {
        let Some((statement, shape)) = &self.recipients else {
            payloads.push(base);
            return Ok(());
        };
        let inner =
            statement.bound(shape.dialect, &statement.variables.over(&base, Uuid::nil()), str::to_owned);
        let mut query = Sql::raw(format!("{} FROM (", shape.select_list("")));
        query.append(&inner).push(&format!(") pitcher_query LIMIT {}", MOST_MESSAGES + 1));
        let mut buffer = Vec::new();
        connection.each(&query, |record| {
            let recipient = shape.row_of(shape.key_of(record), record, &mut buffer);
            payloads.defect = payloads.defect.take().or(recipient.defect);
            payloads.push(merged(&base, &recipient.payload));
        })
    }
}

/// Any other failure, such as a missing table, is not a reason to reject rows.
fn is_about_a_value(cause: &str) -> bool {
    ["invalid input", "out of range", "division by zero", "Illegal mix of collations"]
        .iter()
        .any(|text| cause.contains(text))
}

#[derive(Default)]
struct Payloads {
    all: Vec<Box<str>>,
    bytes: usize,
    defect: Option<Box<str>>,
}

impl Payloads {
    fn push(&mut self, payload: Box<str>) {
        if self.all.len() >= MOST_MESSAGES || self.bytes > MOST_BYTES {
            self.defect = Some("it makes more than 10,000 messages, or more than 8 MiB of them".into());
        } else {
            self.bytes += payload.len();
            self.all.push(payload);
        }
    }
}

/// The recipient's columns win over the row's.
fn merged(row: &str, recipient: &str) -> Box<str> {
    let columns = |json| serde_json::from_str::<IndexMap<String, &RawValue>>(json).unwrap_or_default();
    let mut all = columns(row);
    all.extend(columns(recipient));
    serde_json::to_string(&all).expect("plain data").into()
}
