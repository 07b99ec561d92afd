//! What text may leave for a log, an error, a stored context, a command's output or a page.
//!
//! Each of those ways out calls [`clean`], which masks secrets, phone numbers and e-mail addresses. So code
//! that only writes an error or a log line has nothing to remember. Text about one message, such as its key or
//! a reply, first goes through that message's [`Censor`], which knows its recipient and its redacted values.

mod censor;
mod contacts;
mod decoded;

use std::borrow::Cow;

use indexmap::IndexMap;
use serde_json::value::RawValue;

pub(crate) use self::censor::Censor;
pub(crate) use self::contacts::add_region;
use crate::message::{Key, KeyPart, Message, Row};
use crate::phone::{Phone, Region};
use crate::secret;
use crate::template::Field;

/// `text` as it may leave.
pub(crate) fn clean(text: &str) -> String {
    contacts::mask_all(&secret::mask(text))
}

/// Cleans every string in `value`.
pub(crate) fn clean_json(value: &mut serde_json::Value) {
    match value {
        serde_json::Value::String(text) => *text = clean(text),
        serde_json::Value::Array(items) => items.iter_mut().for_each(clean_json),
        serde_json::Value::Object(entries) => entries.values_mut().for_each(clean_json),
        _ => {}
    }
}

/// The columns whose values go to the gateway, and nowhere else.
#[derive(Debug, Clone, Default)]
pub(crate) struct Redaction(pub Vec<Field>);

impl Redaction {
    fn values(&self, payload: &str) -> impl Iterator<Item = String> {
        self.0
            .iter()
            .filter_map(move |field| field.text(payload))
            .filter(|value| !value.is_empty())
    }

    /// Whether `payload` has a value to take out.
    pub fn applies_to(&self, payload: &str) -> bool {
        self.values(payload).next().is_some()
    }
}

/// What is private in the messages of one job.
#[derive(Debug, Clone, Default)]
pub(crate) struct Privacy {
    pub redact: Redaction,
    pub recipient: Option<Field>,
    pub region: Region,
}

impl Privacy {
    /// For text about the message with this payload that a person may see.
    pub fn about(&self, payload: &str) -> Censor {
        let mut censor = self.redacting([payload]);
        if let Some(recipient) = self.recipient_of(payload) {
            censor.add_recipient(&recipient, self.region);
        }
        censor
    }

    /// For text that is stored with the results of these payloads, which keep their recipient.
    pub fn redacting<'a>(&self, payloads: impl IntoIterator<Item = &'a str>) -> Censor {
        let mut censor = Censor::default();
        payloads
            .into_iter()
            .flat_map(|payload| self.redact.values(payload))
            .for_each(|value| censor.add_redacted(&value));
        censor
    }

    /// `payload` without its redacted values, also where other columns quote them. It is borrowed if it had none.
    pub fn redacted<'a>(&self, payload: &'a str) -> Cow<'a, str> {
        if !self.redact.applies_to(payload) {
            return payload.into();
        }
        let censor = self.redacting([payload]);
        let names = |field: &Field, column: &str| field.name() == column;
        let columns: IndexMap<String, &RawValue> =
            serde_json::from_str(payload).unwrap_or_default();
        let kept = columns.into_iter().map(|(name, value)| {
            let json = value.get();
            let hidden = if self.redact.0.iter().any(|field| names(field, &name))
                && !["null", "\"\""].contains(&json)
            {
                Some(censor::HIDDEN.to_owned())
            } else if self.recipient.iter().any(|field| names(field, &name))
                || !json.starts_with(['"', '{', '['])
            {
                // Results are found by their recipient, and a number that equals a code does so by chance.
                None
            } else {
                let text = serde_json::from_str(json).unwrap_or_else(|_| json.to_owned());
                Some(censor.hide(&text).into_owned()).filter(|hidden| *hidden != text)
            };
            (
                name,
                hidden.map_or_else(
                    || value.to_owned(),
                    |text| serde_json::value::to_raw_value(&text).expect("plain data"),
                ),
            )
        });
        serde_json::to_string(&IndexMap::<_, _>::from_iter(kept))
            .expect("plain data")
            .into()
    }

    /// The key of a message's row as it may leave. The recipient may be a part of it.
    pub fn key_of(&self, message: &Message) -> String {
        self.shown_key(&message.row.key, message.payload())
    }

    pub fn key_of_row(&self, row: &Row) -> String {
        self.shown_key(&row.key, &row.payload)
    }

    fn shown_key(&self, key: &Key, payload: &str) -> String {
        let text = key.to_string();
        // Most keys are small numbers, and a log may have a line for each message.
        let is_short_number = text.len() < 9 && matches!(key.parts(), [KeyPart::Int(_)]);
        if is_short_number
            && self
                .recipient_of(payload)
                .is_none_or(|recipient| recipient != text)
        {
            return text;
        }
        self.about(payload).clean(&text)
    }

    pub fn recipient_of(&self, payload: &str) -> Option<String> {
        self.recipient.as_ref()?.text(payload)
    }

    /// The one spelling that all of a recipient's share. The index of results stores its hash.
    pub fn canonical(&self, recipient: &str) -> String {
        let recipient = recipient.trim();
        // A number that is not in its country's plan is still one recipient, however it is spelt.
        let is_dialled = recipient.starts_with(['0', '+'])
            && recipient.bytes().filter(u8::is_ascii_digit).count() >= 9;
        let phone = if is_dialled {
            Phone::parse_unchecked(recipient, self.region)
        } else {
            Phone::parse(recipient, self.region)
        };
        phone.map_or_else(|| recipient.to_owned(), |phone| phone.e164())
    }
}

