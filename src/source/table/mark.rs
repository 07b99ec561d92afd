//! `mark`: updating a row instead of deleting it, and recognising the rows that were.

use indexmap::IndexMap;
use uuid::Uuid;

use super::domain::Domain;
use super::keys::KeyStatement;
use super::removal::Siblings;
use super::schema::{Column, TableSchema};
use super::statement::SourceTime;
use crate::config::{ConfigLocation, SourceSettings};
use crate::db::{Connection, Dialect, Sql};
use crate::error::{Error, Result, suggest};
use crate::message::{Key, Status};
use crate::phone::Region;
use crate::template::{Document, Variables};

/// pitcher's own names, which are also under `pitcher`.
const OWN_NAMES: [&str; 4] = ["message_id", "now", "result", "row"];
/// What is known of a result at start-up, at least in its form.
const FORESEEABLE: [&str; 6] = [
    "result.status",
    "now",
    "message_id",
    "pitcher.result.status",
    "pitcher.now",
    "pitcher.message_id",
];

pub(super) struct Mark {
    dialect: Dialect,
    values: Vec<(Column, Document)>,
    variables: Variables,
    /// The condition for a row that has not been marked. With a `where` there may be none.
    pub unmarked: Option<Sql<'static>>,
    /// Whether each row that it marks surely stops waiting, whatever the row holds.
    pub surely_ends_waiting: bool,
}

impl Mark {
    pub fn new(
        settings: &SourceSettings,
        region: Region,
        shape: &TableSchema,
        columns: &[&Column],
        location: &ConfigLocation,
    ) -> Result<Option<Self>> {
        let Some(document) = &settings.mark else {
            return Ok(None);
        };
        let templates = document.templates();
        let used = || templates.iter().flat_map(|template| template.variables());
        used()
            .try_for_each(|name| check_name(name, columns))
            .map_err(|cause| location.error(cause))?;
        let column = |(name, value): &(String, Document)| {
            Ok((
                shape.columns[shape.position(name, location)?].clone(),
                value.clone(),
            ))
        };
        let mut mark = Self {
            dialect: shape.dialect,
            values: document
                .entries()
                .iter()
                .map(column)
                .collect::<Result<_>>()?,
            variables: Variables::from_iter(used()).in_region(region),
            unmarked: None,
            surely_ends_waiting: false,
        };
        mark.refuse_misfits()
            .map_err(|cause| location.error(cause))?;
        mark.recognise(settings.filter.is_some())
            .map_err(|cause| location.error(cause))?;
        Ok(Some(mark))
    }

    /// What `value` gives for each status, unless it depends on the row or on the gateway's answer.
    fn foreseen(&self, value: &Document) -> Result<Vec<String>, String> {
        if !value
            .templates()
            .iter()
            .all(|template| template.uses_only(&FORESEEABLE))
        {
            return Ok(Vec::new());
        }
        let render = |status| {
            value.text(
                &self
                    .variables
                    .over("{}", Uuid::nil())
                    .with(&SourceTime::sample(status)),
            )
        };
        let mut texts = Status::ALL
            .into_iter()
            .map(render)
            .collect::<Result<Vec<_>, _>>()?;
        texts.sort();
        texts.dedup();
        Ok(texts)
    }

    /// A value that does not fit would be found only after its row was sent, or be stored as another.
    fn refuse_misfits(&self) -> Result<(), String> {
        for (column, value) in &self.values {
            for text in self.foreseen(value)? {
                if let Some(takes) = column.misfit(self.dialect, &text) {
                    let name = &column.name;
                    return Err(format!(
                        "column `{name}` cannot hold \"{text}\". It takes {takes}"
                    ));
                }
            }
        }
        Ok(())
    }

    /// A marked row is known by the columns whose values depend on nothing but the status. Beside a
    /// `where` all of them must match, so that no waiting row is hidden. Alone, the first decides.
    fn recognise(&mut self, has_filter: bool) -> Result<(), String> {
        let mut telling = Vec::new();
        for (column, value) in self
            .values
            .iter()
            .filter(|(_, value)| SourceSettings::tells_status(value))
        {
            telling.push((column, self.foreseen(value)?));
        }
        let is_null = |column: &Column, text: &String| column.takes_as_null(text);
        let is_whole_mark = self.values.len() == 1 && !has_filter;
        if !has_filter {
            telling.retain(|(column, texts)| {
                is_whole_mark || !texts.iter().all(|text| is_null(column, text))
            });
            telling.truncate(1);
        }
        // A new row often holds NULL too, so NULL counts only beside another value, or as the whole mark.
        let null_counts = telling.iter().any(|(column, texts)| {
            is_whole_mark && texts.len() == 1 || !texts.iter().any(|text| is_null(column, text))
        });
        if telling.is_empty() {
            self.unmarked =
                (!has_filter).then(|| Sql::raw(format!("{} IS NULL", self.values[0].0.quoted)));
            return Ok(());
        }
        let mut unmarked = Sql::raw("(1 = 0");
        for (column, texts) in telling {
            unmarked.push(" OR (1 = 0");
            for text in texts {
                if !is_null(column, &text) {
                    column.push_holds(unmarked.push(" OR "), self.dialect, &text);
                } else if null_counts {
                    unmarked.push(&format!(" OR {} IS NULL", column.quoted));
                }
            }
            unmarked.push(") IS NOT TRUE");
        }
        unmarked.push(")");
        (self.unmarked, self.surely_ends_waiting) = (Some(unmarked), null_counts);
        Ok(())
    }

