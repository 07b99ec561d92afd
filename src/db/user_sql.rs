//! Reads the little that pitcher needs from a user's SQL, without parsing it.

/// Cuts `text` at each `:name` outside quotes and comments, so that a value can be bound there.
/// Returns each piece of text with the name that follows it, and the text after the last name.
pub(crate) fn split_named(text: &str) -> (Vec<(&str, &str)>, &str) {
    let is_name = |character: char| character.is_alphanumeric() || character == '_';
    let text = text.trim_end().trim_end_matches(';');
    let mut pieces = Vec::new();
    let mut start = 0;
    let mut at = 0;
    while let Some(character) = text[at..].chars().next() {
        let rest = &text[at..];
        let through = |skip: usize, end: &str| {
            rest[skip..]
                .find(end)
                .map_or(rest.len(), |found| skip + found + end.len())
        };
        at += match character {
            '\'' | '"' | '`' => through(1, &rest[..1]),
            '-' if rest.starts_with("--") => through(2, "\n"),
            '/' if rest.starts_with("/*") => through(2, "*/"),
            ':' if rest.starts_with("::") => 2,
            ':' if rest[1..]
                .starts_with(|first: char| is_name(first) && !first.is_ascii_digit()) =>
            {
                let name = rest[1..]
                    .split(|character| !is_name(character))
                    .next()
                    .unwrap_or_default();
                pieces.push((&text[start..at], name));
                start = at + 1 + name.len();
                1 + name.len()
            }
            _ => character.len_utf8(),
        };
    }
    (pieces, &text[start..])
}

/// Returns `statement` with `placeholder` in place of each `:name`.
pub(super) fn with_placeholders(statement: &str, placeholder: &str) -> String {
    let (pieces, tail) = split_named(statement);
    let mut replaced = String::new();
    for (text, _) in pieces {
        replaced += text;
        replaced += placeholder;
    }
    replaced + tail
}

pub(super) fn first_word(statement: &str) -> String {
    words(statement).into_iter().next().unwrap_or_default()
}

/// Returns the names and keywords of a statement in lower case, without the comments at its start.
pub(crate) fn words(statement: &str) -> Vec<String> {
    let mut rest = statement.trim_start();
    while let Some((_, end)) = [("--", "\n"), ("/*", "*/")]
        .iter()
        .find(|(start, _)| rest.starts_with(start))
    {
        rest = rest.split_once(end).unwrap_or_default().1.trim_start();
    }
    let words = rest.split(|character: char| !character.is_alphanumeric() && character != '_');
    words
        .filter(|word| !word.is_empty())
        .map(str::to_lowercase)
        .collect()
}

/// Returns whether a statement that starts with this word only reads or writes rows.
pub(crate) fn is_about_rows(first_word: &str) -> bool {
    [
        "select", "insert", "update", "delete", "merge", "replace", "with", "values",
    ]
    .contains(&first_word)
}
