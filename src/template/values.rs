//! What a row's values mean in a template.
//!
//! minijinja writes NULL as `None` and a boolean as `True`, in `~` and in every filter that takes text. So a
//! template sees NULL as empty text instead. That text carries the "safe" flag, which has no other use
//! where nothing is escaped, so that `default`, `tojson`, `is none` and comparisons still know it.

use std::cmp::Ordering;

use minijinja::machinery::Instruction;
use minijinja::value::{Kwargs, Rest, ValueKind};
use minijinja::{Environment, Error, State, Value, filters};

pub(super) fn null() -> Value {
    Value::from_safe_string(String::new())
}

fn is_null(value: &Value) -> bool {
    value.is_none() || value.is_safe() && value.as_str() == Some("")
}

/// Replaces each NULL in `value`, at any depth, with `null`.
pub(super) fn with_nulls_as(value: &Value, null: &Value) -> Value {
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        _ if is_null(value) => null.clone(),
        ValueKind::Seq | ValueKind::Iterable => {
            items().map(|item| with_nulls_as(&item, null)).collect()
        }
        ValueKind::Map => Value::from_pairs(items().map(|name| {
            let item = with_nulls_as(&value.get_item(&name).unwrap_or_default(), null);
            (name, item)
        })),
        _ => value.clone(),
    }
}

/// `value` as minijinja's own filters expect it.
fn plain(value: &Value) -> Value {
    with_nulls_as(value, &Value::from(()))
}

/// The text of a value, which is the same as that of a column by itself.
pub(super) fn text_of(value: &Value) -> String {
    match value.kind() {
        ValueKind::None => String::new(),
        ValueKind::Bool | ValueKind::Seq | ValueKind::Map => {
            serde_json::to_string(&plain(value)).unwrap_or_default()
        }
        _ => value.to_string(),
    }
}

/// Fails for a name that does not exist, which minijinja leaves each filter to check.
fn defined(value: &Value) -> Result<&Value, Error> {
    // An `if` with no `else` gives an undefined value too, and only minijinja's own filters can tell it apart.
    if value.is_undefined() {
        super::ENVIRONMENT
            .empty_state()
            .apply_filter("trim", std::slice::from_ref(value))?;
    }
    Ok(value)
}

pub(super) fn add_to(environment: &mut Environment<'static>) {
    environment.set_formatter(|out, _, value| match value.as_str() {
        Some(text) => Ok(out.write_str(text)?),
        None => Ok(out.write_str(&text_of(value))?),
    });
    environment.add_test("none", |value: &Value| is_null(value));
    for name in ["default", "d"] {
        environment.add_filter(
            name,
            |state: &State, value: &Value, arguments: Rest<Value>| {
                filters::default(
                    state,
                    if is_null(value) {
                        &Value::UNDEFINED
                    } else {
                        value
                    },
                    arguments,
                )
            },
        );
    }
    environment.add_filter(
        "tojson",
        |value: &Value, indent: Option<Value>, options: Kwargs| {
            filters::tojson(&plain(defined(value)?), indent, options)
        },
    );
    environment.add_filter(
        "int",
        |state: &State,
         value: &Value,
         default: Option<Value>,
         base: Option<u32>,
         options: Kwargs| { filters::int(state, &plain(value), default, base, options) },
    );
    environment.add_filter(
        "float",
        |state: &State, value: &Value, default: Option<Value>, options: Kwargs| {
            filters::float(state, &plain(value), default, options)
        },
    );
    environment.add_filter("string", |value: &Value| defined(value).map(text_of));

    environment.add_filter(
        "~",
        |left: &Value, right: &Value| -> Result<String, Error> {
            Ok(text_of(defined(left)?) + &text_of(defined(right)?))
        },
    );
    type OrderTest = fn(Ordering) -> bool;
    let comparisons: [(&str, OrderTest); 4] = [
        ("<", Ordering::is_lt),
        ("<=", Ordering::is_le),
        (">", Ordering::is_gt),
        (">=", Ordering::is_ge),
    ];
    for (name, holds) in comparisons {
        environment.add_filter(
            name,
            move |left: &Value, right: &Value| -> Result<bool, Error> {
                Ok(holds(plain(defined(left)?).cmp(&plain(defined(right)?))))
            },
        );
    }
    for (name, wanted) in [("==", true), ("!=", false)] {
        environment.add_filter(
            name,
            move |left: &Value, right: &Value| -> Result<bool, Error> {
                let (left, right) = (defined(left)?, defined(right)?);
                Ok((left == right || is_null(left) && is_null(right)) == wanted)
            },
        );
    }
}

/// Has an operator call the filter of the same name, which [`add_to`] defines.
pub(super) fn adapt(instruction: &mut Instruction<'static>) {
    /// Tells minijinja to look the filter up by its name each time.
    const NOT_CACHED: u8 = u8::MAX;
    let filter = |name| Instruction::ApplyFilter(name, Some(2), NOT_CACHED);
    *instruction = match instruction {
        Instruction::StringConcat => filter("~"),
        Instruction::Lt => filter("<"),
        Instruction::Lte => filter("<="),
        Instruction::Gt => filter(">"),
        Instruction::Gte => filter(">="),
        Instruction::Eq => filter("=="),
        Instruction::Ne => filter("!="),
        _ => return,
    };
}
