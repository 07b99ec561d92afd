//! A text with its escapes undone, so that a value is found in it however a server has spelt it.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

/// A part of a text, and what takes its place.
pub(super) type Replacement = (Range<usize>, String);

pub(super) struct Decoded {
    /// In lower case, with full-width characters made narrow.
    pub text: String,
    /// For each byte of `text`, and for its end, where that is in the original.
    origins: Vec<usize>,
}

impl Decoded {
    /// Replaces what `find` finds in `text`. It looks both with the escapes undone and as the text stands,
    /// because what seems to be an escape may be none, as in `50%481516`.
    pub fn replace<'a>(text: &'a str, find: impl Fn(&Self) -> Vec<Replacement>) -> Cow<'a, str> {
        let mut text = Cow::Borrowed(text);
        for undoes_escapes in [true, false] {
            if undoes_escapes && !text.contains(['%', '\\', '&']) {
                continue;
            }
            let decoded = Self::new(&text, undoes_escapes);
            let found = find(&decoded);
            if !found.is_empty() {
                text = decoded.apply(&text, found).into();
            }
        }
        text
    }

    pub fn new(original: &str, undoes_escapes: bool) -> Self {
        let (mut text, mut origins) = (
            String::with_capacity(original.len()),
            Vec::with_capacity(original.len() + 1),
        );
        let mut at = 0;
        while let Some(plain) = original[at..].chars().next() {
            let escaped = undoes_escapes.then(|| unescape(&original[at..])).flatten();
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

    /// Where `text` has a date, a time of day or a UUID.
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

    /// Of replacements that overlap, the first one's text stands for all of them.
    fn apply(&self, original: &str, mut found: Vec<Replacement>) -> String {
        found.sort_by_key(|(range, _)| (range.start, std::cmp::Reverse(range.end)));
        let (mut out, mut copied) = (String::new(), 0);
        for (range, replacement) in found {
            let (start, end) = (self.origins[range.start], self.origins[range.end]);
            if start >= copied {
                out.extend([&original[copied..start], &replacement]);
            }
            copied = copied.max(end);
        }
        out + &original[copied..]
    }
}

pub(super) fn overlaps(ranges: &[Range<usize>], other: &Range<usize>) -> bool {
    let first_not_before = ranges.partition_point(|range| range.end <= other.start);
    ranges
        .get(first_not_before)
        .is_some_and(|range| range.start < other.end)
}

/// The character that `text` starts with in an escape of JSON, URLs or HTML, and the length of that escape.
/// Libraries decode whole texts, and do not tell where each character was.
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
                _ => ["amp", "quot", "apos", "lt", "gt", "nbsp"]
                    .contains(&&text[1..end])
                    .then_some(' '.into())?,
            };
            Some((char::from_u32(code)?, end + 1))
        }
        _ => None,
    }
}
