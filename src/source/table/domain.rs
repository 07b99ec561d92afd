//! The values that a column can hold, and what rendered text means as one of them.

use std::ops::RangeInclusive;

use super::codec::Kind;
use super::schema::Column;
use crate::db::{Dialect, Sql, Value};

const WORDS_FOR_TRUE: [&str; 6] = ["true", "1", "y", "yes", "t", "on"];
const WORDS_FOR_FALSE: [&str; 6] = ["false", "0", "n", "no", "f", "off"];

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Domain {
    Text {
        most_characters: Option<usize>,
    },
    Boolean,
    /// It includes MySQL's BIT and TINYINT(1).
    Integer(RangeInclusive<i128>),
    /// A decimal or a float, with the most digits that it has before the point.
    Number {
        most_digits: Option<usize>,
    },
    Time,
    Enum(Vec<String>),
    /// PostgreSQL's `bit(1)`.
    PostgresBit,
    /// Other bits, bytes, or a SQLite column with no known type. These take `true` as 1.
    Raw,
    /// A type whose values only the server can judge.
    Other,
}

impl Domain {
    /// `kind` is the kind of type, and `declared` the type in full, as in `enum('Y','N')` or `decimal(5,2)`.
    pub fn of(dialect: Dialect, kind: &str, declared: &str) -> Self {
        let arguments = declared
            .split_once('(')
            .and_then(|(_, rest)| rest.rsplit_once(')'));
        let arguments = arguments.map_or("", |(inside, _)| inside);
        let argument = |place: usize| {
            arguments
                .split(',')
                .nth(place)?
                .trim()
                .parse::<usize>()
                .ok()
        };
        let integer = |bits: usize| match declared.contains("unsigned") || kind == "bit" {
            true => Self::Integer(0..=(1 << bits) - 1),
            false => Self::Integer(-(1 << (bits - 1))..=(1 << (bits - 1)) - 1),
        };
        let has = |words: &[&str]| words.iter().any(|word| kind.contains(word));
        match (dialect, kind) {
            _ if has(&["char", "text", "clob"]) => Self::Text {
                most_characters: argument(0),
            },
            _ if has(&["bool"]) => Self::Boolean,
            (Dialect::Sqlite, _) if has(&["int"]) => integer(64),
            (Dialect::Sqlite, _) if has(&["real", "floa", "doub", "dec", "num"]) => {
                Self::Number { most_digits: None }
            }
            (Dialect::Sqlite, _) if has(&["date", "time"]) => Self::Time,
            (Dialect::Sqlite, _) => Self::Raw,
            // MySQL's catalogue escapes some characters of a label, and shows `?` for others.
            _ if declared.starts_with("enum(") && !declared.contains(['\\', '?']) => {
                Self::Enum(labels(arguments))
            }
            (Dialect::Postgres, "bit") if argument(0) == Some(1) => Self::PostgresBit,
            (_, "tinyint") => integer(8),
            (_, "smallint" | "int2") => integer(16),
            (_, "mediumint") => integer(24),
            (_, "int" | "int4") => integer(32),
            (_, "bigint" | "int8") => integer(64),
            (Dialect::Mysql, "bit") => integer(argument(0).unwrap_or(64)),
            (_, "decimal" | "numeric") => Self::Number {
                most_digits: argument(0)
                    .zip(argument(1))
                    .map(|(all, scale)| all.saturating_sub(scale)),
            },
            (_, "float" | "double" | "float4" | "float8") => Self::Number { most_digits: None },
            (_, "date" | "datetime" | "timestamp" | "timestamptz") => Self::Time,
            _ if has(&["bit", "binary", "blob"]) => Self::Raw,
            _ => Self::Other,
        }
    }
}

/// The labels in `'a','it''s'`.
fn labels(list: &str) -> Vec<String> {
    let (mut labels, mut label, mut is_inside) = (Vec::new(), String::new(), false);
    let mut characters = list.chars().peekable();
    while let Some(character) = characters.next() {
        match (character, is_inside) {
            ('\'', true) if characters.next_if_eq(&'\'').is_some() => label.push('\''),
            ('\'', true) => {
                labels.push(std::mem::take(&mut label));
                is_inside = false;
            }
            ('\'', false) => is_inside = true,
            (_, true) => label.push(character),
            (_, false) => {}
        }
    }
    labels
}

/// `true` or `false`, in any case.
fn boolean(text: &str) -> Option<bool> {
    [true, false]
        .into_iter()
        .find(|flag| text.eq_ignore_ascii_case(&flag.to_string()))
}

pub(super) fn words_for(flag: bool) -> [&'static str; 6] {
    if flag {
        WORDS_FOR_TRUE
    } else {
        WORDS_FOR_FALSE
    }
}

/// The label that `text` names. A number never means a label's position, as it would to MySQL.
fn label_for<'a>(text: &str, labels: &'a [String]) -> Option<&'a String> {
    let named = |word: &str| {
        labels
            .iter()
            .find(|label| label.to_lowercase() == word.to_lowercase())
    };
    let flag = match text {
        "1" | "0" => Some(text == "1"),
        _ => boolean(text),
    };
    let exact = labels.iter().find(|label| *label == text);
    exact
        .or_else(|| named(text))
        .or_else(|| words_for(flag?).into_iter().find_map(named))
}

