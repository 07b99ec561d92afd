//! The `sql` step: statements in one transaction, with job parameters bound.

use super::{Step, StepRun};
use crate::db::{Connection, DatabaseUrl, Dialect, Role, Sql, Value, split_named};
use crate::error::{Error, Result};
use crate::repository::Parameter;

pub(crate) struct SqlStep {
    pub url: DatabaseUrl,
    pub statements: Vec<String>,
}

impl Step for SqlStep {
    fn run(&self, run: &mut StepRun<'_>) -> Result<()> {
        let mut names = self
            .statements
            .iter()
            .flat_map(|statement| split_named(statement).0);
        if let Some((_, name)) = names.find(|(_, name)| run.parameter(name).is_none()) {
            return Err(Error::Failed(format!("there is no parameter `{name}`")));
        }
        let name = self.url.to_string();
        let mut connection =
            Connection::open(&self.url, Role::Source(None)).map_err(|error| error.about(&name))?;
        connection.run_until(&run.stop)?;
        let rows = connection.transaction(run.lease.repository().lease(), |connection| {
            let mut rows = 0;
            for statement in &self.statements {
                run.check()?;
                rows += connection.execute(&bound(
                    connection.dialect(),
                    statement,
                    run.parameters.as_slice(),
                ))?;
            }
            run.check().map(|()| rows)
        });
        // An interrupted statement reports that as a failure of its own.
        run.counters().write =
            rows.map_err(|error| run.check().err().unwrap_or(error.about(&name)))?;
        run.counters().commit += 1;
        Ok(())
    }
}

/// Binds each `:name` with its parameter's type. One that has no parameter is NULL.
pub(crate) fn bound<'a>(dialect: Dialect, statement: &str, parameters: &'a [Parameter]) -> Sql<'a> {
    let ((pieces, tail), mut sql) = (split_named(statement), Sql::default());
    for (text, name) in pieces {
        let Some(Parameter { value, class, .. }) =
            parameters.iter().find(|parameter| parameter.name == name)
        else {
            sql.push(text).bind(Value::Null);
            continue;
        };
        let kind = class.rsplit('.').next().unwrap_or_default();
        sql.push(text).bind(match kind {
            "Long" | "Integer" => value.parse().map_or(Value::Null, Value::Int),
            "Double" => value.parse().map_or(Value::Null, Value::Real),
            "Boolean" if dialect != Dialect::Postgres => Value::Int((value == "true").into()),
            _ => value.into(),
        });
        // PostgreSQL does not convert bound text by itself.
        sql.push(match (dialect, kind) {
            (Dialect::Postgres, "Boolean") => "::boolean",
            (Dialect::Postgres, "LocalDate") => "::date",
            (Dialect::Postgres, "LocalTime") => "::time",
            (Dialect::Postgres, "LocalDateTime") => "::timestamp",
            _ => "",
        });
    }
    sql.push(tail);
    sql
}
