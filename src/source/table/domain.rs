//! The values that a column can store, and what rendered text means as one of them.

use std::ops::RangeInclusive;

const WORDS_FOR_TRUE: [&str; 6] = ["true", "1", "y", "yes", "t", "on"];
const WORDS_FOR_FALSE: [&str; 6] = ["false", "0", "n", "no", "f", "off"];

/// The values that a column can store.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Domain {
    Text {
        most_characters: Option<usize>,
    },
    Boolean,
    /// Whole numbers. This includes MySQL's BIT and TINYINT(1).
    Integer(RangeInclusive<i128>),
    /// Decimals or floats.
    Number {
        /// How many digits may come before the point.
        most_digits: Option<usize>,
    },
    Time {
        /// Whether the database also takes words, such as PostgreSQL's `infinity`.
        takes_words: bool,
    },
    /// One of these labels.
    Enum(Vec<String>),
    /// A bit that is read as the text `0` or `1`, as PostgreSQL's `bit(1)` is.
    SingleBit,
    /// Other bits, bytes, or a SQLite column with no known type. These take `true` as 1.
    Raw,
    /// A type whose values only the server can judge.
    Other,
}

/// A column's type, as a catalogue spells it.
#[derive(Clone, Copy)]
pub(crate) struct DeclaredType<'a> {
    /// The type's name in lower case, such as `decimal`.
    pub name: &'a str,
    /// The type with its arguments, such as `decimal(5,2)` or `enum('Y','N')`. It is empty where
    /// the database does not tell.
    pub full: &'a str,
}

impl DeclaredType<'_> {
    /// Returns whether the name contains any of `parts`.
    pub fn name_contains(&self, parts: &[&str]) -> bool {
        parts.iter().any(|part| self.name.contains(part))
    }

    /// Returns the numeric argument at `position`, such as the length of a `varchar`.
    pub fn argument(&self, position: usize) -> Option<usize> {
        let argument = self.arguments().split(',').nth(position)?;
        argument.trim().parse().ok()
    }

    /// Returns the text between the brackets.
    fn arguments(&self) -> &str {
        let after_bracket = self.full.split_once('(').map_or("", |(_, rest)| rest);
        after_bracket
            .rsplit_once(')')
            .map_or("", |(inside, _)| inside)
    }
}

impl Domain {
    /// Returns the domain of a type that is spelt alike in every database: text, a boolean or an
    /// enum. Each dialect knows the other types.
    pub fn of_common_type(declared: DeclaredType<'_>) -> Option<Self> {
        if declared.name_contains(&["char", "text", "clob"]) {
            return Some(Self::Text {
                most_characters: declared.argument(0),
            });
        }
        if declared.name_contains(&["bool"]) {
            return Some(Self::Boolean);
        }
        // MySQL's catalogue escapes some characters of a label, and shows `?` for others, so such
        // labels cannot be trusted.
        if declared.full.starts_with("enum(") && !declared.full.contains(['\\', '?']) {
            return Some(Self::Enum(parse_labels(declared.arguments())));
        }
        None
    }

    pub fn signed(bits: usize) -> Self {
        Self::Integer(-(1 << (bits - 1))..=(1 << (bits - 1)) - 1)
    }

    pub fn unsigned(bits: usize) -> Self {
        Self::Integer(0..=(1 << bits) - 1)
    }

    /// Returns the domain of a type such as `decimal(5,2)`.
    pub fn decimal(declared: DeclaredType<'_>) -> Self {
        let most_digits = match (declared.argument(0), declared.argument(1)) {
            (Some(precision), Some(scale)) => Some(precision.saturating_sub(scale)),
            _ => None,
        };
        Self::Number { most_digits }
    }