/// An integer, which may be written as `2.0`.
fn whole_number(text: &str) -> Option<i128> {
    let (whole, fraction) = text.trim().split_once('.').unwrap_or((text.trim(), ""));
    whole
        .parse()
        .ok()
        .filter(|_| fraction.bytes().all(|digit| digit == b'0'))
}

impl Column {
    /// What rendered text means in this column, in the spelling that its database takes. `None` is NULL.
    fn meaning(&self, text: &str) -> Option<String> {
        Some(match (&self.domain, boolean(text)) {
            (Domain::Text { .. }, _) => text.to_owned(),
            (Domain::Enum(labels), _) if !text.is_empty() || !self.nullable => {
                label_for(text, labels)
                    .map_or(text, String::as_str)
                    .to_owned()
            }
            _ if text.is_empty() => return None,
            (Domain::Time | Domain::Other, _) => text.to_owned(),
            (_, Some(flag)) => u8::from(flag).to_string(),
            (Domain::Integer(_), _) => {
                whole_number(text).map_or(text.to_owned(), |number| number.to_string())
            }
            _ => text.to_owned(),
        })
    }

    pub fn takes_as_null(&self, text: &str) -> bool {
        self.meaning(text).is_none()
    }

    /// Binds rendered text as a value of this column.
    pub fn bind_text(&self, sql: &mut Sql<'_>, text: &str) {
        let Some(value) = self.meaning(text) else {
            sql.bind(Value::Null);
            return;
        };
        // A SQLite column with no type would keep the text "1", which is not equal to true.
        let is_number =
            self.kind == Kind::Integer || boolean(text).is_some() && self.cast.1.is_empty();
        match value.parse::<i64>() {
            Ok(number) if is_number => sql.bind(number),
            _ => sql.push(&self.cast.0).bind(value).push(&self.cast.1),
        };
    }

    /// Appends the condition that this column holds what `text` means.
    pub fn push_holds(&self, sql: &mut Sql<'_>, dialect: Dialect, text: &str) {
        self.bind_text(sql.push("(").push(&self.quoted).push(" = "), text);
        // Programs spell a boolean in their own ways where the column lets them.
        let spellings = match boolean(text) {
            Some(flag) if dialect == Dialect::Sqlite && self.domain == Domain::Boolean => {
                words_for(flag).join("', '")
            }
            Some(flag) if dialect == Dialect::Sqlite || self.is_text => flag.to_string(),
            _ => String::new(),
        };
        if !spellings.is_empty() {
            sql.push(&format!(" OR lower({}) IN ('{spellings}')", self.quoted));
        }
        sql.push(")");
    }

    /// What this column takes, if it cannot hold `text`. The answer never quotes `text`.
    pub fn misfit(&self, dialect: Dialect, text: &str) -> Option<String> {
        let Some(value) = self.meaning(text) else {
            return (!self.nullable)
                .then(|| "no NULL, which is what empty text means for it".to_owned());
        };
        match &self.domain {
            // SQLite stores any value in any column.
            _ if dialect == Dialect::Sqlite => None,
            Domain::Text {
                most_characters: Some(most),
            } if value.trim_end_matches(' ').chars().count() > *most => {
                Some(format!("at most {most} character(s)"))
            }
            Domain::Integer(range)
                if !whole_number(&value).is_some_and(|number| range.contains(&number)) =>
            {
                Some(format!(
                    "whole numbers from {} to {}",
                    range.start(),
                    range.end()
                ))
            }
            Domain::Number { most_digits } => match (value.trim().parse::<f64>(), most_digits) {
                (Err(_), _) => Some("numbers".to_owned()),
                (Ok(number), Some(most)) if number.abs() >= 10_f64.powi(*most as i32) => Some(
                    format!("numbers with at most {most} digit(s) before the point"),
                ),
                _ => None,
            },
            Domain::PostgresBit if value != "0" && value != "1" => Some("true or false".to_owned()),
            Domain::Enum(labels) if !labels.contains(&value) => {
                Some(format!("one of '{}'", labels.join("', '")))
            }
            // PostgreSQL has words such as `infinity`, and is asked itself.
            Domain::Time if dialect == Dialect::Mysql && !is_like_date(&value) => {
                Some("times, such as {{ now }}".to_owned())
            }
            _ => None,
        }
    }

    /// The text in its payload that means false, if it is a boolean that is read as text.
    pub fn false_as_text(&self) -> Option<&str> {
        match &self.domain {
            Domain::Enum(labels) if labels.len() == 2 && label_for("true", labels).is_some() => {
                label_for("false", labels).map(String::as_str)
            }
            Domain::PostgresBit => Some("0"),
            _ => None,
        }
    }
}

fn is_like_date(text: &str) -> bool {
    text == "0" || text.chars().filter(char::is_ascii_digit).count() >= 6
}