    /// Has the server check the grant, and convert each value that is known beforehand.
    pub fn try_on(&self, connection: &mut Connection, shape: &TableSchema) -> Result<()> {
        let mut update = Sql::raw(format!(
            "EXPLAIN UPDATE {} SET {} WHERE 1 = 0",
            shape.quoted,
            self.unchanged()
        ));
        if let Some(unmarked) = &self.unmarked {
            update.push(" AND ").append(unmarked);
        }
        connection.each(&update, |_| ())?;
        if self.dialect != Dialect::Postgres {
            return Ok(());
        }
        for (column, value) in &self.values {
            for text in self.foreseen(value).map_err(Error::Failed)? {
                let mut convert = Sql::raw("SELECT (");
                column.bind_text(&mut convert, &text);
                connection
                    .each(convert.push(")::text"), |_| ())
                    .map_err(|error| {
                        error.about(&format!("column `{}` cannot hold \"{text}\"", column.name))
                    })?;
            }
        }
        Ok(())
    }

    /// Assignments that change nothing, to try a write with.
    pub fn unchanged(&self) -> String {
        self.list(|_, column| format!("{0} = {0}", column.quoted))
    }

    fn list(&self, item: impl Fn(usize, &Column) -> String) -> String {
        let items = self
            .values
            .iter()
            .enumerate()
            .map(|(location, (column, _))| item(location, column));
        items.collect::<Vec<_>>().join(", ")
    }

    /// Keeps a row's values in MySQL's session variables, for [`Self::undo`].
    pub fn remember(
        &self,
        connection: &mut Connection,
        shape: &TableSchema,
        key: &Key,
    ) -> Result<()> {
        let columns = self.list(|_, column| column.quoted.clone());
        let variables = self.list(|location, _| format!("@pitcher_{location}"));
        let mut select = Sql::raw(format!(
            "SELECT {columns} INTO {variables} FROM {} WHERE ",
            shape.quoted
        ));
        shape.push_key_is(&mut select, key);
        connection.execute(&select).map(drop)
    }

    /// Takes the mark off a row of a table that cannot roll back.
    pub fn undo(&self, connection: &mut Connection, shape: &TableSchema, key: &Key) -> Result<()> {
        let assignments =
            self.list(|location, column| format!("{} = @pitcher_{location}", column.quoted));
        // IGNORE lets a strict server store a zero date again.
        let mut update = Sql::raw(format!(
            "UPDATE IGNORE {} SET {assignments} WHERE ",
            shape.quoted
        ));
        shape.push_key_is(&mut update, key);
        connection.execute(&update).map(drop)
    }

    /// Rows that get the same values share a statement.
    pub fn apply(
        &self,
        connection: &mut Connection,
        shape: &TableSchema,
        rows: &[Siblings<'_>],
        moment: &SourceTime,
    ) -> Result<()> {
        let mut groups: IndexMap<Vec<String>, Vec<&Key>> = IndexMap::new();
        for siblings in rows {
            // A row with several recipients counts as sent if any of them was.
            let ended = siblings
                .iter()
                .find(|ended| ended.outcome.status == Status::Sent)
                .unwrap_or(&siblings[0]);
            let extras = if self.variables.is_empty() {
                String::new()
            } else {
                moment.for_templates(ended)
            };
            let fields = self.variables.of(ended.message).with(&extras);
            let texts = self
                .values
                .iter()
                .map(|(_, value)| value.text(&fields))
                .collect::<Result<_, _>>();
            let texts = texts.map_err(|cause| Error::Failed(format!("mark: {cause}")))?;
            groups
                .entry(texts)
                .or_default()
                .push(&ended.message.row.key);
        }
        for (texts, keys) in groups {
            let mut assignments = Sql::default();
            for (location, ((column, _), text)) in self.values.iter().zip(texts).enumerate() {
                // The server judges other values itself, but MySQL would take a number as a label's position.
                if let Domain::Enum(_) = column.domain
                    && let Some(takes) = column.misfit(self.dialect, &text)
                {
                    return Err(Error::Failed(format!(
                        "mark: column `{}` takes {takes}",
                        column.name
                    )));
                }
                assignments
                    .push(if location == 0 { "" } else { ", " })
                    .push(&column.quoted)
                    .push(" = ");
                column.bind_text(&mut assignments, &text);
            }
            connection.execute_all(&shape.by_keys(&KeyStatement::Update(assignments), &keys))?;
        }
        Ok(())
    }
}

fn check_name(name: &str, columns: &[&Column]) -> Result<(), String> {
    let column_names = || columns.iter().map(|column| column.name.as_str());
    if OWN_NAMES.contains(&name) && column_names().any(|column| column == name) {
        let row = if name == "row" { "pitcher.row" } else { "row" };
        return Err(format!(
            "`{name}` is both a column and one of pitcher's own names. \
             Write `{row}.{name}` for the column, or `pitcher.{name}` for pitcher's value"
        ));
    }
    let known = || column_names().chain(OWN_NAMES).chain(["pitcher"]);
    match known().any(|known| known == name) {
        true => Ok(()),
        false => Err(format!("unknown name `{name}`. {}", suggest(name, known()))),
    }
}
