//! Reads times in PostgreSQL.

use chrono_tz::Tz;

use super::PostgresDialect;
use crate::db::{Connection, Sql};
use crate::error::Result;
use crate::source::table::dialect::spelt_time::{DateParsing, SpeltAs, SpeltTime};
use crate::source::table::dialect::times::{RowTime, Timekeeping, null_of_same_type};

impl Timekeeping for PostgresDialect {
    fn row_time(
        &self,
        connection: &mut Connection,
        table: &str,
        value: &str,
        _zone: Option<Tz>,
    ) -> Result<Option<Box<dyn RowTime>>> {
        let null = null_of_same_type(table, value);
        // COALESCE turns a domain into its base type.
        let query = Sql::raw(format!(
            "SELECT CASE typcategory WHEN 'N' THEN 'number' WHEN 'S' THEN 'text' \
             ELSE CASE WHEN typname IN ('date', 'timestamp', 'timestamptz') THEN 'native' END END \
             FROM pg_type WHERE oid = pg_typeof(COALESCE({null}, NULL))"
        ));
        let storage = connection.first(&query, |record| Ok(record.text(0)))?;
        Ok(match storage.as_deref() {
            Some("native") => Some(Box::new(PostgresTimestamp(value.to_owned()))),
            Some("number") => Some(Box::new(SpeltTime::new(&Self, SpeltAs::Number, value))),
            Some("text") => Some(Box::new(SpeltTime::new(&Self, SpeltAs::Text, value))),
            _ => None,
        })
    }
}

/// An expression that has one of PostgreSQL's own types for dates.
struct PostgresTimestamp(String);

impl RowTime for PostgresTimestamp {
    fn millis_until(&self) -> String {
        // The limits turn `infinity` into a number. The CASE keeps them from doing that to NULL.
        format!(
            "CAST(greatest(least(extract(epoch FROM {0}::timestamptz) - extract(epoch FROM now()), 1e10), -1e10) \
             * CASE WHEN {0} IS NOT NULL THEN 1000 END AS BIGINT)",
            self.0
        )
    }

    fn is_unreadable(&self) -> Option<String> {
        None
    }

    fn has_come(&self) -> String {
        format!("({0} IS NULL OR {0} <= now())", self.0)
    }

    fn can_use_index(&self) -> bool {
        true
    }
}

impl DateParsing for PostgresDialect {
    fn matches(&self, text: &str, pattern: &str) -> String {
        format!("({text} ~ '^{pattern}$')")
    }

    fn as_integer(&self, number: &str) -> String {
        format!("CAST({number} AS BIGINT)")
    }

    fn millis_until_digits(&self, text: &str) -> String {
        millis_until(&format!(
            "to_timestamp(rpad(split_part({text}, '.', 1), 14, '0'), 'YYYYMMDDHH24MISS')"
        ))
    }

    fn millis_until_separated_date(&self, text: &str) -> String {
        let date = format!("split_part({text}, ' ', 1)");
        millis_until(&format!(
            "(translate({date}, '/.', '--') || substr({text}, length({date}) + 1))::timestamptz"
        ))
    }
}

fn millis_until(instant: &str) -> String {
    format!("(extract(epoch FROM {instant}) - extract(epoch FROM now())) * 1000")
}
