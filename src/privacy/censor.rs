//! Taking the private values of particular messages out of a text.
//!
//! Values are compared by their letters and digits alone, so that no spacing, case or escape hides one.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::ops::Range;

use aho_corasick::AhoCorasick;

use super::decoded::{Decoded, Replacement, overlaps};
use super::{clean, mask};
use crate::phone::{Phone, Region};

pub(super) const HIDDEN: &str = "***";
/// A value with fewer bytes is in every text by chance.
const SHORTEST: usize = 3;
/// A value with fewer bytes is often spelt by neighbouring words, or by a part of a time or an id.
const DISTINCTIVE: usize = 6;

#[derive(Default)]
pub(crate) struct Censor {
    values: Vec<Private>,
    searcher: OnceCell<AhoCorasick>,
}

struct Private {
    letters: String,
    kind: Kind,
}

enum Kind {
    Redacted,
    /// With its masked form.
    Recipient(String),
    /// The digits of a phone number that follow any prefix.
    Phone,
}

/// The letters and digits of a text, with where each of their bytes is in it.
fn letters_of(text: &str) -> (String, Vec<usize>) {
    let (mut letters, mut places) = (
        String::with_capacity(text.len()),
        Vec::with_capacity(text.len()),
    );
    for (at, letter) in text
        .char_indices()
        .filter(|(_, letter)| letter.is_alphanumeric())
    {
        letters.push(letter);
        places.extend(at..at + letter.len_utf8());
    }
    (letters, places)
}

impl Censor {
    pub(super) fn add_redacted(&mut self, value: &str) {
        // A gateway may echo only a part of a text, and the code in it is what matters.
        let words = value.split(|character: char| !character.is_ascii_alphanumeric());
        let numbers = value.split(|character: char| !character.is_ascii_digit());
        let is_code =
            |word: &&str| word.len() > SHORTEST && word.bytes().any(|byte| byte.is_ascii_digit());
        for part in [value]
            .into_iter()
            .chain(words.chain(numbers).filter(is_code))
        {
            self.add(part, Kind::Redacted);
        }
    }

    pub(super) fn add_recipient(&mut self, recipient: &str, region: Region) {
        match Phone::parse(recipient, region).map(|phone| phone.significant_digits()) {
            Some(digits) if digits.len() > DISTINCTIVE => self.add(&digits, Kind::Phone),
            _ => self.add(recipient, Kind::Recipient(mask(recipient))),
        }
    }

    fn add(&mut self, value: &str, kind: Kind) {
        let letters = letters_of(&Decoded::new(value, false).text).0;
        if letters.len() >= SHORTEST
            && self
                .values
                .last()
                .is_none_or(|last| last.letters != letters)
        {
            self.values.push(Private { letters, kind });
        }
    }

    /// `text` without these messages' private values.
    pub fn hide<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if self.values.is_empty() {
            text.into()
        } else {
            Decoded::replace(text, |decoded| self.find(decoded))
        }
    }

    /// `text` as it may leave.
    pub fn clean(&self, text: &str) -> String {
        clean(&self.hide(text))
    }

    fn find(&self, decoded: &Decoded) -> Vec<Replacement> {
        let (letters, places) = letters_of(&decoded.text);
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
            let places = &places[found.range()];
            let whole = places[0]..places[places.len() - 1] + 1;
            let is_by_chance = is_inside_number(&decoded.text, &whole)
                || places.len() < DISTINCTIVE
                    && (whole.len() > places.len() || overlaps(&times_and_ids, &whole));
            match &self.values[found.pattern().as_usize()].kind {
                Kind::Phone => {
                    let start = if places.len() > 8 {
                        places[1] + 1
                    } else {
                        whole.start
                    };
                    Some((start..places[places.len() - 4], "****".to_owned()))
                }
                _ if is_by_chance => None,
                Kind::Redacted => Some((whole, HIDDEN.to_owned())),
                Kind::Recipient(masked) => Some((whole, masked.clone())),
            }
        };
        searcher
            .find_overlapping_iter(&letters)
            .filter_map(replacement)
            .collect()
    }
}

/// Whether `part` is digits that belong to a longer number, such as a Unix time.
fn is_inside_number(text: &str, part: &Range<usize>) -> bool {
    let is_digit = |character: char| character.is_ascii_digit();
    // A value this long is not there by chance, whatever stands beside it.
    const CERTAIN: usize = 10;
    part.len() < CERTAIN
        && !text[part.clone()].contains(char::is_alphabetic)
        && (text[..part.start].ends_with(is_digit) || text[part.end..].starts_with(is_digit))
}
