//! SQL that reads a time from a number or from text, by the same rules on every database.
//!
//! The database does the reading, so that a poll does not fetch the rows whose time has not come.
//! A value is checked before it is converted, because the servers would either guess at a wrong one
//! or fail the whole poll for it.

use super::statements::Statements;
use super::times::RowTime;

/// A way to count time as one number. Its range overlaps no other, and no date written as digits.
struct TimeScale {
    from: i64,
    below: i64,
    /// The SQL that follows such a number to turn it into milliseconds since 1970.
    to_millis: &'static str,
}

const TIME_SCALES: [TimeScale; 4] = [
    // These three are Unix time in seconds, milliseconds and microseconds.
    TimeScale {
        from: 100_000_000,
        below: 10_000_000_000,
        to_millis: "* 1000",
    },
    TimeScale {
        from: 1_000_000_000_000,
        below: 10_000_000_000_000,
        to_millis: "",
    },
    TimeScale {
        from: 1_000_000_000_000_000,
        below: 10_000_000_000_000_000,
        to_millis: "/ 1000",
    },
    // This is the Julian day, which SQLite's `julianday()` writes.
    TimeScale {
        from: 2_400_000,
        below: 2_500_000,
        to_millis: "* 86400000 - 210866760000000",
    },
];

/// The digits that a date with no separators may begin with. Without this limit, `250115093000`
/// would be in the year 2501.
pub(super) const CENTURIES: [&str; 5] = ["19", "20", "21", "29", "99"];

/// Returns `value` as trimmed text in upper case, with a space for ISO 8601's `T`.
pub(super) fn normalised_text(dialect: &dyn Statements, value: &str) -> String {
    format!("REPLACE(UPPER(TRIM({})), 'T', ' ')", dialect.as_text(value))
}

/// Returns the WHEN clauses that give the milliseconds until a `number` on one of the
/// [`TIME_SCALES`].
pub(super) fn time_scale_clauses(dialect: &dyn Statements, number: &str) -> String {
    let exact = as_decimal(number);
    let now = dialect.db_dialect().now_millis();
    let mut clauses = String::new();
    for TimeScale {
        from,
        below,
        to_millis,
    } in TIME_SCALES
    {
        clauses += &format!(
            "WHEN {number} >= {from} AND {number} < {below} THEN {exact} {to_millis} - {now} "
        );
    }
    clauses
}

fn as_decimal(number: &str) -> String {
    format!("CAST({number} AS DECIMAL(30, 9))")
}

/// What a database with regular expressions must provide for [`SpeltTime`].
pub(super) trait DateParsing: Statements + Sync {
    /// Returns the condition that all of `text` matches `pattern`. The patterns use only what
    /// POSIX, PCRE and ICU have in common.
    fn matches(&self, text: &str, pattern: &str) -> String;

    fn as_integer(&self, number: &str) -> String;

    /// Returns the milliseconds until `text`, which is yyyymmdd and as much of HHMMSS as follows.
    fn millis_until_digits(&self, text: &str) -> String;

    /// Returns the milliseconds until `text`, which is a date with separators. A time of day and a
    /// zone may follow it.
    fn millis_until_separated_date(&self, text: &str) -> String;
}

/// The kind of type that a [`SpeltTime`] is stored in.
#[derive(Clone, Copy)]
pub(super) enum SpeltAs {
    Number,
    Text,
}

/// A time that a server stores as a number or as text.
pub(super) struct SpeltTime {
    dialect: &'static dyn DateParsing,
    spelt_as: SpeltAs,
    value: String,
    /// The [`normalised_text`] of `value`.
    text: String,
}

impl SpeltTime {
    pub fn new(dialect: &'static dyn DateParsing, spelt_as: SpeltAs, value: &str) -> Self {
        Self {
            dialect,
            spelt_as,
            value: value.to_owned(),
            text: normalised_text(dialect, value),
        }
    }

    /// Returns the milliseconds until the value as a `number`. That is either on one of the
    /// [`TIME_SCALES`], or is yyyymmdd with as much of HHMMSS and the milliseconds as follows.
    fn millis_until_number(&self, number: &str) -> String {
        let date = date_pattern("", "0");
        let clock = "([01][0-9]|2[0-3])[0-5][0-9]([0-5][0-9]([0-9]{3})?)?";
        let is_date = self.text_matches(&format!("{date}({clock})?([.][0-9]+)?"));
        let has_century = self.text_matches(&format!("({}).*", CENTURIES.join("|")));
        format!(
            "CASE {} WHEN {has_century} AND {is_date} THEN {} END",
            time_scale_clauses(self.dialect, number),
            self.dialect.millis_until_digits(&self.text)
        )
    }

    /// Returns the milliseconds until the value as text, which spells a number or a date.
    fn millis_until_text(&self) -> String {
        let is_number = self.text_matches("[1-9][0-9]{6,16}([.][0-9]+)?");
        let date = date_pattern("[-/.]", "0?");
        let clock = "([01]?[0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9]([.][0-9]{1,9})?)?";
        let zone = "Z|[+-](0[0-9]|1[0-4])(:?[0-5][0-9])?";
        let is_date = self.text_matches(&format!("{date}( {clock}( ?({zone}))?)?"));
        format!(
            "CASE WHEN {is_number} THEN {} WHEN {is_date} THEN {} END",
            self.millis_until_number(&as_decimal(&self.text)),
            self.dialect.millis_until_separated_date(&self.text)
        )
    }

    fn text_matches(&self, pattern: &str) -> String {
        self.dialect.matches(&self.text, pattern)
    }
}

impl RowTime for SpeltTime {
    fn millis_until(&self) -> String {
        self.dialect.as_integer(&match self.spelt_as {
            SpeltAs::Number => self.millis_until_number(&self.value),
            SpeltAs::Text => self.millis_until_text(),
        })
    }

    fn is_unreadable(&self) -> Option<String> {
        Some(is_unreadable(
            self.dialect,
            &self.value,
            &self.millis_until(),
        ))
    }
}

/// Returns the condition that `value` gives no `millis_until`, although it is not empty. NULL,
/// blank text, zero and a zero date all count as empty.
pub(super) fn is_unreadable(dialect: &dyn DateParsing, value: &str, millis_until: &str) -> String {
    let text = format!("COALESCE({}, '')", normalised_text(dialect, value));
    let is_empty = dialect.matches(&text, "(0[-0/.: Z]*)?");
    format!("({millis_until} IS NULL AND NOT {is_empty})")
}

/// Returns a regular expression for the dates that exist. `zero` is the pattern for what comes
/// before a month or a day below ten.
fn date_pattern(separator: &str, zero: &str) -> String {
    let month_and_day = format!(
        "({zero}[1-9]|1[0-2]){separator}({zero}[1-9]|1[0-9]|2[0-8])\
         |({zero}[13-9]|1[0-2]){separator}(29|30)|({zero}[13578]|1[02]){separator}31"
    );
    let leap_year = "[1-9][0-9](0[48]|[2468][048]|[13579][26])|2[048]00";
    format!(
        "(([1-9][0-9]{{3}}|0001){separator}({month_and_day})|({leap_year}){separator}{zero}2{separator}29)"
    )
}