    /// Returns what rendered `text` means in this domain, in the spelling that the database takes.
    /// `None` stands for NULL.
    pub fn value_of(&self, text: &str, nullable: bool) -> Option<String> {
        Some(match (self, parse_boolean(text)) {
            (Self::Text { .. }, _) => text.to_owned(),
            (Self::Enum(labels), _) if !text.is_empty() || !nullable => {
                label_for(text, labels).unwrap_or(text).to_owned()
            }
            _ if text.is_empty() => return None,
            (Self::Time { .. } | Self::Other, _) => text.to_owned(),
            (_, Some(flag)) => u8::from(flag).to_string(),
            (Self::Integer(_), _) => match parse_whole_number(text) {
                Some(number) => number.to_string(),
                None => text.to_owned(),
            },
            _ => text.to_owned(),
        })
    }

    /// Returns a description of the values that it takes, if `value` is not one of them.
    pub fn expected_instead_of(&self, value: &str) -> Option<String> {
        match self {
            Self::Text {
                most_characters: Some(most),
            } if value.trim_end_matches(' ').chars().count() > *most => {
                Some(format!("at most {most} character(s)"))
            }
            Self::Integer(range)
                if !parse_whole_number(value).is_some_and(|number| range.contains(&number)) =>
            {
                Some(format!(
                    "whole numbers from {} to {}",
                    range.start(),
                    range.end()
                ))
            }
            Self::Number { most_digits } => match (value.trim().parse::<f64>(), most_digits) {
                (Err(_), _) => Some("numbers".to_owned()),
                (Ok(number), Some(most)) if number.abs() >= 10_f64.powi(*most as i32) => Some(
                    format!("numbers with at most {most} digit(s) before the point"),
                ),
                _ => None,
            },
            Self::SingleBit if value != "0" && value != "1" => Some("true or false".to_owned()),
            Self::Enum(labels) if !labels.iter().any(|label| label == value) => {
                Some(format!("one of '{}'", labels.join("', '")))
            }
            Self::Time { takes_words: false } if !looks_like_date(value) => {
                Some("times, such as {{ now }}".to_owned())
            }
            _ => None,
        }
    }

    /// Returns the text in a payload that means false, if these are booleans that are read as text.
    pub fn false_as_text(&self) -> Option<&str> {
        match self {
            Self::Enum(labels) if labels.len() == 2 && label_for("true", labels).is_some() => {
                label_for("false", labels)
            }
            Self::SingleBit => Some("0"),
            _ => None,
        }
    }
}

/// Returns the labels in a list such as `'a','it''s'`.
fn parse_labels(list: &str) -> Vec<String> {
    let mut labels = Vec::new();
    let mut label = String::new();
    let mut is_inside = false;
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

/// Reads `true` or `false`, in upper or lower case.
pub(crate) fn parse_boolean(text: &str) -> Option<bool> {
    if text.eq_ignore_ascii_case("true") {
        Some(true)
    } else if text.eq_ignore_ascii_case("false") {
        Some(false)
    } else {
        None
    }
}

/// Returns the ways in which applications spell `flag`, in lower case.
pub(crate) fn words_for(flag: bool) -> [&'static str; 6] {
    if flag {
        WORDS_FOR_TRUE
    } else {
        WORDS_FOR_FALSE
    }
}

/// Returns the label that `text` names. A number never means a label's position, as it would to
/// MySQL.
fn label_for<'a>(text: &str, labels: &'a [String]) -> Option<&'a str> {
    let in_any_case = |word: &str| {
        labels
            .iter()
            .find(|label| label.to_lowercase() == word.to_lowercase())
            .map(String::as_str)
    };
    if let Some(label) = labels.iter().find(|label| *label == text) {
        return Some(label);
    }
    if let Some(label) = in_any_case(text) {
        return Some(label);
    }
    let flag = match text {
        "1" => true,
        "0" => false,
        _ => parse_boolean(text)?,
    };
    words_for(flag).into_iter().find_map(in_any_case)
}

/// Reads an integer, which may be written as `2.0`.
fn parse_whole_number(text: &str) -> Option<i128> {
    let text = text.trim();
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    if fraction.bytes().any(|digit| digit != b'0') {
        return None;
    }
    whole.parse().ok()
}

fn looks_like_date(text: &str) -> bool {
    text == "0" || text.chars().filter(char::is_ascii_digit).count() >= 6
}
