//! Reads times in MySQL.

use chrono_tz::Tz;

use super::MysqlDialect;
use crate::db::{Connection, Sql};
use crate::error::Result;
use crate::source::table::dialect::spelt_time::{self, DateParsing, SpeltAs, SpeltTime};
use crate::source::table::dialect::times::{RowTime, Timekeeping, null_of_same_type};

impl Timekeeping for MysqlDialect {
    fn row_time(
        &self,
        connection: &mut Connection,
        table: &str,
        value: &str,
        _zone: Option<Tz>,
    ) -> Result<Option<Box<dyn RowTime>>> {
        let null = null_of_same_type(table, value);
        // MySQL cannot name an expression's type. Numbers and times have coercibility 5, and only a
        // time changes its character set when it is mixed with a number. Mixed with a time of day,
        // a type that has a date gives at least the 19 characters of a DATETIME, and a TIME gives
        // fewer.
        let query = Sql::raw(format!(
            "SELECT CASE WHEN COERCIBILITY({null}) <> 5 THEN 'text' \
             WHEN CHARSET(COALESCE({null}, 0)) <> CHARSET({null}) THEN \
             CASE WHEN CHAR_LENGTH(COALESCE({null}, TIME '00:00:00')) >= 19 THEN 'native' END \
             WHEN CHARSET({null}) = 'binary' THEN 'number' ELSE 'text' END"
        ));
        let storage = connection.first(&query, |record| Ok(record.text(0)))?;
        Ok(match storage.as_deref() {
            Some("native") => Some(Box::new(MysqlTimestamp(value.to_owned()))),
            Some("number") => Some(Box::new(SpeltTime::new(&Self, SpeltAs::Number, value))),
            Some("text") => Some(Box::new(SpeltTime::new(&Self, SpeltAs::Text, value))),
            _ => None,
        })
    }
}

/// An expression that has one of MySQL's own types for dates.
struct MysqlTimestamp(String);

impl RowTime for MysqlTimestamp {
    fn millis_until(&self) -> String {
        format!("(TIMESTAMPDIFF(MICROSECOND, NOW(6), {}) DIV 1000)", self.0)
    }

    /// Even these types can store a date that does not exist, such as 2025-00-00.
    fn is_unreadable(&self) -> Option<String> {
        Some(spelt_time::is_unreadable(
            &MysqlDialect,
            &self.0,
            &self.millis_until(),
        ))
    }

    fn has_come(&self) -> String {
        format!("({0} IS NULL OR {0} <= NOW(6))", self.0)
    }

    fn can_use_index(&self) -> bool {
        true
    }
}

impl DateParsing for MysqlDialect {
    fn matches(&self, text: &str, pattern: &str) -> String {
        format!("({text} REGEXP '^{pattern}$')")
    }

    fn as_integer(&self, number: &str) -> String {
        format!("CAST({number} AS SIGNED)")
    }

    fn millis_until_digits(&self, text: &str) -> String {
        millis_between(
            "NOW(6)",
            &format!("RPAD(SUBSTRING_INDEX({text}, '.', 1), 14, '0')"),
        )
    }

    /// MariaDB reads no zone. So the zone is cut off, and the rest is compared with the current
    /// time in that zone.
    fn millis_until_separated_date(&self, text: &str) -> String {
        let date = format!("SUBSTRING_INDEX({text}, ' ', 1)");
        let rest = format!("SUBSTRING({text}, CHAR_LENGTH({date}) + 1)");
        let clock =
            format!("SUBSTRING_INDEX(REPLACE(REPLACE({rest}, 'Z', '+'), '-', '+'), '+', 1)");
        let zone = format!("SUBSTRING({rest}, CHAR_LENGTH({clock}) + 1)");
        let hhmm = format!("RPAD(REPLACE(REPLACE({zone}, 'Z', '+00'), ':', ''), 5, '0')");
        let offset = format!("INSERT({hhmm}, 4, 0, ':')");
        let now = format!(
            "IF({zone} = '', NOW(6), ADDTIME(UTC_TIMESTAMP(6), REPLACE({offset}, '+', '')))"
        );
        let time = format!("CONCAT(REPLACE(REPLACE({date}, '/', '-'), '.', '-'), RTRIM({clock}))");
        millis_between(&now, &time)
    }
}

fn millis_between(now: &str, text: &str) -> String {
    format!("TIMESTAMPDIFF(MICROSECOND, {now}, CAST({text} AS DATETIME(6))) DIV 1000")
}
