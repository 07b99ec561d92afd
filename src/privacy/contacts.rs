//! Masking whatever reads as a phone number or an e-mail address, whichever column or reply it came from.

use std::ops::Range;
use std::sync::LazyLock;

use parking_lot::RwLock;
use regex::Regex;

use super::decoded::{Decoded, Replacement, overlaps};
use super::mask;
use crate::phone::{Phone, Region};

/// Shorter numbers belong to services, and are more often a date.
const DIGITS: std::ops::RangeInclusive<usize> = 9..=15;

static REGIONS: LazyLock<RwLock<Vec<Region>>> =
    LazyLock::new(|| RwLock::new(vec![Region::default()]));

/// Has the numbers of `region` masked from now on, also where they lack their country's code.
pub(crate) fn add_region(region: Region) {
    let mut regions = REGIONS.write();
    if !regions.contains(&region) {
        regions.push(region);
    }
}

pub(super) fn mask_all(text: &str) -> String {
    let may_have_any = text.contains(['@', '%', '\\', '&'])
        || text.chars().filter(|one| one.is_numeric()).count() >= *DIGITS.start();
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
        .map(|found| (found.range(), mask(found.as_str())))
        .collect()
}

fn phones(decoded: &Decoded) -> Vec<Replacement> {
    let (text, times_and_ids) = (decoded.text.as_str(), decoded.times_and_ids());
    let mut groups = digit_groups(text);
    let ids = mixed_words(text);
    groups.retain(|group| !overlaps(&times_and_ids, group) && !overlaps(&ids, group));
    let (mut found, mut first) = (Vec::new(), 0);
    while first < groups.len() {
        match phone_at(text, &groups[first..]) {
            Some((count, replacement)) => {
                found.push(replacement);
                first += count;
            }
            None => first += 1,
        }
    }
    found
}

/// The words in which hexadecimal letters stand between digits, as in a hash. `tel01012345678` is none.
fn mixed_words(text: &str) -> Vec<Range<usize>> {
    static PATTERN: LazyLock<Regex> =
        LazyLock::new(|| Regex::new("[a-z]*[0-9]+[a-f]+[0-9][0-9a-z]*").expect("a valid pattern"));
    PATTERN.find_iter(text).map(|found| found.range()).collect()
}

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

/// The phone number that starts with the first of `groups`, and how many of them it takes.
fn phone_at(text: &str, groups: &[Range<usize>]) -> Option<(usize, Replacement)> {
    let before = &text[..groups[0].start];
    let is_fraction = before
        .strip_suffix('.')
        .is_some_and(|whole| whole.ends_with(|last: char| last.is_ascii_digit()));
    if is_fraction {
        return None;
    }
    let plus = if before.ends_with('+') { "+" } else { "" };
    let (mut digits, mut longest) = (String::new(), None);
    for (place, group) in groups.iter().enumerate() {
        let gap = if place == 0 {
            ""
        } else {
            &text[groups[place - 1].end..group.start]
        };
        digits += &text[group.clone()];
        if gap.len() > 3
            || !gap.chars().all(|one| " -.()+\u{A0}–".contains(one))
            || digits.len() > *DIGITS.end()
        {
            break;
        }
        if DIGITS.contains(&digits.len()) {
            let found = (
                place + 1,
                (
                    groups[0].start - plus.len()..group.end,
                    mask(&format!("{plus}{digits}")),
                ),
            );
            if is_phone(&digits, place > 0) {
                return Some(found);
            }
            longest = Some(found);
        }
    }
    // After a plus sign it is a phone number even if no country's plan has it.
    longest.filter(|_| !plus.is_empty())
}

/// Whether `digits` are a number as it is dialled. Bare digits that lack its prefix are more likely a time or an id.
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
