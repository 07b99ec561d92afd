//! The condition that says which rows are waiting to be sent.

use std::sync::Arc;

use crate::db::{Connection, Sql};
use crate::error::Result;
use crate::source::table::dialect::RemovableRows;
use crate::source::table::neighbours::Neighbours;
use crate::source::table::schema::TableSchema;
use crate::source::table::times::RowTimes;
use crate::source::table::user_sql::enclosed;

/// Everything that decides whether a row is waiting.
pub(crate) struct WaitingRows {
    /// The source's `where` setting.
    pub filter: Option<String>,
    pub times: RowTimes,
    /// The condition that `select` gives something for a row.
    pub is_selected: Option<String>,
    /// The condition for a row that this job has not marked.
    pub unmarked: Sql<'static>,
    /// An operator's condition on top of the job's.
    pub narrowed_to: Option<Sql<'static>>,
    /// The rows that row security lets this user remove, if it shows others too.
    pub removable: Option<RemovableRows>,
    pub neighbours: Arc<Neighbours>,
}

impl WaitingRows {
    /// Returns the condition for a row that should be sent at this moment.
    pub fn condition(&self) -> Sql<'static> {
        let mut condition = self.asked_for();
        self.neighbours.leave_out_their_rows(&mut condition);
        condition
    }

    /// Returns the condition for a row that this job's own settings ask it to send at this moment,
    /// whether or not an earlier job takes it.
    pub fn asked_for(&self) -> Sql<'static> {
        let mut condition = Sql::raw(self.filter.as_deref().map_or("1 = 1".to_owned(), enclosed));
        if let Some(send_at) = &self.times.send_at {
            condition.push(" AND ").push(&send_at.has_come());
        }
        if let Some(is_selected) = &self.is_selected {
            condition.push(" AND ").push(is_selected);
        }
        condition.push(" AND ").append(&self.unmarked);
        if let Some(narrowed_to) = &self.narrowed_to {
            condition.push(" AND ").append(narrowed_to);
        }
        condition
    }

    /// Returns whether any waiting row also meets `extra`.
    pub fn any_with(
        &self,
        connection: &mut Connection,
        schema: &TableSchema,
        extra: &Sql<'static>,
    ) -> Result<bool> {
        schema.any_row(connection, self.condition().push(" AND ").append(extra))
    }

    /// Returns a warning if row security would keep a waiting row from being removed. Such a row is
    /// not read.
    pub fn hidden_by_row_security(
        &self,
        connection: &mut Connection,
        schema: &TableSchema,
    ) -> Result<Option<String>> {
        let Some(removable) = &self.removable else {
            return Ok(None);
        };
        let is_hidden = schema.dialect.is_not_true(Sql::raw(&removable.condition));
        if !self.any_with(connection, schema, &is_hidden)? {
            return Ok(None);
        }
        Ok(Some(format!(
            "row-level security hides some waiting rows from {}, so they are not sent. \
             Widen the policy and restart, or leave them out with `where`",
            removable.kind.verb()
        )))
    }

    /// Returns a warning if a waiting row has NULL in its key. Such a row is not read.
    pub fn without_key(
        &self,
        connection: &mut Connection,
        schema: &TableSchema,
    ) -> Result<Option<String>> {
        if !schema.key.is_nullable() {
            return Ok(None);
        }
        let has_null = Sql::raw(format!("NOT ({})", schema.key.is_not_null()));
        if !self.any_with(connection, schema, &has_null)? {
            return Ok(None);
        }
        let key = schema.key.names().join(", ");
        Ok(Some(format!(
            "a row has NULL in its key `{key}`. Give it a value"
        )))
    }
}

/// Returns an expression that is one where `condition` is true, and zero where it is false or NULL.
pub(super) fn one_if(condition: &str) -> String {
    format!("CASE WHEN {} THEN 1 ELSE 0 END", enclosed(condition))
}
