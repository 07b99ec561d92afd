//! Masks whatever reads as a phone number or an e-mail address, whichever column or reply it came
//! from.

use std::ops::Range;
use std::sync::LazyLock;

use parking_lot::RwLock;
use regex::Regex;

use super::decoded::{Decoded, Replacement, overlaps};
use crate::phone::{Phone, Region};

/// A phone number has this many digits. A shorter character belongs to a service, or is a date.
const DIGITS: std::ops::RangeInclusive<usize> = 9..=15;

static REGIONS: LazyLock<RwLock<Vec<Region>>> =
    LazyLock::new(|| RwLock::new(vec![Region::default()]));

/// Makes later calls mask the numbers of `region`, also where they lack their country's code.
pub(crate) fn add_region(region: Region) {
    let mut regions = REGIONS.write();
    if !regions.contains(&region) {
        regions.push(region);
    }
}

/// Masks the middle of a recipient, so `01012345678` becomes `010****5678`. A short value shows
/// less of itself.
pub(crate) fn mask(recipient: &str) -> String {
    let characters: Vec<char> = recipient.chars().collect();
    let (head, tail) = match characters.len() {
        0..6 => (0, 0),
        6..10 => (1, 2),
        _ => (3, 4),
    };
    characters[..head]
        .iter()
        .chain(&['*'; 4])
        .chain(&characters[characters.len() - tail..])
        .collect()
}

pub(super) fn mask_all(text: &str) -> String {
    let may_have_any = text.contains(['@', '%', '\\', '&'])
        || text
            .chars()
            .filter(|character| character.is_numeric())
            .count()
            >= *DIGITS.start();
    if !may_have_any {
        return text.to_owned();
    }
    Decoded::replace(text, |decoded| {
        [phones(decoded), addresses(&decoded.text)].concat()
    })
    .into_owned()
}

fn addresses(text: &str) -> Vec<Replacement> {
    static PATTERN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"[a-z0-9._+-]+@([a-z0-9-]+\.)+[a-z]{2,}").expect("a valid pattern")
    });
    if !text.contains('@') {
        return Vec::new();
    }
    PATTERN
        .find_iter(text)
        .map(|found| Replacement {
            range: found.range(),
            text: mask(found.as_str()),
        })
        .collect()
}

fn phones(decoded: &Decoded) -> Vec<Replacement> {
    let text = decoded.text.as_str();
    let times_and_ids = decoded.times_and_ids();
    let hashes = hash_like_words(text);
    let mut groups = digit_groups(text);
    groups.retain(|group| !overlaps(&times_and_ids, group) && !overlaps(&hashes, group));
    let mut replacements = Vec::new();
    let mut first = 0;
    while first < groups.len() {
        match phone_at(text, &groups[first..]) {
            Some(phone) => {
                replacements.push(phone.replacement);
                first += phone.group_count;
            }
            None => first += 1,
        }
    }
    replacements
}

/// Returns the words in which hexadecimal letters stand between digits, as they do in a hash.
/// `tel01012345678` is not such a word.
fn hash_like_words(text: &str) -> Vec<Range<usize>> {
    static PATTERN: LazyLock<Regex> =
        LazyLock::new(|| Regex::new("[a-z]*[0-9]+[a-f]+[0-9][0-9a-z]*").expect("a valid pattern"));
    PATTERN.find_iter(text).map(|found| found.range()).collect()
}

/// Returns each unbroken run of digits in `text`.
fn digit_groups(text: &str) -> Vec<Range<usize>> {
    let mut groups: Vec<Range<usize>> = Vec::new();
    for (at, _) in text
        .bytes()
        .enumerate()
        .filter(|(_, byte)| byte.is_ascii_digit())
    {
        match groups.last_mut() {
            Some(group) if group.end == at => group.end += 1,
            _ => groups.push(at..at + 1),
        }
    }
    groups
}

struct PhoneMatch {
    /// The number is made of this many groups of digits.
    group_count: usize,
    replacement: Replacement,
}

/// Returns the phone number that starts with the first of `groups`, if one does.
fn phone_at(text: &str, groups: &[Range<usize>]) -> Option<PhoneMatch> {
    let before = &text[..groups[0].start];
    let is_fraction = before
        .strip_suffix('.')
        .is_some_and(|whole| whole.ends_with(|last: char| last.is_ascii_digit()));
    if is_fraction {
        return None;
    }
    let plus = if before.ends_with('+') { "+" } else { "" };
    let mut digits = String::new();
    let mut longest = None;
    for (position, group) in groups.iter().enumerate() {
        let gap = if position == 0 {
            ""
        } else {
            &text[groups[position - 1].end..group.start]
        };
        digits += &text[group.clone()];
        if gap.len() > 3
            || !gap
                .chars()
                .all(|character| " -.()+\u{A0}–".contains(character))
            || digits.len() > *DIGITS.end()
        {
            break;
        }
        if DIGITS.contains(&digits.len()) {
            let found = PhoneMatch {
                group_count: position + 1,
                replacement: Replacement {
                    range: groups[0].start - plus.len()..group.end,
                    text: mask(&format!("{plus}{digits}")),
                },
            };
            if is_phone(&digits, position > 0) {
                return Some(found);
            }
            longest = Some(found);
        }
    }
    // After a plus sign it is a phone number even if no country's plan has it.
    if plus.is_empty() { None } else { longest }
}

/// Returns whether `digits` are a phone number as it is dialled. Digits that have no separators and
/// no dialling prefix are more likely a time or an id.
fn is_phone(digits: &str, is_grouped: bool) -> bool {
    let may_be_national = is_grouped || digits.starts_with('0');
    if !may_be_national && digits.len() < 11 {
        return false;
    }
    REGIONS.read().iter().any(|region| {
        Phone::parse(digits, *region).is_some_and(|phone| {
            may_be_national && phone.national(*region) == digits || phone.e164()[1..] == *digits
        })
    })
}
