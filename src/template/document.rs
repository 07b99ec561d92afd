//! A TOML value whose strings are templates, such as a request's `body`.

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::fields::Fields;
use super::text::Template;

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(crate) enum Document {
    /// This holds the JSON of a number or a boolean.
    Literal(String),
    Text(Template),
    /// This is `{{ … | tojson }}`, which stands for the value itself and not for a string.
    Json(Template),
    List(Vec<Document>),
    Table(Vec<(String, Document)>),
}

impl TryFrom<toml::Value> for Document {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        use toml::Value as Toml;
        Ok(match value {
            Toml::String(text) => match expression_before_tojson(&text) {
                // A column is JSON already. Copying it keeps every digit of a long number.
                Some(expression) => match Template::try_from(format!("{expression}}}}}")) {
                    Ok(column) if column.sole_variable().is_some() => Self::Json(column),
                    _ => Self::Json(text.try_into()?),
                },
                None => Self::Text(text.try_into()?),
            },
            Toml::Integer(number) => Self::Literal(number.to_string()),
            Toml::Float(number) => Self::Literal(serde_json::Value::from(number).to_string()),
            Toml::Boolean(flag) => Self::Literal(flag.to_string()),
            Toml::Datetime(time) => Self::Text(time.to_string().try_into()?),
            Toml::Array(items) => Self::List(
                items
                    .into_iter()
                    .map(Self::try_from)
                    .collect::<Result<_, _>>()?,
            ),
            Toml::Table(table) => {
                let entry = |(name, value): (String, Toml)| match Self::try_from(value) {
                    Ok(value) => Ok((name, value)),
                    Err(cause) => Err(format!("`{name}` is {cause}")),
                };
                Self::Table(table.into_iter().map(entry).collect::<Result<_, _>>()?)
            }
        })
    }
}

/// Returns `{{ expression` if the whole of `text` is `{{ expression | tojson }}`.
fn expression_before_tojson(text: &str) -> Option<&str> {
    let head = text.strip_suffix("}}")?.trim_end().strip_suffix("tojson")?;
    let head = head.trim_end().strip_suffix('|')?;
    (head.starts_with("{{") && !head.contains("}}")).then_some(head)
}

impl Document {
    pub fn templates(&self) -> Vec<&Template> {
        match self {
            Self::Literal(_) => Vec::new(),
            Self::Text(template) | Self::Json(template) => vec![template],
            Self::List(items) => items.iter().flat_map(Self::templates).collect(),
            Self::Table(entries) => entries
                .iter()
                .flat_map(|(_, item)| item.templates())
                .collect(),
        }
    }

    /// Returns the document with each `"{{ name }}"` standing for the value itself, as if it ended
    /// in `| tojson`.
    pub fn with_whole_values(self) -> Self {
        match self {
            Self::Text(template) if template.sole_variable().is_some() => Self::Json(template),
            Self::List(items) => {
                Self::List(items.into_iter().map(Self::with_whole_values).collect())
            }
            Self::Table(entries) => {
                let entry = |(name, item): (String, Self)| (name, item.with_whole_values());
                Self::Table(entries.into_iter().map(entry).collect())
            }
            other => other,
        }
    }

    /// Returns whether some value in the document is the variable `name` and nothing else.
    pub fn has_whole(&self, name: &str) -> bool {
        let mut templates = self.templates().into_iter();
        templates.any(|template| template.sole_variable() == Some(name))
    }

    /// Returns the entries of a table, or none for any other document.
    pub fn entries(&self) -> &[(String, Self)] {
        match self {
            Self::Table(entries) => entries,
            _ => &[],
        }
    }

    /// Renders a template as its text, and any other document as its JSON.
    pub fn text(&self, fields: &Fields<'_>) -> Result<String, String> {
        if let Self::Text(template) = self {
            return template.render(fields);
        }
        let mut json = Vec::new();
        self.write_json(fields, &mut json)?;
        String::from_utf8(json).map_err(|error| error.to_string())
    }

    /// Renders the entries of a table as the names and values of a form.
    pub fn pairs(&self, fields: &Fields<'_>) -> Result<Vec<(&str, String)>, String> {
        let mut pairs = Vec::with_capacity(self.entries().len());
        for (name, item) in self.entries() {
            let text = item
                .text(fields)
                .map_err(|cause| format!("{name}: {cause}"))?;
            pairs.push((name.as_str(), text));
        }
        Ok(pairs)
    }

    pub fn json(&self, fields: &Fields<'_>) -> Result<serde_json::Value, String> {
        let mut json = Vec::new();
        self.write_json(fields, &mut json)?;
        serde_json::from_slice(&json).map_err(|error| error.to_string())
    }

    /// Appends the document as compact JSON.
    pub fn write_json(&self, fields: &Fields<'_>, out: &mut Vec<u8>) -> Result<(), String> {
        let quote = |text: &str, out: &mut Vec<u8>| {
            serde_json::to_writer(out, text).map_err(|error| error.to_string())
        };
        let column = |template: &Template| fields.json(template.sole_variable()?);
        match self {
            Self::Literal(json) => out.extend_from_slice(json.as_bytes()),
            Self::Text(template) => match column(template) {
                // A text column is quoted already, so it need not be decoded and quoted again.
                Some(json) if json.starts_with('"') => out.extend_from_slice(json.as_bytes()),
                _ => quote(&template.render(fields)?, out)?,
            },
            Self::Json(template) => match column(template) {
                Some(json) => out.extend_from_slice(json.as_bytes()),
                None => {
                    let json = template.render(fields)?;
                    serde_json::from_str::<IgnoredAny>(&json)
                        .map_err(|_| "not JSON after tojson")?;
                    out.extend_from_slice(json.as_bytes());
                }
            },
            Self::List(items) => {
                out.push(b'[');
                for (position, item) in items.iter().enumerate() {
                    if position > 0 {
                        out.push(b',');
                    }
                    item.write_json(fields, out)?;
                }
                out.push(b']');
            }
            Self::Table(entries) => {
                out.push(b'{');
                for (position, (name, item)) in entries.iter().enumerate() {
                    if position > 0 {
                        out.push(b',');
                    }
                    quote(name, out)?;
                    out.push(b':');
                    item.write_json(fields, out)
                        .map_err(|cause| format!("{name}: {cause}"))?;
                }
                out.push(b'}');
            }
        }
        Ok(())
    }
}
