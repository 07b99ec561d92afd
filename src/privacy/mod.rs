//! What of a message may be seen: recipients are masked, and `redact` hides whole columns.

use std::borrow::Cow;
use std::cell::OnceCell;

use aho_corasick::{AhoCorasick, MatchKind};
use indexmap::IndexMap;
use serde_json::value::RawValue;

use crate::template::{Field, e164};

const HIDDEN: &str = "***";

/// The columns whose values go to the gateway, and nowhere else.
#[derive(Debug, Clone, Default)]
pub(crate) struct Redaction(pub Vec<Field>);

impl Redaction {
    /// `payload` without those values. It is borrowed if it had none.
    pub fn payload<'a>(&self, payload: &'a str) -> Cow<'a, str> {
        if self.0.is_empty() {
            return payload.into();
        }
        let hidden: &RawValue = serde_json::from_str("\"***\"").expect("a JSON string");
        let mut columns: IndexMap<String, &RawValue> = serde_json::from_str(payload).unwrap_or_default();
        let mut changed = false;
        for field in &self.0 {
            if let Some(value) =
                columns.get_mut(field.name()).filter(|value| !["null", "\"\""].contains(&value.get()))
            {
                (*value, changed) = (hidden, true);
            }
        }
        if changed { serde_json::to_string(&columns).expect("plain data").into() } else { payload.into() }
    }

    /// What takes the values of `payloads` out of a text, such as a reply that echoes them.
    pub fn censor<'a>(&self, payloads: impl Iterator<Item = &'a str>) -> Censor {
        /// Anything shorter is in every text by chance.
        const SHORTEST: usize = 3;
        let mut spellings = Vec::new();
        for value in payloads.flat_map(|payload| self.0.iter().filter_map(|field| field.text(payload))) {
            // However a gateway escapes or cuts a text, the code in it stays the same digits.
            let numbers = value.split(|character: char| !character.is_ascii_digit());
            spellings.extend(numbers.filter(|number| number.len() > SHORTEST).map(str::to_owned));
            let json = serde_json::to_string(&value).expect("plain data");
            spellings.push(json[1..json.len() - 1].to_owned());
            spellings.push(form_urlencoded::byte_serialize(value.as_bytes()).collect());
            spellings.push(value);
        }
        spellings.retain(|spelling| spelling.len() >= SHORTEST);
        Censor { spellings, searcher: OnceCell::new() }
    }
}

pub(crate) struct Censor {
    spellings: Vec<String>,
    searcher: OnceCell<AhoCorasick>,
}

impl Censor {
    pub fn hide<'a>(&self, text: &'a str) -> Cow<'a, str> {
        // Building the searcher costs more than a request, and few replies echo anything.
        if self.spellings.len() <= 32 && !self.spellings.iter().any(|spelling| text.contains(spelling)) {
            return text.into();
        }
        let searcher = self.searcher.get_or_init(|| {
            let built = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&self.spellings);
            built.expect("far below the limit of states")
        });
        let mut kept = String::new();
        searcher.replace_all_with(text, &mut kept, |_, _, kept| {
            kept.push_str(HIDDEN);
            true
        });
        kept.into()
    }
}

/// The one spelling that all of a recipient's share.
pub(crate) fn canonical(recipient: &str) -> String {
    e164(recipient).unwrap_or_else(|| recipient.trim().to_owned())
}

/// `01012345678` becomes `010****5678`. A short value shows less of itself.
pub(crate) fn mask(recipient: &str) -> String {
    let characters: Vec<char> = recipient.chars().collect();
    let (head, tail) = match characters.len() {
        0..6 => (0, 0),
        6..10 => (1, 2),
        _ => (3, 4),
    };
    characters[..head].iter().chain(&['*'; 4]).chain(&characters[characters.len() - tail..]).collect()
}

/// The recipient may be a part of a key, or be quoted in a reply.
pub(crate) fn mask_in(text: String, recipient: Option<&str>) -> String {
    match recipient.filter(|recipient| recipient.len() > 3) {
        Some(recipient) => text.replace(recipient, &mask(recipient)),
        None => text,
    }
}

/// Masks whatever in `text` reads as a phone number, whichever column it came from.
pub(crate) fn mask_phones(text: &str) -> String {
    let is_part = |character: char| character.is_ascii_alphanumeric() || "+-".contains(character);
    let masked = |piece: &str| {
        let word = piece.trim_end_matches(|character| !is_part(character));
        // The eight digits of a service number are nobody's, and are more often a date.
        let is_phone = word.bytes().filter(u8::is_ascii_digit).count() > 8 && e164(word).is_some();
        if is_phone { mask(word) + &piece[word.len()..] } else { piece.to_owned() }
    };
    text.split_inclusive(|character| !is_part(character)).map(masked).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_echo_loses_a_redacted_value_however_it_is_spelled() {
        let (redaction, row) =
            (Redaction(vec!["msg".to_owned().into()]), r#"{"id":7,"msg":"인증 \"481516\""}"#);
        assert_eq!(redaction.payload(row), r#"{"id":7,"msg":"***"}"#);
        let censor = redaction.censor([row].into_iter());
        for (echo, kept) in [
            (r#"bad: 인증 "481516""#, "bad: ***"),
            (r#"{"text":"인증 \"481516\"","code":"0000"}"#, r#"{"text":"***","code":"0000"}"#),
            (r"\uc778\uc99d 481516", r"\uc778\uc99d ***"),
            ("msg=%EC%9D%B8%EC%A6%9D+%22481516%22", "msg=***"),
        ] {
            assert_eq!(censor.hide(echo), kept);
        }
    }

    #[test]
    fn phones_are_masked_and_dates_and_ids_are_not() {
        let others = "2025-01-15 20250115 0190a1b2-0101-7234-8678-010123456789";
        assert_eq!(mask_phones(others), others);
        assert_eq!(mask_phones("to '010-1234-5678' or +821012345678번"), "to '010****5678' or +82****5678번");
    }
}
