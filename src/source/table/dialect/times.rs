//! The part of a dialect that tells the time, and reads the times in rows.

use chrono::NaiveDateTime;
use chrono_tz::Tz;

use crate::db::{Connection, Sql};
use crate::error::{Error, Result};

/// In both methods, `zone` is the source's `timezone` setting. A server's session is already set to
/// it, so only a database with no sessions needs it.
pub(crate) trait Timekeeping {
    /// Returns the time on the database's wall clock.
    fn now(&self, connection: &mut Connection, _zone: Option<Tz>) -> Result<NaiveDateTime> {
        let now = connection.first(&Sql::raw("SELECT LOCALTIMESTAMP"), |record| {
            Ok(record.text(0))
        })?;
        now.and_then(|text| text.parse().ok())
            .ok_or_else(|| Error::Failed("the server did not tell the time".to_owned()))
    }

    /// Returns the way to read `value` as a time, or `None` if its type cannot store a date.
    /// `value` is a column of `table`, or an expression in brackets.
    fn row_time(
        &self,
        connection: &mut Connection,
        table: &str,
        value: &str,
        zone: Option<Tz>,
    ) -> Result<Option<Box<dyn RowTime>>>;
}

/// The SQL about a value that gives a time for each row. A value may also be empty or unreadable.
pub(crate) trait RowTime: Send + Sync {
    /// Returns an integer expression for the milliseconds until the time. It is NULL if the value
    /// is empty or unreadable.
    fn millis_until(&self) -> String;

    /// Returns the condition that the value is neither a time nor empty, or `None` if its type
    /// rules that out.
    fn is_unreadable(&self) -> Option<String>;

    /// Returns the condition that the time has come, or is empty. It is also true for an unreadable
    /// value, so that the row is read and rejected, and does not wait unseen.
    fn has_come(&self) -> String {
        format!("COALESCE({}, 0) <= 0", self.millis_until())
    }

    /// Returns whether [`Self::has_come`] compares the value as it is stored, so that an index can
    /// serve it.
    fn can_use_index(&self) -> bool {
        false
    }
}

/// Returns an expression that has the type of `value` in `table`, but reads no row and is NULL.
pub(super) fn null_of_same_type(table: &str, value: &str) -> String {
    format!("(SELECT {value} FROM {table} WHERE 1 = 0)")
}
