//! How templates and rules compare two values.
//!
//! A DECIMAL column is text in a payload, and gateways write a code as `0` or as `"0000"`.
//! minijinja takes all text as greater than any number, so pitcher replaces its comparisons:
//!
//! - Text that spells a number is compared with a number by value. The same goes for booleans.
//! - Any other text is unequal to a number, and ordering the two is an error.
//! - Text is compared with text as it is written, so `'0000'` is not `'0'`.

use std::cmp::Ordering;

use minijinja::machinery::{Instruction, Instructions};
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::decimal::Decimal;
use super::values::{call_operator, is_null, require_defined, with_plain_nulls};

#[derive(Clone, Copy)]
enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    In,
    NotIn,
}

impl Comparison {
    /// The order is that of minijinja's `CompareOp`, which has no public name to match on.
    const ALL: [Self; 8] = [
        Self::Equal,
        Self::NotEqual,
        Self::Less,
        Self::LessOrEqual,
        Self::Greater,
        Self::GreaterOrEqual,
        Self::In,
        Self::NotIn,
    ];

    /// Returns the name of the filter that makes this comparison. No template can spell it.
    fn filter_name(self) -> &'static str {
        match self {
            Self::Equal => "==",
            Self::NotEqual => "!=",
            Self::Less => "<",
            Self::LessOrEqual => "<=",
            Self::Greater => ">",
            Self::GreaterOrEqual => ">=",
            Self::In => "(in)",
            Self::NotIn => "(not-in)",
        }
    }

    /// Returns the names of minijinja's tests for this comparison, as in `select('gt', 0)`.
    fn test_names(self) -> &'static [&'static str] {
        match self {
            Self::Equal => &["==", "eq", "equalto"],
            Self::NotEqual => &["!=", "ne"],
            Self::Less => &["<", "lt", "lessthan"],
            Self::LessOrEqual => &["<=", "le"],
            Self::Greater => &[">", "gt", "greaterthan"],
            Self::GreaterOrEqual => &[">=", "ge"],
            Self::In => &["in"],
            Self::NotIn => &[],
        }
    }

    fn holds(self, state: &State, left: &Value, right: &Value) -> Result<bool, Error> {
        Ok(match self {
            Self::Equal => are_equal(left, right),
            Self::NotEqual => !are_equal(left, right),
            Self::Less => order(left, right)?.is_lt(),
            Self::LessOrEqual => order(left, right)?.is_le(),
            Self::Greater => order(left, right)?.is_gt(),
            Self::GreaterOrEqual => order(left, right)?.is_ge(),
            Self::In => is_in(state, left, right)?,
            Self::NotIn => !is_in(state, left, right)?,
        })
    }
}

fn are_equal(left: &Value, right: &Value) -> bool {
    match order_across_kinds(left, right) {
        Some(ordering) => ordering.is_eq(),
        None => left == right || is_null(left) && is_null(right),
    }
}

fn order(left: &Value, right: &Value) -> Result<Ordering, Error> {
    if let Some(ordering) = order_across_kinds(left, right) {
        return Ok(ordering);
    }
    let left = with_plain_nulls(left);
    let right = with_plain_nulls(right);
    match (left.kind(), right.kind()) {
        (ValueKind::Number, ValueKind::String) | (ValueKind::String, ValueKind::Number) => {
            Err(Error::new(
                ErrorKind::InvalidOperation,
                "a number cannot be ordered against text that is not a number",
            ))
        }
        _ => Ok(left.cmp(&right)),
    }
}

fn is_in(state: &State, value: &Value, container: &Value) -> Result<bool, Error> {
    match container.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            Ok(container.try_iter()?.any(|item| are_equal(value, &item)))
        }
        // minijinja's operator fails for these, but its test would answer false.
        ValueKind::None | ValueKind::Bool | ValueKind::Number => Err(Error::new(
            ErrorKind::InvalidOperation,
            "cannot perform a containment check on this value",
        )),
        _ => minijinja::tests::is_in(state, value, container),
    }
}

