//! `on_result`: statements that run for each message, in the transaction that removes its row.

use uuid::Uuid;

use super::source_time::SourceTime;
use crate::config::ConfigLocation;
use crate::db::{Connection, Sql, Value};
use crate::error::Result;
use crate::message::Ended;
use crate::source::table::column::Column;
use crate::source::table::dialect::TableDialect;
use crate::source::table::user_sql::{BuiltIn, UserStatement};
use crate::template::Template;

/// This is the only template that a statement may have. It exists because a table's name cannot be
/// bound, and there are no others because a row's text must never be pasted into SQL.
const MONTH: &str = "{{ month }}";

pub(crate) struct OnResult {
    text: String,
    statement: UserStatement,
    /// Whether it is an INSERT, REPLACE, UPDATE or DELETE. Such a statement names the table that it
    /// writes to, and the database can check it without running it.
    pub is_plain_write: bool,
}

impl OnResult {
    pub fn parse_all(
        texts: &[String],
        columns: &[&Column],
        location: &ConfigLocation,
    ) -> Result<Vec<Self>> {
        texts
            .iter()
            .map(|text| Self::parse(text, columns, location))
            .collect()
    }

    fn parse(text: &str, columns: &[&Column], location: &ConfigLocation) -> Result<Self> {
        let text = text.replace("{{month}}", MONTH);
        if let Ok(rest) = Template::try_from(text.replace(MONTH, ""))
            && !rest.variables().is_empty()
        {
            return Err(
                location.error("only {{ month }} is filled in here. Write :name to bind a column")
            );
        }
        let statement = UserStatement::parse(&text, columns, &BuiltIn::ALL)
            .map_err(|cause| location.error(cause))?;
        let verb = text
            .split_whitespace()
            .next()
            .unwrap_or_default()
            .to_ascii_uppercase();
        Ok(Self {
            is_plain_write: ["INSERT", "REPLACE", "UPDATE", "DELETE"].contains(&verb.as_str()),
            text,
            statement,
        })
    }

    /// Returns the statement as the user wrote it, with the month filled in.
    pub fn text(&self, time: &SourceTime) -> String {
        self.text.replace(MONTH, &time.month)
    }

    /// Returns the first name in the statement that changes with the month.
    pub fn monthly_name(&self, time: &SourceTime) -> Option<String> {
        let (before, after) = self.text.split_once(MONTH)?;
        let ends_name = |character: char| !character.is_alphanumeric() && character != '_';
        let prefix = before.rsplit(ends_name).next()?;
        let suffix = after.split(ends_name).next()?;
        Some(format!("{prefix}{}{suffix}", time.month))
    }

    /// Returns the statement with the values of one message bound.
    pub fn for_message(
        &self,
        dialect: &dyn TableDialect,
        ended: &Ended<'_>,
        time: &SourceTime,
    ) -> Sql<'static> {
        let message = ended.message;
        let built_in_value = |built_in| match built_in {
            BuiltIn::ResultStatus => ended.outcome.status.name().into(),
            BuiltIn::ResultResponse => ended.outcome.response.to_string().into(),
            BuiltIn::ResultAttempts => ended.outcome.attempts.into(),
            BuiltIn::ResultGateway => ended.gateway.to_owned().into(),
            BuiltIn::MessageId => message.id.to_string().into(),
            BuiltIn::Now => time.now.clone().into(),
        };
        let variables = &self.statement.variables;
        let fields = variables
            .over(&message.row.payload, message.id)
            .with(message.payload());
        let fill_in_month = |text: &str| text.replace(MONTH, &time.month);
        self.statement
            .bind_with(dialect, &fields, built_in_value, fill_in_month)
    }

    /// Has the database check the statement without running it.
    pub fn check(
        &self,
        connection: &mut Connection,
        dialect: &dyn TableDialect,
        time: &SourceTime,
    ) -> Result<()> {
        let fields = self.statement.variables.over("{}", Uuid::nil());
        let fill_in_month = |text: &str| text.replace(MONTH, &time.month);
        let statement = self
            .statement
            .bind_with(dialect, &fields, |_| Value::Null, fill_in_month);
        dialect.check_statement(connection, &statement)
    }
}
