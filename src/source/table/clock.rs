//! Times in a source, judged by that database's own clock and zone.

use chrono::{NaiveDateTime, Offset, Utc};
use chrono_tz::Tz;

use crate::db::{Connection, Dialect, Sql};
use crate::error::{Error, Result};

pub(super) struct Clock {
    pub dialect: Dialect,
    /// A server's session is set to it. SQLite has no session, and its own zone is UTC.
    pub zone: Option<Tz>,
}

impl Clock {
    /// The condition that `time` has come. NULL is now.
    pub fn has_come(&self, time: &str) -> String {
        match self.dialect {
            Dialect::Sqlite => format!("COALESCE({}, 0) <= 0", self.millis_until(time)),
            Dialect::Postgres => format!("({time} IS NULL OR {time} <= now())"),
            Dialect::Mysql => format!("({time} IS NULL OR {time} <= NOW(6))"),
        }
    }

    /// An integer, or NULL if there is no such time.
    pub fn millis_until(&self, time: &str) -> String {
        match self.dialect {
            Dialect::Sqlite => {
                let offset = self
                    .zone
                    .map_or(0, |zone| Utc::now().with_timezone(&zone).offset().fix().local_minus_utc());
                let zoneless = format!("(typeof({time}) = 'text' AND substr({time}, 11) NOT GLOB '*[Z+-]*')");
                format!(
                    "CAST((unixepoch({time}, 'auto', 'subsec') - {zoneless} * {offset} - unixepoch('subsec')) * 1000 AS INTEGER)"
                )
            }
            Dialect::Postgres => format!(
                "CAST(greatest(least(extract(epoch FROM {time}::timestamptz) - extract(epoch FROM now()), 1e10), -1e10) \
                 * CASE WHEN {time} IS NOT NULL THEN 1000 END AS BIGINT)"
            ),
            Dialect::Mysql => format!("(TIMESTAMPDIFF(MICROSECOND, NOW(6), {time}) DIV 1000)"),
        }
    }

    /// The condition that `time` holds something that is not a time, as only SQLite allows.
    pub fn is_unreadable(&self, time: &str) -> Option<String> {
        (self.dialect == Dialect::Sqlite)
            .then(|| format!("({time} <> '' AND unixepoch({time}, 'auto') IS NULL)"))
    }

    /// The wall clock.
    pub fn now(&self, connection: &mut Connection) -> Result<NaiveDateTime> {
        if self.dialect == Dialect::Sqlite {
            return Ok(Utc::now().with_timezone(&self.zone.unwrap_or(Tz::UTC)).naive_local());
        }
        let now = connection.first(&Sql::raw("SELECT LOCALTIMESTAMP"), |row| Ok(row.text(0).parse().ok()))?;
        now.flatten().ok_or_else(|| Error::Failed("the server did not tell the time".to_owned()))
    }
}
