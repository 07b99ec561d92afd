//! Undoes the escapes in a text, so that a value is found however a server has spelt it.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

/// None of these HTML escapes is a letter or a digit, so each is read as a space.
const NAMED_ESCAPES: [&str; 6] = ["amp", "quot", "apos", "lt", "gt", "nbsp"];

/// A part of a text, and what takes its place.
#[derive(Clone)]
pub(super) struct Replacement {
    pub range: Range<usize>,
    pub text: String,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Escapes {
    Undo,
    Keep,
}

pub(super) struct Decoded {
    /// This is in lower case, with full-width characters made narrow.
    pub text: String,
    /// This has the offset in the original of each byte of `text`, and of its end.
    origins: Vec<usize>,
}

impl Decoded {
    /// Replaces what `find` finds in `text`. It looks both with the escapes undone and as the text
    /// stands, because what seems to be an escape may be none, as in `50%481516`.
    pub fn replace<'a>(text: &'a str, find: impl Fn(&Self) -> Vec<Replacement>) -> Cow<'a, str> {
        let mut text = Cow::Borrowed(text);
        for escapes in [Escapes::Undo, Escapes::Keep] {
            if escapes == Escapes::Undo && !text.contains(['%', '\\', '&']) {
                continue;
            }
            let decoded = Self::new(&text, escapes);
            let found = find(&decoded);
            if !found.is_empty() {
                text = decoded.apply(&text, found).into();
            }
        }
        text
    }

    pub fn new(original: &str, escapes: Escapes) -> Self {
        let mut text = String::with_capacity(original.len());
        let mut origins = Vec::with_capacity(original.len() + 1);
        let mut at = 0;
        while let Some(plain) = original[at..].chars().next() {
            let escaped = match escapes {
                Escapes::Undo => unescape(&original[at..]),
                Escapes::Keep => None,
            };
            let (character, length) = escaped.unwrap_or((plain, plain.len_utf8()));
            let narrow = match character {
                '！'..='～' => char::from((u32::from(character) - 0xFEE0) as u8),
                _ => character,
            };
            text.push(narrow.to_lowercase().next().unwrap_or(narrow));
            origins.resize(text.len(), at);
            at += length;
        }
        origins.push(original.len());
        Self { text, origins }
    }

    /// Returns the parts of `text` that are a date, a time of day or a UUID.
    pub fn times_and_ids(&self) -> Vec<Range<usize>> {
        static PATTERN: LazyLock<Regex> = LazyLock::new(|| {
            let uuid = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}";
            let date = r"(?-u:\b)(19|20)[0-9]{2}-[01][0-9]-[0-3][0-9]";
            let time = r"[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]+)?([+-][0-9]{2}:?[0-9]{2})?";
            Regex::new(&format!("{uuid}|{date}|{time}")).expect("a valid pattern")
        });
        PATTERN
            .find_iter(&self.text)
            .map(|found| found.range())
            .collect()
    }

    /// Makes the replacements in `original`. Where several overlap, the text of the first takes the
    /// place of them all.
    fn apply(&self, original: &str, mut found: Vec<Replacement>) -> String {
        found.sort_by_key(|Replacement { range, .. }| (range.start, std::cmp::Reverse(range.end)));
        let mut out = String::new();
        let mut copied = 0;
        for Replacement { range, text } in found {
            let start = self.origins[range.start];
            let end = self.origins[range.end];
            if start >= copied {
                out.extend([&original[copied..start], &text]);
            }
            copied = copied.max(end);
        }
        out + &original[copied..]
    }
}

/// Returns whether `other` overlaps any of `ranges`, which must be in ascending order.
pub(super) fn overlaps(ranges: &[Range<usize>], other: &Range<usize>) -> bool {
    let first_not_before = ranges.partition_point(|range| range.end <= other.start);
    ranges
        .get(first_not_before)
        .is_some_and(|range| range.start < other.end)
}

/// If `text` starts with an escape of JSON, URLs or HTML, returns its character and its length.
/// Libraries decode only whole texts, and do not tell where each character was.
fn unescape(text: &str) -> Option<(char, usize)> {
    let hex = |digits: Range<usize>| {
        u32::from_str_radix(
            text.get(digits).filter(|digits| !digits.starts_with('+'))?,
            16,
        )
        .ok()
    };
    match text.as_bytes() {
        [b'\\', b'u', ..] => Some((char::from_u32(hex(2..6)?).unwrap_or(' '), 6)),
        [b'\\', b'n' | b'r' | b't', ..] => Some(('\n', 2)),
        [b'%', ..] => {
            let length = (hex(1..3)? as u8).leading_ones().max(1) as usize * 3;
            let decoded = percent_encoding::percent_decode_str(text.get(..length)?)
                .decode_utf8()
                .ok()?;
            Some((decoded.chars().next()?, length))
        }
        [b'&', ..] => {
            let end = text.bytes().take(10).position(|byte| byte == b';')?;
            let code = match text.as_bytes() {
                [_, b'#', b'x' | b'X', ..] => hex(3..end)?,
                [_, b'#', ..] => text[2..end].parse().ok()?,
                _ if NAMED_ESCAPES.contains(&&text[1..end]) => ' '.into(),
                _ => return None,
            };
            Some((char::from_u32(code)?, end + 1))
        }
        _ => None,
    }
}
