//! Takes the values of a row out of a database's error message.
//!
//! Whatever is quoted counts as a value, unless an English word such as `column` marks it as a
//! name. So a message in an unknown language loses too much rather than too little. MySQL is asked
//! for English.

const HIDDEN: &str = "…";

/// The words that a quoted name follows.
const NAME_WORDS: [&str; 12] = [
    "column",
    "constraint",
    "field",
    "function",
    "index",
    "key",
    "operation",
    "relation",
    "table",
    "trigger",
    "variable",
    "view",
];

/// With these words, a message goes on to say where the value belongs.
const AFTER_VALUE: [&str; 3] = [" for key ", " for column ", " for function "];

/// Returns `message` without what it quotes, the statement's `bound` values, long numbers and mail
/// addresses.
pub(super) fn without_values(message: &str, bound: &[String]) -> String {
    let (mut kept, mut rest) = (String::new(), message);
    while let Some((start, quote)) = opening_quote(rest) {
        let (before, quoted) = (&rest[..start], &rest[start + quote.len_utf8()..]);
        kept += &without_unquoted_values(before, bound);
        rest = match quoted.split_once(quote) {
            Some((name, after)) if is_name(before, name, bound) => {
                kept += &format!("{quote}{name}{quote}");
                after
            }
            _ => {
                kept += HIDDEN;
                after_value(quoted)
            }
        };
    }
    kept + &without_unquoted_values(rest, bound)
}

fn is_quote(character: char) -> bool {
    "'\"«»„“”‘’「」".contains(character)
}

/// Returns the first quotation mark and its offset. The apostrophe in a word such as "doesn't" is
/// not one.
fn opening_quote(text: &str) -> Option<(usize, char)> {
    text.char_indices().find(|(at, character)| {
        let is_apostrophe = "'’".contains(*character)
            && text[..*at].ends_with(|last: char| last.is_ascii_alphabetic());
        is_quote(*character) && !is_apostrophe
    })
}

/// Returns whether `quoted` is a name. The word before it is not proof enough, because a trigger's
/// own message may put a value there.
fn is_name(before: &str, quoted: &str, bound: &[String]) -> bool {
    let word = before.split_whitespace().next_back().unwrap_or_default();
    NAME_WORDS
        .iter()
        .any(|known| word.eq_ignore_ascii_case(known))
        && !is_number_or_address(quoted)
        && !bound.iter().any(|value| value == quoted)
}

/// Returns what follows the value that starts `text`. The value may contain quotes, so its end is
/// sought from the right.
fn after_value(text: &str) -> &str {
    let follows_quote = |at: &usize| text[..*at].ends_with(is_quote);
    match AFTER_VALUE
        .iter()
        .filter_map(|words| text.rfind(words))
        .filter(follows_quote)
        .max()
    {
        Some(at) => &text[at..],
        None => text.rsplit_once(is_quote).map_or("", |(_, after)| after),
    }
}

fn without_unquoted_values(text: &str, bound: &[String]) -> String {
    /// Anything shorter is in every message by chance.
    const SHORTEST: usize = 3;
    let mut found: Vec<&String> = bound
        .iter()
        .filter(|value| value.len() >= SHORTEST && text.contains(*value))
        .collect();
    // A value that is a part of a longer one must not split that one.
    found.sort_by_key(|value| std::cmp::Reverse(value.len()));
    let text = found
        .into_iter()
        .fold(text.to_owned(), |text, value| text.replace(value, HIDDEN));
    let words = text.split(' ').map(|word| {
        if is_number_or_address(word) {
            HIDDEN
        } else {
            word
        }
    });
    words.collect::<Vec<_>>().join(" ")
}

/// Digits in a name or a type, as in `SC_LOG_202501` and `varchar(2000)`, are not a number.
fn is_number_or_address(word: &str) -> bool {
    let is_number = |part: &str| {
        !part.starts_with(|first: char| first.is_ascii_alphabetic() || first == '`')
            && part.bytes().filter(u8::is_ascii_digit).count() >= 3
    };
    word.contains('@') || word.split([':', '=', ',']).any(is_number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_go_and_names_stay() {
        for (message, kept) in [
            (
                "Duplicate entry 'it's 5' for key 'log.phone'",
                "Duplicate entry … for key 'log.phone'",
            ),
            (
                "Duplicate entry 'a' for key 'b' for key 'k'",
                "Duplicate entry … for key 'k'",
            ),
            (
                "Data too long for column 'msg' at row 1",
                "Data too long for column 'msg' at row 1",
            ),
            (
                "Field 'a' doesn't have a default value",
                "Field 'a' doesn't have a default value",
            ),
            (
                "Bad value: 'x' for column `t123`.`log`.`n` at row 1",
                "Bad value: … for column `t123`.`log`.`n` at row 1",
            ),
            (
                "Table has no partition for value 1073330002",
                "Table has no partition for value …",
            ),
            (
                "ungültige Eingabesyntax für Typ integer: »Kim«",
                "ungültige Eingabesyntax für Typ integer: …",
            ),
            (
                "syntaxe invalide pour l'entier : « Kim »",
                "syntaxe invalide pour l'entier : …",
            ),
            (
                "値\"Kim\"は型integerの範囲外です",
                "値…は型integerの範囲外です",
            ),
            ("cut short: 'Kim", "cut short: …"),
            (
                "no to=010-7333-0002 or kim@example.com, Dear Kim",
                "no … or … …",
            ),
            ("blocked key 'Dear Kim'", "blocked key …"),
        ] {
            assert_eq!(without_values(message, &["Dear Kim".to_owned()]), kept);
        }
    }
}
