//! Contexts in the JSON of Spring Batch, which names the Java class of whatever is not a string, an
//! int, a double or a boolean.

use serde_json::{Value, json};

use super::execution::{Context, SHORT_TEXT, cut};

/// Returns a stored context twice: with its Java classes, and without them. Spring Batch's default
/// format is serialised Java, which reads as empty.
pub(super) fn read(stored: &[u8]) -> (Context, Context) {
    let as_stored: Context = serde_json::from_slice(stored).unwrap_or_default();
    let plain = as_stored
        .iter()
        .map(|(name, value)| (name.clone(), untyped(value)))
        .collect();
    (as_stored, plain)
}

/// Returns `SHORT_CONTEXT`, and `SERIALIZED_CONTEXT` if the first is too short for it. A value that
/// has not changed keeps the class that it was read with.
pub(super) fn columns(context: &Context, as_read: &Context) -> (String, Option<String>) {
    let with_class = |(name, value): (&String, &Value)| {
        let unchanged = as_read.get(name).filter(|read| untyped(read) == *value);
        (
            name.clone(),
            unchanged.cloned().unwrap_or_else(|| typed(value)),
        )
    };
    let json = Value::from_iter(context.iter().map(with_class)).to_string();
    if cut(&json, SHORT_TEXT).len() == json.len() {
        (json, None)
    } else {
        (format!("{} ...", cut(&json, SHORT_TEXT - 8)), Some(json))
    }
}

fn typed(value: &Value) -> Value {
    match value {
        Value::Number(_)
            if value
                .as_i64()
                .is_some_and(|number| i32::try_from(number).is_err()) =>
        {
            json!(["java.lang.Long", value])
        }
        Value::Array(items) => json!([
            "java.util.ArrayList",
            Value::from_iter(items.iter().map(typed))
        ]),
        Value::Object(entries) => {
            json!([
                "java.util.LinkedHashMap",
                Value::from_iter(entries.iter().map(|(name, value)| (name, typed(value))))
            ])
        }
        plain => plain.clone(),
    }
}

fn untyped(value: &Value) -> Value {
    let Some([Value::String(_class), inner]) = value.as_array().map(Vec::as_slice) else {
        return value.clone();
    };
    match inner {
        Value::Array(items) => items.iter().map(untyped).collect(),
        Value::Object(entries) => entries
            .iter()
            .map(|(name, value)| (name, untyped(value)))
            .collect(),
        plain => plain.clone(),
    }
}