/// `01012345678` becomes `010****5678`. A short value shows less of itself.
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

#[cfg(test)]
mod tests {
    use super::*;

    fn privacy(redact: &str, recipient: &str) -> Privacy {
        let redact = Redaction(vec![redact.to_owned().into()]);
        Privacy {
            redact,
            recipient: Some(recipient.to_owned().into()),
            region: Region::default(),
        }
    }

    #[test]
    fn an_echo_loses_a_redacted_value_however_it_is_spelled() {
        let censor = privacy("msg", "to").about(r#"{"msg":"인증 481516 K7Q2ZP"}"#);
        for (echo, kept) in [
            ("bad: 인증 481516 K7Q2ZP", "bad: ***"),
            (
                r#"{"text":"\uc778\uc99d 481516 K7Q2ZP","code":"0000"}"#,
                r#"{"text":"***","code":"0000"}"#,
            ),
            (r"\uc99d\u0020K7Q2ZP\uc785", r"\uc99d\u0020***\uc785"),
            ("msg=%EC%9D%B8%EC%A6%9D+481516+k7q2zp", "msg=***"),
            ("50%481516, 481-516 and &#52;81516", "50%***, *** and ***"),
            ("at 1748151600, id 94815167", "at 1748151600, id 94815167"),
        ] {
            assert_eq!(censor.hide(echo), kept);
        }
    }

    #[test]
    fn a_stored_payload_loses_a_code_in_every_column_and_keeps_its_times() {
        let row = r#"{"id":2025,"code":"2025","msg":"code 2025.","at":"2025-01-15T09:30:00","to":"010-2025-0001"}"#;
        let kept = r#"{"id":2025,"code":"***","msg":"code ***.","at":"2025-01-15T09:30:00","to":"010-2025-0001"}"#;
        assert_eq!(privacy("code", "to").redacted(row), kept);
    }

    #[test]
    fn a_recipient_is_masked_however_it_is_spelled() {
        let censor = privacy("msg", "to").about(r#"{"to":"Device_Token-77Ab"}"#);
        assert_eq!(censor.hide("no device_token%2D77ab."), "no Dev****77Ab.");
        let censor = privacy("msg", "to").about(r#"{"to":1073330002}"#);
        assert_eq!(
            censor.hide("1073330002 or 82-10-7333-0002"),
            "10****0002 or 82-10****0002"
        );
    }

    #[test]
    fn phone_numbers_and_addresses_are_masked() {
        for (text, kept) in [
            (
                "to '010-1234-5678' or +821012345678번",
                "to '010****5678' or +82****5678번",
            ),
            (
                "010 7333 0002 010.7333.0003 400",
                "010****0002 010****0003 400",
            ),
            (
                "+82 10 7111 0003, %2B821071110007, 821071110008",
                "+82****0003, +82****0007, 821****0008",
            ),
            (
                r#""call\n01073330002" ０１０７３３３０００２"#,
                r#""call\n010****0002" 010****0002"#,
            ),
            ("(02) 123-4567, +44 (0)7700 900123", "(0****67, +44****0123"),
            (
                "Kim.Minsu@Example.com or kim%40example.com",
                "kim****.com or kim****.com",
            ),
        ] {
            assert_eq!(clean(text), kept);
        }
    }

    #[test]
    fn times_and_ids_are_left_alone() {
        for text in [
            "2025-01-15 20250115 20250115093000 1736901000 1736901000123 1012345678",
            "2025-01-15T09:30:00.021234567+09:00 1736901000.021234567 2025-01-02 10:12:34",
            "0190a1b2-0101-7234-8678-010123456789 10.200.100.250:5432 0000001234 t021234567d284c3d",
        ] {
            assert_eq!(clean(text), text);
        }
    }
}
