//! Decimal numbers of any length, which are compared digit by digit so that nothing is rounded.

use std::cmp::Ordering;

/// A number without the zeros that do not change its value, so equal numbers have equal fields.
#[derive(PartialEq, Eq)]
pub(super) struct Decimal<'a> {
    is_negative: bool,
    whole: &'a str,
    fraction: &'a str,
}

impl<'a> Decimal<'a> {
    /// Reads text such as `-012.50`. An exponent is not accepted, because a gateway's error code
    /// such as `0E01` would then equal zero.
    pub fn parse(text: &'a str) -> Option<Self> {
        let text = text.trim();
        let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let is_digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
        if !is_digits(whole) || !is_digits(fraction) || whole.is_empty() && fraction.is_empty() {
            return None;
        }
        let whole = whole.trim_start_matches('0');
        let fraction = fraction.trim_end_matches('0');
        let is_zero = whole.is_empty() && fraction.is_empty();
        Some(Self {
            is_negative: text.starts_with('-') && !is_zero,
            whole,
            fraction,
        })
    }

    fn cmp_magnitude(&self, other: &Self) -> Ordering {
        let by_length = self.whole.len().cmp(&other.whole.len());
        by_length
            .then(self.whole.cmp(other.whole))
            .then(self.fraction.cmp(other.fraction))
    }
}

impl Ord for Decimal<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        match (self.is_negative, other.is_negative) {
            (false, false) => self.cmp_magnitude(other),
            (true, true) => other.cmp_magnitude(self),
            (true, false) => Ordering::Less,
            (false, true) => Ordering::Greater,
        }
    }
}

impl PartialOrd for Decimal<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_ordered_by_value_however_they_are_written() {
        let ascending = ["-10", "-9.5", "-.05", "0", "0.05", ".5", "+9", "010.0"];
        let ascending = ascending.map(|text| Decimal::parse(text).unwrap());
        assert!(ascending.is_sorted_by(|left, right| left < right));
        assert!(Decimal::parse("-0.00 ") == Decimal::parse("0000"));
        for text in ["", "-", ".", "1e3", "1,000", "1.2.3", "--1", "NaN"] {
            assert!(Decimal::parse(text).is_none(), "{text}");
        }
    }
}
