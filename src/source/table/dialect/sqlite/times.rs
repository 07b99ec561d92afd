//! Reads times in SQLite, which has no type for them and no zone but UTC.
//!
//! It has no regular expressions either, but its own functions give NULL for what they cannot read.
//! So text is rewritten, step by step, into the one spelling that they know.

use chrono::{NaiveDateTime, Offset, Utc};
use chrono_tz::Tz;

use super::SqliteDialect;
use crate::db::{Connection, Sql};
use crate::error::Result;
use crate::source::table::dialect::spelt_time::{CENTURIES, normalised_text, time_scale_clauses};
use crate::source::table::dialect::times::{RowTime, Timekeeping, null_of_same_type};

/// The condition that the text `t` is a positive number.
const IS_NUMBER: &str = "(t GLOB '[1-9]*' AND t NOT GLOB '*[^0-9.]*' AND t NOT GLOB '*.*.*')";

impl Timekeeping for SqliteDialect {
    fn now(&self, _connection: &mut Connection, zone: Option<Tz>) -> Result<NaiveDateTime> {
        Ok(Utc::now()
            .with_timezone(&zone.unwrap_or(Tz::UTC))
            .naive_local())
    }

    fn row_time(
        &self,
        connection: &mut Connection,
        table: &str,
        value: &str,
        zone: Option<Tz>,
    ) -> Result<Option<Box<dyn RowTime>>> {
        // Any column can store a date, so this only checks that the expression is valid.
        let query = Sql::raw(format!("SELECT {}", null_of_same_type(table, value)));
        connection.each(&query, |_| ())?;
        Ok(Some(Box::new(SqliteTime {
            value: value.to_owned(),
            text: normalised_text(self, value),
            value_on_scale: time_scale_clauses(self, &format!("({value} + 0)")),
            text_on_scale: time_scale_clauses(self, "(t + 0)"),
            zone: zone.unwrap_or(Tz::UTC),
        })))
    }
}

struct SqliteTime {
    value: String,
    /// The [`normalised_text`] of `value`.
    text: String,
    /// The [`time_scale_clauses`] for `value` itself.
    value_on_scale: String,
    /// The [`time_scale_clauses`] for the rewritten text `t`.
    text_on_scale: String,
    zone: Tz,
}

impl RowTime for SqliteTime {
    fn millis_until(&self) -> String {
        let Self {
            value,
            value_on_scale,
            text_on_scale,
            ..
        } = self;
        // The offset is looked up for each query, because it changes with daylight saving time.
        let offset = Utc::now()
            .with_timezone(&self.zone)
            .offset()
            .fix()
            .local_minus_utc();
        let until = |time: &str, offset: &str| {
            format!("(unixepoch({time}, 'subsec') - {offset} - unixepoch('subsec')) * 1000")
        };
        let until_value = until(value, &format!("({offset})"));
        // Text that has a zone of its own gets no offset.
        let until_text = until(
            "t",
            &format!("(substr(t, 11) NOT GLOB '*[Z+-]*') * ({offset})"),
        );
        let rewritten = select_rewritten(&self.text);
        // The first two cases spare the usual values the rewriting.
        format!(
            "CAST(CASE WHEN {value} IS NULL THEN NULL \
             WHEN datetime({value}, '+0 days') = {value} AND {value} NOT GLOB '0000*' THEN {until_value} \
             ELSE COALESCE(CASE WHEN typeof({value}) IN ('integer', 'real') THEN CASE {value_on_scale} END END, \
             (SELECT CASE WHEN {IS_NUMBER} THEN CASE {text_on_scale} END \
             WHEN date(substr(t, 1, 10), '+0 days') = substr(t, 1, 10) AND t NOT GLOB '0000*' \
             AND substr(t, 12, 2) <> '24' THEN {until_text} END FROM ({rewritten}))) END AS BIGINT)"
        )
    }

    fn is_unreadable(&self) -> Option<String> {
        // NULL, blank text, zero and a zero date all count as empty.
        let text = format!("COALESCE({}, '')", self.text);
        let is_empty =
            format!("({text} = '' OR {text} GLOB '0*' AND trim({text}, '-0/.: Z') = '')");
        Some(format!(
            "({} IS NULL AND NOT {is_empty})",
            self.millis_until()
        ))
    }
}

/// Returns a query whose column `t` is `text` in the spelling that SQLite's functions read.
fn select_rewritten(text: &str) -> String {
    let digits = |from: usize, count: usize| {
        format!("substr(CAST(t AS INTEGER) || '000000', {from}, {count})")
    };
    let fields = [
        digits(1, 4),
        digits(5, 2),
        digits(7, 2),
        digits(9, 2),
        digits(11, 2),
        digits(13, 2),
    ]
    .join(", ");
    let centuries = CENTURIES.join("', '");
    let add_separators = format!(
        "iif({IS_NUMBER} AND length(CAST(t AS INTEGER)) IN (8, 12, 14, 17) \
         AND substr(t, 1, 2) IN ('{centuries}'), printf('%s-%s-%s %s:%s:%s', {fields}), t)"
    );
    let steps = [
        // yyyymmddHHMMSS gets its separators.
        add_separators.as_str(),
        // Slashes and dots in the date become dashes.
        "iif(t GLOB '????[-/.]*', replace(replace(substr(t, 1, instr(t || ' ', ' ')), '/', '-'), '.', '-') \
         || substr(t, instr(t || ' ', ' ') + 1), t)",
        // The month, the day and the hour get a leading zero.
        "iif(t GLOB '????-?-*', substr(t, 1, 5) || '0' || substr(t, 6), t)",
        "iif(t || ' ' GLOB '????-??-? *', substr(t, 1, 8) || '0' || substr(t, 9), t)",
        "iif(t GLOB '????-??-?? ?:*', substr(t, 1, 11) || '0' || substr(t, 12), t)",
        // The zones +09 and +0900 become +09:00.
        "CASE WHEN t GLOB '*:*[+-]??' THEN t || ':00' \
         WHEN t GLOB '*:*[+-]????' THEN substr(t, 1, length(t) - 2) || ':' || substr(t, -2) ELSE t END",
    ];
    let mut query = format!("SELECT {text} AS t");
    for step in steps {
        // OFFSET keeps SQLite from merging the steps, which would work each one out many times.
        query = format!("SELECT {step} AS t FROM ({query}) LIMIT 1 OFFSET 0");
    }
    query
}
