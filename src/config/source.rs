//! `[jobs.NAME.source]`

use std::path::Path;

use serde::Deserialize;

use super::location::ConfigLocation;
use super::overlap::Neighbour;
use super::schedule::Zone;
use super::values;
use crate::db::DatabaseUrl;
use crate::error::Result;
use crate::template::Document;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SourceSettings {
    pub url: DatabaseUrl,
    pub table: String,
    #[serde(default, deserialize_with = "values::names")]
    pub key: Vec<String>,
    #[serde(default, deserialize_with = "values::names")]
    pub columns: Vec<String>,
    #[serde(rename = "where")]
    pub filter: Option<String>,
    pub send_at: Option<String>,
    pub expires_at: Option<String>,
    pub created_at: Option<String>,
    pub urgent: Option<String>,
    pub mark: Option<Document>,
    pub select: Option<String>,
    pub recipients: Option<String>,
    #[serde(default, deserialize_with = "values::names")]
    pub on_result: Vec<String>,
    pub encoding: Option<Encoding>,
    pub timezone: Option<Zone>,
    #[serde(skip)]
    pub neighbours: Vec<Neighbour>,
}

impl SourceSettings {
    pub(super) fn settle(&mut self, location: &ConfigLocation, folder: &Path) -> Result<()> {
        values::require_table(self.mark.as_ref(), &location.child("mark"))?;
        if self.select.is_some() {
            location.refuse("columns", "`select` names the columns")?;
        }
        self.url.anchor(folder);
        Ok(())
    }

    pub fn marked_columns(&self) -> impl Iterator<Item = &str> {
        self.mark
            .iter()
            .flat_map(Document::entries)
            .map(|(column, _)| column.as_str())
    }

    /// Whether a value of `mark` depends on nothing but the status, so that a marked row can be known by it.
    pub fn tells_status(value: &Document) -> bool {
        value
            .templates()
            .iter()
            .all(|template| template.uses_only(&["result.status", "pitcher.result.status"]))
    }
}

pub(crate) fn is_word_break(character: char) -> bool {
    !character.is_alphanumeric() && character != '_'
}

/// The words in some SQL, among which are the names of its columns and tables.
pub(crate) fn words(sql: &str) -> impl Iterator<Item = &str> {
    sql.split(is_word_break).filter(|word| !word.is_empty())
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Encoding(pub &'static encoding_rs::Encoding);

impl TryFrom<String> for Encoding {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let encoding = crate::charset::named(&name);
        encoding
            .map(Self)
            .ok_or_else(|| format!("`{name}` is not an encoding. Use a name such as \"cp949\""))
    }
}
