//! The user's SQL, cut at each `:name` so that its value can be bound.

/// Each stretch of text with the name that follows it, and the text after the last.
pub(crate) fn split_named(text: &str) -> (Vec<(&str, &str)>, &str) {
    let is_name = |character: char| character.is_alphanumeric() || character == '_';
    let (text, mut pieces) = (text.trim_end().trim_end_matches(';'), Vec::new());
    let (mut start, mut at) = (0, 0);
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