/// Returns the order of a number or a boolean and text that spells one, whichever comes first.
/// Returns `None` for any other pair.
fn order_across_kinds(left: &Value, right: &Value) -> Option<Ordering> {
    match (left.as_str(), right.as_str()) {
        (Some(text), None) => order_text_against(text, right),
        (None, Some(text)) => order_text_against(text, left).map(Ordering::reverse),
        _ => None,
    }
}

fn order_text_against(text: &str, value: &Value) -> Option<Ordering> {
    match value.kind() {
        ValueKind::Number => {
            let spelt = Decimal::parse(text)?;
            // Rust prints a float with the fewest digits that identify it, so 0.1 equals "0.10".
            let digits = if value.is_integer() {
                value.to_string()
            } else {
                f64::try_from(value.clone()).ok()?.to_string()
            };
            Some(spelt.cmp(&Decimal::parse(&digits)?))
        }
        ValueKind::Bool => {
            let spelt: bool = text.trim().to_ascii_lowercase().parse().ok()?;
            Some(spelt.cmp(&value.is_true()))
        }
        _ => None,
    }
}

/// The filter for a comparison that another follows, as the first does in `0 < amount < 10`.
const CHAINED: &str = "(chained)";

/// Adds the filters that [`replace_operators`] calls, and replaces minijinja's comparing tests.
pub(super) fn add_to(environment: &mut Environment<'static>) {
    for comparison in Comparison::ALL {
        environment.add_filter(
            comparison.filter_name(),
            move |state: &State, left: &Value, right: &Value| {
                apply_operator(comparison, state, left, right)
            },
        );
        for name in comparison.test_names() {
            environment.add_test(*name, move |state: &State, left: &Value, right: &Value| {
                comparison.holds(state, left, right)
            });
        }
    }
    environment.add_filter(CHAINED, apply_chained);
}

fn apply_operator(
    comparison: Comparison,
    state: &State,
    left: &Value,
    right: &Value,
) -> Result<bool, Error> {
    require_defined(state, left)?;
    require_defined(state, right)?;
    comparison.holds(state, left, right)
}

/// Returns the answer together with `right`, which the next comparison of the chain needs.
fn apply_chained(state: &State, left: &Value, right: &Value, index: usize) -> Result<Value, Error> {
    let holds = apply_operator(Comparison::ALL[index], state, left, right)?;
    Ok(Value::from(vec![Value::from(holds), right.clone()]))
}

/// Makes each comparison in `instructions` call the filter that [`add_to`] defines for it.
pub(super) fn replace_operators(instructions: &mut Instructions<'static>) {
    let mut chained = Vec::new();
    let mut position = 0;
    while let Some(instruction) = instructions.get_mut(position) {
        if let Instruction::CompareAndPreserve(operator) = instruction {
            chained.push((position, *operator as usize));
        } else if let Some(comparison) = comparison_of(instruction) {
            *instruction = call_operator(comparison.filter_name(), 2);
        }
        position += 1;
    }
    for (position, index) in chained {
        replace_chained(instructions, position, index);
    }
}

fn comparison_of(instruction: &Instruction<'_>) -> Option<Comparison> {
    match instruction {
        Instruction::Eq => Some(Comparison::Equal),
        Instruction::Ne => Some(Comparison::NotEqual),
        Instruction::Lt => Some(Comparison::Less),
        Instruction::Lte => Some(Comparison::LessOrEqual),
        Instruction::Gt => Some(Comparison::Greater),
        Instruction::Gte => Some(Comparison::GreaterOrEqual),
        Instruction::In => Some(Comparison::In),
        _ => None,
    }
}

/// Replaces the chained comparison at `position`. That takes several instructions, and inserting
/// them would move the target of every jump. So they go at the end, with a jump there and back.
fn replace_chained(instructions: &mut Instructions<'static>, position: u32, index: usize) {
    // Code that runs to its former end must skip the added instructions.
    let skip = instructions.add(Instruction::Jump(0));
    let start = instructions.add(Instruction::LoadConst(index.into()));
    instructions.add(call_operator(CHAINED, 3));
    instructions.add(Instruction::UnpackList(2));
    let last = instructions.add(Instruction::Jump(position + 1));
    for (from, to) in [(position, start), (skip, last + 1)] {
        *instructions.get_mut(from).expect("a position in the list") = Instruction::Jump(to);
    }
}
