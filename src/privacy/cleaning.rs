//! The masking that all text gets before it leaves the process.

use super::contacts;
use crate::secret;

/// Returns `text` with its secrets, phone numbers and e-mail addresses masked.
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

#[cfg(test)]
mod tests {
    use super::*;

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
