//! Takes the private values of particular messages out of a text.
//!
//! Values are compared by their letters and digits alone, so that no spacing, case or escape keeps
//! one from being found.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::ops::Range;

use aho_corasick::AhoCorasick;

use super::cleaning::clean;
use super::contacts::mask;
use super::decoded::{Decoded, Escapes, Replacement, overlaps};
use crate::phone::{Phone, Region};

pub(super) const HIDDEN: &str = "***";
/// A value with fewer bytes is in every text by chance.
const SHORTEST: usize = 3;
/// A value with fewer bytes is often spelt by neighbouring words, or by a part of a time or an id.
const DISTINCTIVE: usize = 6;

/// The private values of some messages, and the means to hide them in a text.
#[derive(Default)]
pub(crate) struct Censor {
    values: Vec<PrivateValue>,
    searcher: OnceCell<AhoCorasick>,
}

struct PrivateValue {
    letters: String,
    kind: PrivateKind,
}

enum PrivateKind {
    Redacted,
    /// This holds the masked form that takes its place.
    Recipient(String),
    /// The value is the digits of a phone number that follow its country's code or trunk prefix.
    Phone,
}

/// The letters and digits of a text, without anything between them.
struct Letters {
    text: String,
    /// This has the offset in the original of each byte of `text`.
    offsets: Vec<usize>,
}

impl Letters {
    fn of(original: &str) -> Self {
        let mut text = String::with_capacity(original.len());
        let mut offsets = Vec::with_capacity(original.len());
        for (at, character) in original.char_indices() {
            if character.is_alphanumeric() {
                text.push(character);
                offsets.extend(at..at + character.len_utf8());
            }
        }
        Self { text, offsets }
    }
}

impl Censor {
    pub(super) fn add_redacted(&mut self, value: &str) {
        // A gateway may echo only a part of a text, and the code in it is what matters.
        let words = value.split(|character: char| !character.is_ascii_alphanumeric());
        let numbers = value.split(|character: char| !character.is_ascii_digit());
        let is_code =
            |word: &&str| word.len() > SHORTEST && word.bytes().any(|byte| byte.is_ascii_digit());
        self.add(value, PrivateKind::Redacted);
        for code in words.chain(numbers).filter(is_code) {
            self.add(code, PrivateKind::Redacted);
        }
    }

    pub(super) fn add_recipient(&mut self, recipient: &str, region: Region) {
        match Phone::parse(recipient, region).map(|phone| phone.significant_digits()) {
            Some(digits) if digits.len() > DISTINCTIVE => self.add(&digits, PrivateKind::Phone),
            _ => self.add(recipient, PrivateKind::Recipient(mask(recipient))),
        }
    }

    fn add(&mut self, value: &str, kind: PrivateKind) {
        let letters = Letters::of(&Decoded::new(value, Escapes::Keep).text).text;
        if letters.len() >= SHORTEST
            && self
                .values
                .last()
                .is_none_or(|last| last.letters != letters)
        {
            self.values.push(PrivateValue { letters, kind });
        }
    }

    /// Returns `text` without these messages' private values.
    pub fn hide<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if self.values.is_empty() {
            text.into()
        } else {
            Decoded::replace(text, |decoded| self.find(decoded))
        }
    }

    /// Returns `text` without these messages' private values, and without what [`clean`] masks.
    pub fn clean(&self, text: &str) -> String {
        clean(&self.hide(text))
    }

    fn find(&self, decoded: &Decoded) -> Vec<Replacement> {
        let Letters {
            text: letters,
            offsets,
        } = Letters::of(&decoded.text);
        // Building the searcher costs more than a request, and few replies echo anything.
        if self.values.len() <= 32
            && !self
                .values
                .iter()
                .any(|value| letters.contains(&value.letters))
        {
            return Vec::new();
        }
        let searcher = self.searcher.get_or_init(|| {
            AhoCorasick::new(self.values.iter().map(|value| &value.letters))
                .expect("far below the limit of states")
        });
        let times_and_ids = decoded.times_and_ids();
        let replacement = |found: aho_corasick::Match| {
            let offsets = &offsets[found.range()];
            let whole = offsets[0]..offsets[offsets.len() - 1] + 1;
            let is_by_chance = is_inside_number(&decoded.text, &whole)
                || offsets.len() < DISTINCTIVE
                    && (whole.len() > offsets.len() || overlaps(&times_and_ids, &whole));
            match &self.values[found.pattern().as_usize()].kind {
                // The last four digits stay, and so do the first two of a long number.
                PrivateKind::Phone => {
                    let start = if offsets.len() > 8 {
                        offsets[1] + 1
                    } else {
                        whole.start
                    };
                    Some(Replacement {
                        range: start..offsets[offsets.len() - 4],
                        text: "****".to_owned(),
                    })
                }
                _ if is_by_chance => None,
                PrivateKind::Redacted => Some(Replacement {
                    range: whole,
                    text: HIDDEN.to_owned(),
                }),
                PrivateKind::Recipient(masked) => Some(Replacement {
                    range: whole,
                    text: masked.clone(),
                }),
            }
        };
        searcher
            .find_overlapping_iter(&letters)
            .filter_map(replacement)
            .collect()
    }
}

/// Returns whether `part` is digits that belong to a longer number, such as a Unix time.
fn is_inside_number(text: &str, part: &Range<usize>) -> bool {
    let is_digit = |character: char| character.is_ascii_digit();
    // A value this long is not there by chance, whatever stands beside it.
    const CERTAIN: usize = 10;
    part.len() < CERTAIN
        && !text[part.clone()].contains(char::is_alphabetic)
        && (text[..part.start].ends_with(is_digit) || text[part.end..].starts_with(is_digit))
}
