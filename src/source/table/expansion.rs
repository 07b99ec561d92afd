//! `select` and `recipients`: the messages of a row, where it is not simply its own.
//!
//! The table's row stays the unit that is held, compared and removed. So a change in a joined
//! table never makes a row that was sent look new.

use std::collections::HashMap;

use indexmap::IndexMap;
use serde_json::value::RawValue;
use uuid::Uuid;

use super::enclosed;
use super::schema::{Column, TableSchema};
use super::statement::Statement;
use crate::config::{ConfigLocation, SourceSettings};
use crate::db::{BAD_VALUE, Bulk, Connection, Database, Sql};
use crate::error::{Error, Result};
use crate::message::{Key, Row};

/// A row with more messages, or more bytes of them, is rejected.
const MOST_MESSAGES: usize = 10_000;
const MOST_BYTES: usize = 8 << 20;
const TOO_MANY: &str = "it makes more than 10,000 messages, or more than 8 MiB of them";

/// Why a row cannot be sent.
type Defect = Box<str>;

#[derive(Default)]
pub(super) struct Expansion {
    /// The query, as a table of its own with the source's key.
    select: Option<TableSchema>,
    recipients: Option<(Statement, TableSchema)>,
}

impl Expansion {
    pub fn open(
        db: &Database,
        table: &TableSchema,
        settings: &SourceSettings,
        location: &ConfigLocation,
    ) -> Result<Self> {
        let mut expansion = Self::default();
        let describe = |key: &str, query: &Sql<'_>| {
            let shape = db.run(|connection| table.of_query(connection, query));
            shape.map_err(|error| {
                error.caused_by_setting(
                    &location.child(key),
                    "It must be one SELECT, with a different name for each column",
                )
            })
        };
        if let Some(select) = &settings.select {
            let mut shape = describe("select", &Sql::raw(enclosed(select)))?;
            shape.quoted = format!("{} pitcher_query", enclosed(select));
            for column in table.key_columns() {
                let missing = |_| {
                    location.child("select").error(format!(
                        "it must also give the table's key `{}`",
                        column.name
                    ))
                };
                shape
                    .key
                    .push(shape.position(&column.name, location).map_err(missing)?);
            }
            expansion.select = Some(shape);
        }
        if let Some(text) = &settings.recipients {
            let statement = Statement::parse(text, &expansion.columns(table), &[])
                .map_err(|cause| location.child("recipients").error(cause))?;
            let query = statement.bound(db.dialect(), &statement.variables.over("{}", Uuid::nil()));
            let shape = describe("recipients", Sql::raw("(").append(&query).push(")"))?;
            expansion.recipients = Some((statement, shape));
        }
        Ok(expansion)
    }

    pub fn is_none(&self) -> bool {
        self.select.is_none() && self.recipients.is_none()
    }

    /// The columns of a message.
    pub fn columns<'a>(&'a self, table: &'a TableSchema) -> Vec<&'a Column> {
        let shapes = [self.select.as_ref().unwrap_or(table)]
            .into_iter()
            .chain(self.recipients.as_ref().map(|(_, shape)| shape));
        shapes
            .flat_map(|shape| &shape.columns)
            .filter(|column| !column.hidden)
            .collect()
    }

    /// The condition that `select` gives something for a row.
    pub fn condition(&self, table: &TableSchema) -> Option<String> {
        let select = self.select.as_ref()?;
        let same = |(inner, outer): (&Column, &Column)| {
            format!(
                "pitcher_query.{} = {}.{}",
                inner.quoted, table.quoted, outer.quoted
            )
        };
        let same: Vec<_> = select
            .key_columns()
            .zip(table.key_columns())
            .map(same)
            .collect();
        Some(format!(
            "EXISTS (SELECT 1 FROM {} WHERE {})",
            select.quoted,
            same.join(" AND ")
        ))
    }

    pub fn expand(
        &self,
        connection: &mut Connection,
        rows: &mut [Row],
        bytes: usize,
    ) -> Result<Vec<Vec<Box<str>>>> {
        let (mut all, mut size) = (Vec::new(), 0);
        for rows in rows.chunks_mut(256) {
            // Where one query for all of them will not do, one for each finds the culprit.
            let mut together = self.selected(connection, rows)?.ok();
            let mut recipients = match &together {
                Some(bases) => self.recipients_of_all(
                    connection,
                    rows.iter().filter_map(|row| bases.get(&row.key)).flatten(),
                )?,
                None => HashMap::new(),
            };
            for row in rows {
                let selected = match &mut together {
                    Some(together) => Ok(together.remove(&row.key)),
                    None => self
                        .selected(connection, std::slice::from_ref(row))?
                        .map(|mut alone| alone.remove(&row.key)),
                };
                let mut payloads = Payloads {
                    row_size: row.payload.len(),
                    defect: selected.as_ref().err().cloned(),
                    ..Payloads::default()
                };
                for base in selected.ok().flatten().unwrap_or_default() {
                    let added = fault_of_row(self.add_recipients(
                        connection,
                        base.payload,
                        &mut recipients,
                        &mut payloads,
                    ))?;
                    payloads.defect = payloads.defect.or(base.defect).or(added.err());
                }
                // A row that left the query since it was read is not waiting after all.
                let has_left = self.recipients.is_none() && payloads.all.is_empty();
                let nobody =
                    (payloads.all.is_empty() && !has_left).then(|| "it has no recipient".into());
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

    /// What `select` gives for each of `rows`, or the rows themselves if there is no such query.
    fn selected(
        &self,
        connection: &mut Connection,
        rows: &[Row],
    ) -> Result<Result<HashMap<Key, Vec<Row>>, Defect>> {
        let Some(select) = &self.select else {
            return Ok(Ok(rows
                .iter()
                .map(|row| (row.key.clone(), vec![row.clone()]))
                .collect()));
        };
        let (mut found, mut buffer, mut bytes) = (HashMap::<Key, Vec<Row>>::new(), Vec::new(), 0);
        let keys: Vec<&Key> = rows.iter().map(|row| &row.key).collect();
        let read = select
            .select_by_keys(&keys, &Sql::raw("1 = 1"), false)
            .iter()
            .try_for_each(|query| {
                connection.each(query, |record| {
                    if bytes <= MOST_BYTES {
                        let row = select.row_of(select.key_of(record), record, &mut buffer);
                        bytes += row.payload.len();
                        found.entry(row.key.clone()).or_default().push(row);
                    }
                })
            });
        Ok(fault_of_row(read)?.and_then(|()| {
            if bytes > MOST_BYTES {
                Err(TOO_MANY.into())
            } else {
                Ok(found)
            }
        }))
    }

    /// The recipients of many payloads, in few round trips. It leaves out those that it is safer to ask for
    /// alone: from a fault or a great many recipients on, and where a NULL would make a new statement.
    fn recipients_of_all<'r>(
        &self,
        connection: &mut Connection,
        bases: impl Iterator<Item = &'r Row>,
    ) -> Result<HashMap<Box<str>, Vec<Row>>> {
        let mut all = HashMap::new();
        let Some((_, shape)) = &self.recipients else {
            return Ok(all);
        };
        let queries =
            bases.filter_map(|base| Some((&base.payload, self.recipients_query(&base.payload)?)));
        let (queries, mut buffer, mut bytes) = (
            Vec::from_iter(queries.filter(|(_, query)| !query.binds_null())),
            Vec::new(),
            0,
        );
        for piece in queries.chunks(32).flat_map(Bulk::pieces) {
            let (mut union, mut found) = (Sql::default(), vec![Vec::new(); piece.len()]);
            for (location, (_, query)) in piece.iter().enumerate() {
                union
                    .push(if location == 0 { "" } else { " UNION ALL " })
                    .push(&shape.select_list(&format!(", {location}")))
                    .append(query);
            }
            let read = connection.each(union.push(&format!(" LIMIT {MOST_MESSAGES}")), |record| {
                if bytes <= MOST_BYTES {
                    let recipient = shape.row_of(shape.key_of(record), record, &mut buffer);
                    bytes += recipient.payload.len();
                    found[record.int(shape.width()).unwrap_or_default() as usize].push(recipient);
                }
            });
            if fault_of_row(read)?.is_err()
                || bytes > MOST_BYTES
                || found.iter().map(Vec::len).sum::<usize>() == MOST_MESSAGES
            {
                break;
            }
            all.extend(piece.iter().map(|(base, _)| (*base).clone()).zip(found));
        }
        Ok(all)
    }

    /// From `FROM` on.
    fn recipients_query(&self, base: &str) -> Option<Sql<'static>> {
        let (statement, shape) = self.recipients.as_ref()?;
        let mut query = Sql::raw(" FROM (");
        query
            .append(&statement.bound(shape.dialect, &statement.variables.over(base, Uuid::nil())))
            .push(") pitcher_query");
        Some(query)
    }

    fn add_recipients(
        &self,
        connection: &mut Connection,
        base: Box<str>,
        known: &mut HashMap<Box<str>, Vec<Row>>,
        payloads: &mut Payloads,
    ) -> Result<()> {
        let Some((_, shape)) = &self.recipients else {
            payloads.push(base);
            return Ok(());
        };
        let mut add = |recipient: Row| {
            payloads.defect = payloads.defect.take().or(recipient.defect);
            payloads.push(merged(&base, &recipient.payload));
        };
        if let Some(recipients) = known.remove(&base) {
            recipients.into_iter().for_each(add);
            return Ok(());
        }
        let (mut query, mut buffer) = (Sql::raw(shape.select_list("")), Vec::new());
        query
            .append(&self.recipients_query(&base).unwrap_or_default())
            .push(&format!(" LIMIT {}", MOST_MESSAGES + 1));
        connection.each(&query, |record| {
            add(shape.row_of(shape.key_of(record), record, &mut buffer))
        })
    }
}

/// Sets a value that a query cannot take apart from other failures, which are no reason to reject a row.
fn fault_of_row(result: Result<()>) -> Result<Result<(), Defect>> {
    match result {
        Err(Error::Failed(cause)) if cause.starts_with(BAD_VALUE) => Ok(Err(cause.into())),
        other => other.map(Ok),
    }
}

#[derive(Default)]
struct Payloads {
    all: Vec<Box<str>>,
    /// Each message carries its row.
    row_size: usize,
    bytes: usize,
    defect: Option<Defect>,
}

impl Payloads {
    fn push(&mut self, payload: Box<str>) {
        if self.all.len() >= MOST_MESSAGES || self.bytes > MOST_BYTES {
            self.defect = Some(TOO_MANY.into());
        } else {
            self.bytes += self.row_size + payload.len();
            self.all.push(payload);
        }
    }
}

/// The recipient's columns win over the row's.
fn merged(row: &str, recipient: &str) -> Box<str> {
    let columns =
        |json| serde_json::from_str::<IndexMap<String, &RawValue>>(json).unwrap_or_default();
    let mut all = columns(row);
    all.extend(columns(recipient));
    serde_json::to_string(&all).expect("plain data").into()
}
