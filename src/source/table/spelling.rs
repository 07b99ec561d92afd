//! SQL that reads a time from a number or from text, by the same rules on every database.
//!
//! The database does the reading, so that a poll does not fetch the rows whose time has not come.
//! A value is checked before it is converted, because the servers would either guess at a wrong one or
//! fail the whole poll for it.

use chrono::{Offset, Utc};
use chrono_tz::Tz;

use crate::db::Dialect;

/// A way to count time as one number. Its range overlaps no other, and no date written as digits.
struct Count {
    from: i64,
    below: i64,
    /// What turns it into milliseconds since 1970.
    to_millis: &'static str,
}

const COUNTS: [Count; 4] = [
    // These three are Unix time in seconds, milliseconds and microseconds.
    Count {
        from: 100_000_000,
        below: 10_000_000_000,
        to_millis: "* 1000",
    },
    Count {
        from: 1_000_000_000_000,
        below: 10_000_000_000_000,
        to_millis: "",
    },
    Count {
        from: 1_000_000_000_000_000,
        below: 10_000_000_000_000_000,
        to_millis: "/ 1000",
    },
    // This is the Julian day, which SQLite's `julianday()` writes.
    Count {
        from: 2_400_000,
        below: 2_500_000,
        to_millis: "* 86400000 - 210866760000000",
    },
];

/// How a date written as digits may begin. Without this limit, `250115093000` would be in the year 2501.
const CENTURIES: [&str; 5] = ["19", "20", "21", "29", "99"];

/// A regular expression for the dates that exist. `zero` is how a number below ten begins.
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

pub(super) struct Spelling<'a> {
    pub dialect: Dialect,
    pub zone: Option<Tz>,
    /// A column, or an expression in brackets.
    pub value: &'a str,
}

