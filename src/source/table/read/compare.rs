//! Reads rows again by their keys, to tell whether they are still as they were read.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::edits::EditRules;
use crate::db::{Connection, Sql};
use crate::error::{Error, Result};
use crate::message::{Key, Row};
use crate::source::table::key::SHARED_KEY;
use crate::source::table::neighbours::Neighbours;
use crate::source::table::schema::TableSchema;

/// Whether the rows that are read stay locked until the transaction ends.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RowLocking {
    On,
    /// The rows are locked as with `On`, but those that another transaction has locked are skipped.
    SkipLocked,
    Off,
}

pub(crate) struct RowComparer {
    pub schema: Arc<TableSchema>,
    pub edit_rules: EditRules,
    pub neighbours: Arc<Neighbours>,
}

struct ComparedRow<'a> {
    as_read: &'a Row,
    /// The row's current version, once it has been found unchanged.
    version: Option<u32>,
}

impl RowComparer {
    /// Returns the current version of each of `rows`, or `None` for one that is gone, was edited or
    /// does not meet `condition`. Where the database has no row versions, each version is zero.
    pub fn versions_if_unchanged(
        &self,
        connection: &mut Connection,
        rows: &[&Row],
        condition: &Sql<'_>,
        locking: RowLocking,
    ) -> Result<Vec<Option<u32>>> {
        let mut compared = HashMap::with_capacity(rows.len());
        for &as_read in rows {
            compared.insert(
                &as_read.key,
                ComparedRow {
                    as_read,
                    version: None,
                },
            );
        }
        let mut keys: Vec<&Key> = rows.iter().map(|row| &row.key).collect();
        keys.dedup();
        let marked_by_others = self.neighbours.marked_columns();

        // Rows are locked in order to be written by key, which must not reach a second row. Only a
        // database with row versions, PostgreSQL, lets a table gain such rows after start-up.
        let needs_unique_keys = locking != RowLocking::Off && self.schema.row_versions().is_some();
        let mut keys_seen = HashSet::new();
        let mut is_key_shared = false;
        let mut buffer = Vec::new();
        for query in self.schema.select_by_keys(&keys, condition) {
            let query = match locking {
                RowLocking::On => self.schema.dialect.lock_rows(query),
                RowLocking::SkipLocked => self.schema.dialect.lock_free_rows(query),
                RowLocking::Off => query,
            };
            connection.each(&query, |record| {
                let current = self.schema.read_row(record, &mut buffer);
                let Some(row) = compared.get_mut(&current.key) else {
                    return;
                };
                let as_read = row.as_read;
                if needs_unique_keys && !keys_seen.insert(&as_read.key) {
                    is_key_shared = true;
                }
                if row.version.is_none()
                    && self.edit_rules.is_unedited(
                        &as_read.payload,
                        &current.payload,
                        &marked_by_others,
                    )
                {
                    row.version = Some(current.version);
                }
            })?;
        }
        if is_key_shared {
            return Err(Error::Failed(SHARED_KEY.to_owned()));
        }
        Ok(rows.iter().map(|row| compared[&row.key].version).collect())
    }
}
