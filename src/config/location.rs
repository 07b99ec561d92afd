//! Where in the file a setting stands.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use toml::de::{DeTable, DeValue};

use crate::error::{Error, suggest};

/// A setting, which prints as `pitcher.toml, line 7: jobs.pitch.gateway`.
///
/// Errors never quote the line, because it may hold a password.
#[derive(Debug, Clone, Default)]
pub(crate) struct ConfigLocation {
    file: Arc<File>,
    path: String,
}

#[derive(Debug, Clone, Default)]
struct File {
    name: String,
    line_ends: Vec<usize>,
    /// Each setting's path and extent, parents first.
    settings: Vec<(String, Range<usize>)>,
}

impl ConfigLocation {
    pub(super) fn new(file: &Path, text: &str) -> Self {
        let line_ends = text.match_indices('\n').map(|(offset, _)| offset).collect();
        let file = File {
            name: file.display().to_string(),
            line_ends,
            settings: Vec::new(),
        };
        Self {
            file: Arc::new(file),
            path: String::new(),
        }
    }

    pub(super) fn index(&mut self, document: &DeTable<'_>) {
        fn visit(value: &DeValue<'_>, path: &str, settings: &mut Vec<(String, Range<usize>)>) {
            let children: Vec<_> = match value {
                DeValue::Table(table) => table
                    .iter()
                    .map(|(key, value)| (key.get_ref().to_string(), key.span(), value))
                    .collect(),
                DeValue::Array(items) => items
                    .iter()
                    .enumerate()
                    .map(|(at, item)| (at.to_string(), item.span(), item))
                    .collect(),
                _ => return,
            };
            for (key, span, value) in children {
                let path = join(path, &key);
                settings.push((
                    path.clone(),
                    span.start.min(value.span().start)..span.end.max(value.span().end),
                ));
                visit(value.get_ref(), &path, settings);
            }
        }
        visit(
            &DeValue::Table(document.clone()),
            "",
            &mut Arc::make_mut(&mut self.file).settings,
        );
    }

    pub fn child(&self, key: &str) -> Self {
        Self {
            file: self.file.clone(),
            path: join(&self.path, key),
        }
    }

    pub fn error(&self, cause: impl fmt::Display) -> Error {
        Error::Usage(format!("{self}: {cause}"))
    }

    /// Fails if `key` is set here, where it would do nothing.
    pub fn refuse(&self, key: &str, reason: &str) -> Result<(), Error> {
        if self.has(key) {
            Err(self.child(key).error(format!("{reason}. Remove it")))
        } else {
            Ok(())
        }
    }

    pub fn has(&self, key: &str) -> bool {
        let child = join(&self.path, key);
        self.file.settings.iter().any(|(path, _)| *path == child)
    }

    /// Text that is pasted from a page, or typed with an IME, has characters that the eye cannot tell apart.
    pub(super) fn explain_syntax(&self, error: &toml::de::Error, text: &str) -> Error {
        let is_lookalike =
            |c: &char| !c.is_ascii() && c.is_whitespace() || "‘’“”\u{200B}".contains(*c);
        let at_fault = error
            .span()
            .and_then(|span| text.get(span.start..)?.chars().next());
        match (at_fault.filter(is_lookalike), self.explain(error)) {
            (Some(c), error) => Error::Usage(format!(
                "{error}. There is U+{:04X}, where TOML needs a plain space or quote. Type it again",
                u32::from(c)
            )),
            (None, error) => error,
        }
    }

    /// Rewords an error of the TOML parser or of serde.
    pub(super) fn explain(&self, error: &toml::de::Error) -> Error {
        let message = error.message().trim_end();
        let quoted: Vec<&str> = message.split('`').skip(1).step_by(2).collect();
        let cause = match quoted.as_slice() {
            [wrong, known @ ..] if message.starts_with("unknown ") => {
                let what = if message.starts_with("unknown field") {
                    "key"
                } else {
                    "value"
                };
                format!(
                    "unknown {what} `{wrong}`. {}",
                    suggest(wrong, known.iter().copied())
                )
            }
            [missing] if message.starts_with("missing field") => {
                format!("`{missing}` is missing. Add it to this section")
            }
            _ => message.to_owned(),
        };
        let offset = error.span().map_or(0, |span| span.start);
        let setting = self
            .file
            .settings
            .iter()
            .rfind(|(_, extent)| extent.contains(&offset));
        let setting = setting
            .map(|(path, _)| format!("{path}: "))
            .unwrap_or_default();
        Error::Usage(format!("{}: {setting}{cause}", self.file.line_of(offset)))
    }
}

fn join(parent: &str, key: &str) -> String {
    if parent.is_empty() {
        key.to_owned()
    } else {
        format!("{parent}.{key}")
    }
}

impl File {
    fn line_of(&self, offset: usize) -> String {
        format!(
            "{}, line {}",
            self.name,
            self.line_ends.partition_point(|end| *end < offset) + 1
        )
    }
}

impl fmt::Display for ConfigLocation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.file.name.is_empty() {
            return out.write_str(&self.path);
        }
        // A setting that is left out stands where its section does.
        let encloses = |path: &str| {
            self.path
                .strip_prefix(path)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        let setting = self.file.settings.iter().rfind(|(path, _)| encloses(path));
        let offset = setting.map_or(0, |(_, extent)| extent.start);
        write!(out, "{}: {}", self.file.line_of(offset), self.path)
    }
}