impl Spelling<'_> {
    /// The condition that the value is NULL, blank, zero or a zero date.
    pub fn is_empty(&self) -> String {
        let text = format!("COALESCE({}, '')", self.text());
        match self.dialect {
            Dialect::Sqlite => {
                format!("({text} = '' OR {text} GLOB '0*' AND trim({text}, '-0/.: Z') = '')")
            }
            _ => self.matches(&text, "(0[-0/.: Z]*)?"),
        }
    }

    /// The milliseconds until a value of a server's numeric type, or NULL if it is not a time.
    pub fn millis_until_number(&self) -> String {
        self.as_integer(&self.until_digits(self.value))
    }

    /// The milliseconds until a value in text, or NULL if it is not a time.
    pub fn millis_until_text(&self) -> String {
        if self.dialect == Dialect::Sqlite {
            return self.as_integer(&self.until_sqlite_value());
        }
        let text = self.text();
        let is_number = self.matches(&text, "[1-9][0-9]{6,16}([.][0-9]+)?");
        let clock = "([01]?[0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9]([.][0-9]{1,9})?)?";
        let zone = "Z|[+-](0[0-9]|1[0-4])(:?[0-5][0-9])?";
        let is_date = self.matches(
            &text,
            &format!("{}( {clock}( ?({zone}))?)?", date_pattern("[-/.]", "0?")),
        );
        self.as_integer(&format!(
            "CASE WHEN {is_number} THEN {} WHEN {is_date} THEN {} END",
            self.until_digits(&self.as_decimal(&text)),
            self.until_separated_date()
        ))
    }

    /// The value as trimmed text in upper case, with a space for ISO 8601's `T`.
    fn text(&self) -> String {
        format!(
            "REPLACE(UPPER(TRIM({})), 'T', ' ')",
            self.dialect.as_text(self.value)
        )
    }

    /// The patterns use only what POSIX, PCRE and ICU have in common.
    fn matches(&self, text: &str, pattern: &str) -> String {
        format!(
            "({text} {} '^{pattern}$')",
            if self.dialect == Dialect::Postgres {
                "~"
            } else {
                "REGEXP"
            }
        )
    }

    fn as_integer(&self, number: &str) -> String {
        format!(
            "CAST({number} AS {})",
            if self.dialect == Dialect::Mysql {
                "SIGNED"
            } else {
                "BIGINT"
            }
        )
    }

    fn as_decimal(&self, number: &str) -> String {
        format!("CAST({number} AS DECIMAL(30, 9))")
    }

    /// The WHEN clauses for a `number` that is one of the [`COUNTS`].
    fn until_count(&self, number: &str) -> String {
        let (exact, now) = (self.as_decimal(number), self.dialect.now_millis());
        let clause = |Count {
                          from,
                          below,
                          to_millis,
                      }: &Count| {
            format!(
                "WHEN {number} >= {from} AND {number} < {below} THEN {exact} {to_millis} - {now} "
            )
        };
        COUNTS.iter().map(clause).collect()
    }

    /// Reads a count, or yyyymmdd with as much of HHMMSS and the milliseconds as follows.
    fn until_digits(&self, number: &str) -> String {
        let text = self.text();
        let clock = "([01][0-9]|2[0-3])[0-5][0-9]([0-5][0-9]([0-9]{3})?)?";
        let is_date = self.matches(
            &text,
            &format!("{}({clock})?([.][0-9]+)?", date_pattern("", "0")),
        );
        let is_likely = self.matches(&text, &format!("({}).*", CENTURIES.join("|")));
        let until_date = match self.dialect {
            Dialect::Postgres => until_postgres(&format!(
                "to_timestamp(rpad(split_part({text}, '.', 1), 14, '0'), 'YYYYMMDDHH24MISS')"
            )),
            _ => until_mysql(
                "NOW(6)",
                &format!("RPAD(SUBSTRING_INDEX({text}, '.', 1), 14, '0')"),
            ),
        };
        format!(
            "CASE {} WHEN {is_likely} AND {is_date} THEN {until_date} END",
            self.until_count(number)
        )
    }

    /// Reads a date with separators, which a time of day and a zone may follow.
    fn until_separated_date(&self) -> String {
        let text = self.text();
        if self.dialect == Dialect::Postgres {
            let date = format!("split_part({text}, ' ', 1)");
            return until_postgres(&format!(
                "(translate({date}, '/.', '--') || substr({text}, length({date}) + 1))::timestamptz"
            ));
        }
        // MariaDB reads no zone, so the zone is cut off and added to the clock instead.
        let date = format!("SUBSTRING_INDEX({text}, ' ', 1)");
        let rest = format!("SUBSTRING({text}, CHAR_LENGTH({date}) + 1)");
        let clock =
            format!("SUBSTRING_INDEX(REPLACE(REPLACE({rest}, 'Z', '+'), '-', '+'), '+', 1)");
        let zone = format!("SUBSTRING({rest}, CHAR_LENGTH({clock}) + 1)");
        let hhmm = format!("RPAD(REPLACE(REPLACE({zone}, 'Z', '+00'), ':', ''), 5, '0')");
        let offset = format!("INSERT({hhmm}, 4, 0, ':')");
        until_mysql(
            &format!(
                "IF({zone} = '', NOW(6), ADDTIME(UTC_TIMESTAMP(6), REPLACE({offset}, '+', '')))"
            ),
            &format!("CONCAT(REPLACE(REPLACE({date}, '/', '-'), '.', '-'), RTRIM({clock}))"),
        )
    }

    /// SQLite has no regular expressions, but its own functions give NULL for what they cannot read.
    /// So the text is rewritten, step by step, into the one spelling that they know.
    fn until_sqlite_value(&self) -> String {
        let value = self.value;
        let is_number = "(t GLOB '[1-9]*' AND t NOT GLOB '*[^0-9.]*' AND t NOT GLOB '*.*.*')";
        let digits = |from: usize, count: usize| {
            format!("substr(CAST(t AS INTEGER) || '000000', {from}, {count})")
        };
        let steps = [
            // yyyymmddHHMMSS gets its separators.
            format!(
                "iif({is_number} AND length(CAST(t AS INTEGER)) IN (8, 12, 14, 17) AND substr(t, 1, 2) IN ('{}'), \
                 printf('%s-%s-%s %s:%s:%s', {}), t)",
                CENTURIES.join("', '"),
                [digits(1, 4), digits(5, 2), digits(7, 2), digits(9, 2), digits(11, 2), digits(13, 2)].join(", ")
            ),
            // Slashes and dots in the date become dashes.
            "iif(t GLOB '????[-/.]*', replace(replace(substr(t, 1, instr(t || ' ', ' ')), '/', '-'), '.', '-') \
             || substr(t, instr(t || ' ', ' ') + 1), t)"
                .to_owned(),
            // The month, the day and the hour get a leading zero.
            "iif(t GLOB '????-?-*', substr(t, 1, 5) || '0' || substr(t, 6), t)".to_owned(),
            "iif(t || ' ' GLOB '????-??-? *', substr(t, 1, 8) || '0' || substr(t, 9), t)".to_owned(),
            "iif(t GLOB '????-??-?? ?:*', substr(t, 1, 11) || '0' || substr(t, 12), t)".to_owned(),
            // The zones +09 and +0900 become +09:00.
            "CASE WHEN t GLOB '*:*[+-]??' THEN t || ':00' \
             WHEN t GLOB '*:*[+-]????' THEN substr(t, 1, length(t) - 2) || ':' || substr(t, -2) ELSE t END"
                .to_owned(),
        ];
        // OFFSET keeps SQLite from merging the steps, which would work each one out many times.
        let rewritten = steps
            .iter()
            .fold(format!("SELECT {} AS t", self.text()), |before, step| {
                format!("SELECT {step} AS t FROM ({before}) LIMIT 1 OFFSET 0")
            });
        let offset = self.zone.map_or(0, |zone| {
            Utc::now()
                .with_timezone(&zone)
                .offset()
                .fix()
                .local_minus_utc()
        });
        let until = |time: &str, offset: &str| {
            format!("(unixepoch({time}, 'subsec') - {offset} - unixepoch('subsec')) * 1000")
        };
        // The first two cases spare the usual values the rewriting.
        format!(
            "CASE WHEN {value} IS NULL THEN NULL \
             WHEN datetime({value}, '+0 days') = {value} AND {value} NOT GLOB '0000*' THEN {} \
             ELSE COALESCE(CASE WHEN typeof({value}) IN ('integer', 'real') THEN CASE {} END END, \
             (SELECT CASE WHEN {is_number} THEN CASE {} END \
             WHEN date(substr(t, 1, 10), '+0 days') = substr(t, 1, 10) AND t NOT GLOB '0000*' AND substr(t, 12, 2) <> '24' \
             THEN {} END FROM ({rewritten}))) END",
            until(value, &format!("({offset})")),
            self.until_count(&format!("({value} + 0)")),
            self.until_count("(t + 0)"),
            until(
                "t",
                &format!("(substr(t, 11) NOT GLOB '*[Z+-]*') * ({offset})")
            ),
        )
    }
}

fn until_postgres(instant: &str) -> String {
    format!("(extract(epoch FROM {instant}) - extract(epoch FROM now())) * 1000")
}

fn until_mysql(now: &str, text: &str) -> String {
    format!("TIMESTAMPDIFF(MICROSECOND, {now}, CAST({text} AS DATETIME(6))) DIV 1000")
}
