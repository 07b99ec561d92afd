//! Runs `select` and then `recipients` for the rows that were read.

use std::collections::HashMap;

use uuid::Uuid;

use super::payloads::{Payloads, QueryFailure};
use super::recipients::{PrefetchedRecipients, RecipientsQuery};
use super::select::SelectQuery;
use crate::config::{ConfigLocation, SourceSettings};
use crate::db::{Connection, Database, Sql};
use crate::error::Result;
use crate::message::{Key, Row};
use crate::source::table::column::Column;
use crate::source::table::schema::TableSchema;
use crate::source::table::user_sql::{UserStatement, enclosed};

/// The queries run for this many rows at a time.
const ROWS_PER_BATCH: usize = 256;

#[derive(Default)]
pub(crate) struct FanOut {
    select: Option<SelectQuery>,
    recipients: Option<RecipientsQuery>,
}

impl FanOut {
    /// Has the database describe the queries that `settings` have, and fails if one is wrong.
    pub fn open(
        db: &Database,
        table: &TableSchema,
        settings: &SourceSettings,
        location: &ConfigLocation,
    ) -> Result<Self> {
        let describe = |query: &Sql<'_>, location: &ConfigLocation| {
            let hint = "It must be one SELECT, with a different name for each column";
            db.run(|connection| table.of_query(connection, query))
                .map_err(|error| error.caused_by_setting(location, hint))
        };
        let mut fan_out = Self::default();
        if let Some(text) = &settings.select {
            let location = location.child("select");
            let schema = describe(&Sql::raw(enclosed(text)), &location)?;
            fan_out.select = Some(SelectQuery::new(text, schema, table, &location)?);
        }
        if let Some(text) = &settings.recipients {
            let location = location.child("recipients");
            let statement = UserStatement::parse(text, &fan_out.message_columns(table), &[])
                .map_err(|cause| location.error(cause))?;
            let query = statement.bind(
                &*table.dialect,
                &statement.variables.over("{}", Uuid::nil()),
            );
            let schema = describe(Sql::raw("(").append(&query).push(")"), &location)?;
            fan_out.recipients = Some(RecipientsQuery { statement, schema });
        }
        Ok(fan_out)
    }

    /// Returns whether the source has either query. If not, each row is its own message.
    pub fn is_used(&self) -> bool {
        self.select.is_some() || self.recipients.is_some()
    }

    /// Returns the columns of a message. Where two have the same name, the later one counts.
    pub fn message_columns<'a>(&'a self, table: &'a TableSchema) -> Vec<&'a Column> {
        let mut columns: Vec<&Column> = match &self.select {
            Some(select) => select.schema.columns.iter().collect(),
            None => table.columns.iter().collect(),
        };
        if let Some(recipients) = &self.recipients {
            columns.extend(&recipients.schema.columns);
        }
        columns.retain(|column| !column.hidden);
        columns
    }

    /// Returns the condition that `select` gives something for a row of `table`, if it is set.
    pub fn is_selected(&self, table: &TableSchema) -> Option<String> {
        self.select.as_ref().map(|select| select.is_selected(table))
    }

    /// Returns the payloads of the messages of each row, and sets the defect of a row that cannot
    /// be sent. It stops early once the payloads add up to `most_bytes`.
    pub fn expand(
        &self,
        connection: &mut Connection,
        rows: &mut [Row],
        most_bytes: usize,
    ) -> Result<Vec<Vec<Box<str>>>> {
        let mut payloads_by_row = Vec::new();
        let mut bytes = 0;
        for batch in rows.chunks_mut(ROWS_PER_BATCH) {
            let mut bases_of_batch = match self.bases(connection, batch) {
                Ok(bases) => Some(bases),
                // Some row spoils the query for all of them. A query for each will show which.
                Err(QueryFailure::BadRow(_)) => None,
                Err(QueryFailure::Other(error)) => return Err(error),
            };
            let mut prefetched = PrefetchedRecipients::new();
            if let (Some(recipients), Some(bases)) = (&self.recipients, &bases_of_batch) {
                let in_order = batch.iter().filter_map(|row| bases.get(&row.key)).flatten();
                prefetched =
                    recipients.prefetch(connection, in_order.map(|base| &*base.payload))?;
            }
            for row in batch {
                let mut payloads = Payloads::new(row.payload.len());
                let bases = match &mut bases_of_batch {
                    Some(bases) => bases.remove(&row.key),
                    None => match self.bases(connection, std::slice::from_ref(row)) {
                        Ok(mut bases) => bases.remove(&row.key),
                        Err(failure) => {
                            payloads.note_defect(Some(failure.into_defect()?));
                            None
                        }
                    },
                };
                for base in bases.unwrap_or_default() {
                    self.add_messages(connection, base, &mut prefetched, &mut payloads)?;
                }
                // Without `recipients`, a row has no message only if it left `select` after it was
                // read. Then it is not waiting after all, which is no defect.
                if payloads.all.is_empty() && self.recipients.is_some() {
                    payloads.note_defect(Some("it has no recipient".into()));
                }
                row.defect = row.defect.take().or(payloads.defect);
                bytes += payloads.bytes;
                payloads_by_row.push(payloads.all);
                if bytes >= most_bytes {
                    return Ok(payloads_by_row);
                }
            }
        }
        Ok(payloads_by_row)
    }

    /// Returns what `select` gives for each of `rows`, or the rows themselves if it is not set.
    fn bases(
        &self,
        connection: &mut Connection,
        rows: &[Row],
    ) -> Result<HashMap<Key, Vec<Row>>, QueryFailure> {
        match &self.select {
            Some(select) => select.run(connection, rows),
            None => Ok(rows
                .iter()
                .map(|row| (row.key.clone(), vec![row.clone()]))
                .collect()),
        }
    }

    /// Adds a message for each recipient of `base`, or `base` itself if `recipients` is not set.
    fn add_messages(
        &self,
        connection: &mut Connection,
        base: Row,
        prefetched: &mut PrefetchedRecipients,
        payloads: &mut Payloads,
    ) -> Result<()> {
        let added = match &self.recipients {
            Some(recipients) => {
                recipients.add_messages(connection, &base.payload, prefetched, payloads)
            }
            None => {
                payloads.push(base.payload);
                Ok(())
            }
        };
        payloads.note_defect(base.defect);
        if let Err(failure) = added {
            payloads.note_defect(Some(failure.into_defect()?));
        }
        Ok(())
    }
}
