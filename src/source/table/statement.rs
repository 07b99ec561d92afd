//! The user's own SQL, with each `:name` bound and never pasted in.

use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::NaiveDateTime;
use serde_json::json;
use uuid::Uuid;

use super::codec::Kind;
use super::shape::Column;
use crate::config::Place;
use crate::db::{Connection, Dialect, Sql, Value, split_named};
use crate::error::{Error, Result, suggest};
use crate::message::Ended;
use crate::template::{Fields, Template, Variables};

pub(super) struct Statement {
    /// Each stretch of text, with the name that follows it and that name's column.
    pieces: Vec<(String, String, Option<Column>)>,
    tail: String,
    pub variables: Variables,
}

impl Statement {
    /// `others` are the names that may be bound besides `columns`.
    pub fn parse(text: &str, columns: &[&Column], others: &[&str]) -> Result<Self, String> {
        let (pieces, tail) = split_named(text);
        let piece = |(text, name): (&str, &str)| {
            let column =
                columns.iter().rfind(|column| column.name == name).filter(|_| !others.contains(&name));
            if column.is_none() && !others.contains(&name) {
                let known = columns.iter().map(|column| column.name.as_str()).chain(others.iter().copied());
                return Err(format!("there is nothing to bind to `:{name}`. {}", suggest(name, known)));
            }
            Ok((text.to_owned(), name.to_owned(), column.copied().cloned()))
        };
        let pieces = pieces.into_iter().map(piece).collect::<Result<Vec<_>, _>>()?;
        let variables = pieces.iter().map(|(_, name, _)| name).collect();
        Ok(Self { pieces, tail: tail.to_owned(), variables })
    }

    /// A name that `fields` lacks is NULL. `edit` may change the text, but sees no value.
    pub fn bound(
        &self,
        dialect: Dialect,
        fields: &Fields<'_>,
        edit: impl Fn(&str) -> String,
    ) -> Sql<'static> {
        let mut sql = Sql::default();
        for (text, name, column) in &self.pieces {
            let json = fields.json(name);
            let value = match json.as_deref() {
                None | Some("null") => Value::Null,
                Some(json) => match (json.parse(), fields.text(name).unwrap_or_default()) {
                    (Ok(number), _) if column.as_ref().is_none_or(|column| column.kind != Kind::Json) => {
                        Value::Int(number)
                    }
                    (_, text) => match column.as_ref().map(|column| column.kind) {
                        Some(Kind::Binary) => {
                            Value::Bytes(BASE64_STANDARD.decode(text).unwrap_or_default().into())
                        }
                        Some(Kind::Json) => json.to_owned().into(),
                        _ => text.into(),
                    },
                },
            };
            sql.push(&edit(text)).bind(value);
            // PostgreSQL does not convert bound text by itself.
            if dialect == Dialect::Postgres {
                sql.push(
                    column
                        .as_ref()
                        .map_or(if name == "now" { "::timestamp" } else { "" }, |column| &column.cast.1),
                );
            }
        }
        sql.push(&edit(&self.tail)).push("\n");
        sql
    }
}

/// When rows are settled, by the source's clock.
pub(super) struct Moment {
    now: String,
    month: String,
}

impl Moment {
    pub fn new(now: NaiveDateTime) -> Self {
        Self { now: now.format("%Y-%m-%d %H:%M:%S").to_string(), month: now.format("%Y%m").to_string() }
    }

    /// What `mark` sees besides the row, as a JSON object.
    pub fn for_templates(&self, ended: &Ended<'_>) -> String {
        let outcome = ended.outcome;
        let result = json!({ "status": outcome.status, "response": outcome.response, "attempts": outcome.attempts, "gateway": ended.gateway });
        json!({ "now": self.now, "result": result }).to_string()
    }

    fn for_statements(&self, ended: &Ended<'_>) -> String {
        let outcome = ended.outcome;
        let values = [
            json!(outcome.status),
            json!(outcome.response),
            json!(outcome.attempts),
            json!(ended.gateway),
            json!(ended.message.id),
            json!(self.now),
        ];
        serde_json::Value::from_iter(OnResult::NAMES.into_iter().zip(values)).to_string()
    }
}

/// A statement that runs for each message, in the transaction that takes its row away.
pub(super) struct OnResult {
    statement: Statement,
    can_explain: bool,
}

impl OnResult {
    const NAMES: [&str; 6] =
        ["result_status", "result_response", "result_attempts", "result_gateway", "message_id", "now"];
    /// The only template there is: a table's name cannot be bound, and row text must never be pasted.
    const MONTH: &str = "{{ month }}";

    pub fn all(texts: &[String], columns: &[&Column], place: &Place) -> Result<Vec<Self>> {
        let one = |text: &String| {
            let text = text.replace("{{month}}", Self::MONTH);
            if Template::try_from(text.replace(Self::MONTH, ""))
                .is_ok_and(|rest| !rest.variables().is_empty())
            {
                return Err(place.error("only {{ month }} is filled in here. Write :name to bind a column"));
            }
            let verb = text.split_whitespace().next().unwrap_or_default().to_ascii_uppercase();
            let statement =
                Statement::parse(&text, columns, &Self::NAMES).map_err(|cause| place.error(cause))?;
            Ok::<_, Error>(Self {
                statement,
                can_explain: ["INSERT", "UPDATE", "DELETE"].contains(&verb.as_str()),
            })
        };
        texts.iter().map(one).collect()
    }

    pub fn for_message(&self, dialect: Dialect, ended: &Ended<'_>, moment: &Moment) -> Sql<'static> {
        let extras = moment.for_statements(ended);
        let fields = self.statement.variables.over(&ended.message.row.payload, ended.message.id);
        self.bound(dialect, &fields.with(ended.message.payload()).with(&extras), moment)
    }

    pub fn explain(&self, connection: &mut Connection, moment: &Moment) -> Result<()> {
        if !self.can_explain {
            return Ok(());
        }
        let statement =
            self.bound(connection.dialect(), &self.statement.variables.over("{}", Uuid::nil()), moment);
        connection.each(Sql::raw("EXPLAIN ").append(&statement), |_| ())
    }

    fn bound(&self, dialect: Dialect, fields: &Fields<'_>, moment: &Moment) -> Sql<'static> {
        self.statement.bound(dialect, fields, |text| text.replace(Self::MONTH, &moment.month))
    }
}
