//! `[jobs.NAME.source]`

use std::path::Path;

use serde::Deserialize;

use super::schedule::Zone;
use super::{Place, values};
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
}

impl SourceSettings {
    pub(super) fn settle(&mut self, place: &Place, folder: &Path) -> Result<()> {
        values::require_table(self.mark.as_ref(), &place.child("mark"))?;
        if self.select.is_some() {
            place.refuse("columns", "`select` names the columns")?;
        }
        self.url.anchor(folder);
        Ok(())
    }
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Encoding(pub &'static encoding_rs::Encoding);

impl TryFrom<String> for Encoding {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let encoding = crate::charset::named(&name);
        encoding.map(Self).ok_or_else(|| format!("`{name}` is not an encoding. Use a name such as \"cp949\""))
    }
}
