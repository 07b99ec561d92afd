//! `mark`: updating a row instead of deleting it, and recognising the rows that were.

use indexmap::IndexMap;
use uuid::Uuid;

use super::keys::Action;
use super::removal::Siblings;
use super::shape::{Column, Shape};
use super::statement::Moment;
use crate::config::{Place, SourceSettings};
use crate::db::{Connection, Sql};
use crate::error::{Error, Result, suggest};
use crate::message::{Key, Status};
use crate::template::{Document, Variables};

pub(super) struct Mark {
    values: Vec<(Column, Document)>,
    variables: Variables,
    /// The condition for a row that has not been marked. With a `where` there may be none.
    pub unmarked: Option<Sql<'static>>,
}

impl Mark {
    pub fn new(
        settings: &SourceSettings,
        shape: &Shape,
        columns: &[&Column],
        place: &Place,
    ) -> Result<Option<Self>> {
        let Some(document) = &settings.mark else { return Ok(None) };
        let templates = document.templates();
        let known = || {
            columns
                .iter()
                .map(|column| column.name.as_str())
                .chain(["result", "now"])
                .chain(Variables::BUILT_IN)
        };
        let used = || templates.iter().flat_map(|template| template.variables());
        if let Some(wrong) = used().find(|name| !known().any(|known| known == *name)) {
            return Err(place.error(format!("unknown name `{wrong}`. {}", suggest(wrong, known()))));
        }
        let column = |(name, value): &(String, Document)| {
            Ok((shape.columns[shape.position(name, place)?].clone(), value.clone()))
        };
        let values = document.entries().iter().map(column).collect::<Result<_>>()?;
        let mut mark = Self { values, variables: used().collect(), unmarked: None };
        mark.unmarked = mark.recognise(settings.filter.is_some()).map_err(|cause| place.error(cause))?;
        Ok(Some(mark))
    }

    /// A marked row is known by the columns whose values depend on nothing but the status. Beside a
    /// `where` all of them must match, so that no waiting row is hidden. Alone, the first decides.
    fn recognise(&self, has_filter: bool) -> Result<Option<Sql<'static>>, String> {
        let is_telling = |value: &Document| {
            value.templates().iter().all(|template| template.uses_only(&["result.status"]))
        };
        let telling = self.values.iter().filter(|(_, value)| is_telling(value));
        let mut unmarked = Sql::raw("(1 = 0");
        let mut telling = telling.take(if has_filter { usize::MAX } else { 1 }).peekable();
        if telling.peek().is_none() {
            return Ok((!has_filter).then(|| Sql::raw(format!("{} IS NULL", self.values[0].0.quoted))));
        }
        for (column, value) in telling {
            let mut texts = Vec::new();
            for status in Status::ALL {
                let result = format!(r#"{{"result":{{"status":"{}"}}}}"#, status.name());
                texts.push(value.text(&self.variables.over(&result, Uuid::nil()))?);
            }
            texts.sort();
            texts.dedup();
            unmarked.push(" OR (1 = 0");
            for text in texts {
                column.bind_text(unmarked.push(" OR ").push(&column.quoted).push(" = "), text);
            }
            unmarked.push(") IS NOT TRUE");
        }
        unmarked.push(")");
        Ok(Some(unmarked))
    }

    /// Assignments that change nothing, to try the grant with.
    pub fn unchanged(&self) -> String {
        self.values
            .iter()
            .map(|(column, _)| format!("{0} = {0}", column.quoted))
            .collect::<Vec<_>>()
            .join(", ")
    }

    /// Rows that get the same values share a statement.
    pub fn apply(
        &self,
        connection: &mut Connection,
        shape: &Shape,
        rows: &[Siblings<'_>],
        moment: &Moment,
    ) -> Result<()> {
        let mut groups: IndexMap<Vec<String>, Vec<&Key>> = IndexMap::new();
        for siblings in rows {
            // A row with several recipients counts as sent if any of them was.
            let ended =
                siblings.iter().find(|ended| ended.outcome.status == Status::Sent).unwrap_or(&siblings[0]);
            let extras = if self.variables.is_empty() { String::new() } else { moment.for_templates(ended) };
            let fields = self.variables.of(ended.message).with(&extras);
            let texts = self.values.iter().map(|(_, value)| value.text(&fields)).collect::<Result<_, _>>();
            let texts = texts.map_err(|cause| Error::Failed(format!("mark: {cause}")))?;
            groups.entry(texts).or_default().push(&ended.message.row.key);
        }
        for (texts, keys) in groups {
            let mut assignments = Sql::default();
            for (place, ((column, _), text)) in self.values.iter().zip(texts).enumerate() {
                column.bind_text(
                    assignments.push(if place == 0 { "" } else { ", " }).push(&column.quoted).push(" = "),
                    text,
                );
            }
            connection.execute_all(&shape.by_keys(&Action::Update(assignments), &keys))?;
        }
        Ok(())
    }
}
