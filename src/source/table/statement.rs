//! The user's own SQL, with each `:name` bound and never pasted in.

use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::NaiveDateTime;
use serde_json::json;
use uuid::Uuid;

use super::codec::Kind;
use super::schema::Column;
use crate::config::ConfigLocation;
use crate::db::{Connection, Dialect, Sql, Value, split_named};
use crate::error::{Error, Result, suggest};
use crate::message::{Ended, Status};
use crate::template::{Fields, Template, Variables};

/// What a `:name` stands for.
enum Binding {
    Column(Box<Column>),
    /// One of pitcher's own names.
    Own(&'static str),
}

impl Binding {
    fn find(name: &str, columns: &[&Column], own_names: &[&'static str]) -> Result<Self, String> {
        let column = |name: &str| {
            let column = columns.iter().rfind(|column| column.name == name)?;
            Some(Self::Column(Box::new((*column).clone())))
        };
        let own = |name: &str| {
            own_names
                .iter()
                .copied()
                .find(|own| *own == name)
                .map(Self::Own)
        };
        match (column(name), own(name)) {
            (Some(_), Some(_)) => Err(format!(
                "`:{name}` is both a column and one of pitcher's own names. \
                 Write `:row_{name}` for the column, or `:pitcher_{name}` for pitcher's value"
            )),
            (Some(binding), None) | (None, Some(binding)) => Ok(binding),
            (None, None) => {
                let prefixed = name.strip_prefix("row_").and_then(column);
                prefixed
                    .or_else(|| name.strip_prefix("pitcher_").and_then(own))
                    .ok_or_else(|| {
                        let known = columns
                            .iter()
                            .map(|column| column.name.as_str())
                            .chain(own_names.iter().copied());
                        format!(
                            "there is nothing to bind to `:{name}`. {}",
                            suggest(name, known)
                        )
                    })
            }
        }
    }
}

pub(super) struct Statement {
    /// Each stretch of text, with what is bound after it.
    pieces: Vec<(String, Binding)>,
    tail: String,
    /// The columns that it binds.
    pub variables: Variables,
}

impl Statement {
    /// `own_names` may be bound besides `columns`.
    pub fn parse(
        text: &str,
        columns: &[&Column],
        own_names: &[&'static str],
    ) -> Result<Self, String> {
        let (pieces, tail) = split_named(text);
        let piece = |(text, name): (&str, &str)| {
            Ok((text.to_owned(), Binding::find(name, columns, own_names)?))
        };
        let pieces = pieces
            .into_iter()
            .map(piece)
            .collect::<Result<Vec<_>, String>>()?;
        let variables =
            Variables::from_iter(pieces.iter().filter_map(|(_, binding)| match binding {
                Binding::Column(column) => Some(&column.name),
                Binding::Own(_) => None,
            }));
        Ok(Self {
            pieces,
            tail: tail.to_owned(),
            variables,
        })
    }

    /// The statement for a row. A column that `fields` lacks is NULL.
    pub fn bound(&self, dialect: Dialect, fields: &Fields<'_>) -> Sql<'static> {
        self.bound_with(dialect, fields, |_| Value::Null, str::to_owned)
    }

    /// `own` gives the value of each of pitcher's own names. `edit` may change the text, but sees no value.
    fn bound_with(
        &self,
        dialect: Dialect,
        fields: &Fields<'_>,
        own: impl Fn(&str) -> Value<'static>,
        edit: impl Fn(&str) -> String,
    ) -> Sql<'static> {
        let mut sql = Sql::default();
        for (text, binding) in &self.pieces {
            let (value, cast) = match binding {
                Binding::Column(column) => {
                    (value_of(column, dialect, fields), column.cast.1.as_str())
                }
                Binding::Own(name) => (own(name), if *name == "now" { "::timestamp" } else { "" }),
            };
            // PostgreSQL does not convert bound text by itself.
            sql.push(&edit(text))
                .bind(value)
                .push(if dialect == Dialect::Postgres {
                    cast
                } else {
                    ""
                });
        }
        sql.push(&edit(&self.tail)).push("\n");
        sql
    }
}

/// A column's value in the payload, as its database had it.
fn value_of(column: &Column, dialect: Dialect, fields: &Fields<'_>) -> Value<'static> {
    let Some(json) = fields.json(&column.name).filter(|json| json != "null") else {
        return Value::Null;
    };
    let text = fields.text(&column.name).unwrap_or_default();
    let is_number = match column.kind {
        Kind::Json => return json.into_owned().into(),
        Kind::Binary => {
            return Value::Bytes(BASE64_STANDARD.decode(text).unwrap_or_default().into());
        }
        // The payload has SQLite's decimal as a string, and SQLite ranks any text above any number.
        Kind::Decimal => true,
        _ => !json.starts_with('"'),
    };
    match (text.parse::<i64>(), text.parse::<f64>()) {
        (Ok(number), _) if is_number => Value::Int(number),
        (_, Ok(number)) if is_number && dialect == Dialect::Sqlite => Value::Real(number),
        _ => text.into(),
    }
}

/// When rows are settled, by the source's clock.
pub(super) struct SourceTime {
    now: String,
    month: String,
}

impl SourceTime {
    pub fn new(now: NaiveDateTime) -> Self {
        Self {
            now: now.format("%Y-%m-%d %H:%M:%S").to_string(),
            month: now.format("%Y%m").to_string(),
        }
    }

    /// What `mark` sees besides the row, as a JSON object.
    pub fn for_templates(&self, ended: &Ended<'_>) -> String {
        let outcome = ended.outcome;
        let result = json!({ "status": outcome.status, "response": outcome.response, "attempts": outcome.attempts, "gateway": ended.gateway });
        own_names(&self.now, &result)
    }

    /// The same for a made-up message, to try `mark` with.
    pub fn sample(status: Status) -> String {
        own_names("2025-01-15 09:30:00", &json!({ "status": status }))
    }
}

fn own_names(now: &str, result: &serde_json::Value) -> String {
    let pitcher = json!({ "now": now, "result": result });
    json!({ "now": now, "result": result, "pitcher": pitcher }).to_string()
}

/// A statement that runs for each message, in the transaction that takes its row away.
pub(super) struct OnResult {
    text: String,
    statement: Statement,
    /// Whether it is an INSERT, UPDATE or DELETE, which names the table that it writes and can be explained.
    pub is_plain_write: bool,
}

impl OnResult {
    const NAMES: [&str; 6] = [
        "result_status",
        "result_response",
        "result_attempts",
        "result_gateway",
        "message_id",
        "now",
    ];
    /// The only template there is: a table's name cannot be bound, and row text must never be pasted.
    const MONTH: &str = "{{ month }}";

    pub fn all(
        texts: &[String],
        columns: &[&Column],
        location: &ConfigLocation,
    ) -> Result<Vec<Self>> {
        let one = |text: &String| {
            let text = text.replace("{{month}}", Self::MONTH);
            if Template::try_from(text.replace(Self::MONTH, ""))
                .is_ok_and(|rest| !rest.variables().is_empty())
            {
                return Err(location
                    .error("only {{ month }} is filled in here. Write :name to bind a column"));
            }
            let verb = text
                .split_whitespace()
                .next()
                .unwrap_or_default()
                .to_ascii_uppercase();
            let statement = Statement::parse(&text, columns, &Self::NAMES)
                .map_err(|cause| location.error(cause))?;
            let is_plain_write = ["INSERT", "REPLACE", "UPDATE", "DELETE"].contains(&verb.as_str());
            Ok::<_, Error>(Self {
                text,
                statement,
                is_plain_write,
            })
        };
        texts.iter().map(one).collect()
    }

    /// The statement as the user wrote it, with the month filled in.
    pub fn text(&self, moment: &SourceTime) -> String {
        self.text.replace(Self::MONTH, &moment.month)
    }

    /// The first name in it that changes with the month.
    pub fn monthly_name(&self, moment: &SourceTime) -> Option<String> {
        let (before, after) = self.text.split_once(Self::MONTH)?;
        let ends_name = |character: char| !character.is_alphanumeric() && character != '_';
        Some(format!(
            "{}{}{}",
            before.rsplit(ends_name).next()?,
            moment.month,
            after.split(ends_name).next()?
        ))
    }

    pub fn for_message(
        &self,
        dialect: Dialect,
        ended: &Ended<'_>,
        moment: &SourceTime,
    ) -> Sql<'static> {
        let (message, outcome) = (ended.message, ended.outcome);
        let own = |name: &str| match name {
            "result_status" => outcome.status.name().into(),
            "result_response" => outcome.response.to_string().into(),
            "result_attempts" => outcome.attempts.into(),
            "result_gateway" => ended.gateway.to_owned().into(),
            "message_id" => message.id.to_string().into(),
            _ => moment.now.clone().into(),
        };
        let fields = self
            .statement
            .variables
            .over(&message.row.payload, message.id)
            .with(message.payload());
        self.statement.bound_with(dialect, &fields, own, |text| {
            text.replace(Self::MONTH, &moment.month)
        })
    }

    /// Has the server check the statement without running it.
    pub fn explain(&self, connection: &mut Connection, moment: &SourceTime) -> Result<()> {
        let fields = self.statement.variables.over("{}", Uuid::nil());
        let edit = |text: &str| text.replace(Self::MONTH, &moment.month);
        let statement =
            self.statement
                .bound_with(connection.dialect(), &fields, |_| Value::Null, edit);
        connection.each(Sql::raw("EXPLAIN ").append(&statement), |_| ())
    }
}
