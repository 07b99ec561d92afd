//! Times in a source, judged by that database's own clock and zone.

use chrono::{NaiveDateTime, Utc};
use chrono_tz::Tz;

use super::enclosed;
use super::schema::TableSchema;
use super::spelling::Spelling;
use crate::config::{ConfigLocation, SourceSettings};
use crate::db::{Connection, Database, Dialect, Sql};
use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub(super) struct Clock {
    pub dialect: Dialect,
    /// A server's session is set to it. SQLite has no session, and its own zone is UTC.
    pub zone: Option<Tz>,
}

impl Clock {
    /// The wall clock.
    pub fn now(&self, connection: &mut Connection) -> Result<NaiveDateTime> {
        if self.dialect == Dialect::Sqlite {
            return Ok(Utc::now()
                .with_timezone(&self.zone.unwrap_or(Tz::UTC))
                .naive_local());
        }
        let now = connection.first(&Sql::raw("SELECT LOCALTIMESTAMP"), |row| {
            Ok(row.text(0).parse().ok())
        })?;
        now.flatten()
            .ok_or_else(|| Error::Failed("the server did not tell the time".to_owned()))
    }
}

/// The settings of a source that give a time for each row.
pub(super) struct Times {
    pub send_at: Option<Time>,
    pub expires_at: Option<Time>,
    pub created_at: Option<Time>,
}

impl Times {
    pub fn read(
        db: &Database,
        shape: &TableSchema,
        clock: Clock,
        settings: &SourceSettings,
        location: &ConfigLocation,
    ) -> Result<Self> {
        let read = |name: &str, setting: &Option<String>| {
            let Some(text) = setting else { return Ok(None) };
            let sql = shape
                .find(text)
                .map_or_else(|| enclosed(text), |column| column.quoted.clone());
            let location = location.child(name);
            let storage = db
                .run(|connection| Storage::of(connection, &shape.quoted, &sql))
                .map_err(|error| error.caused_by_setting(&location, &shape.list_of_columns()))?;
            match storage {
                Some(storage) => Ok(Some(Time {
                    sql,
                    storage,
                    clock,
                })),
                None => Err(location
                    .error("its type holds no date. Name a date, a timestamp, a number or text")),
            }
        };
        Ok(Self {
            send_at: read("send_at", &settings.send_at)?,
            expires_at: read("expires_at", &settings.expires_at)?,
            created_at: read("created_at", &settings.created_at)?,
        })
    }
}

/// The kind of type in which a time is stored.
#[derive(Clone, Copy, PartialEq)]
enum Storage {
    /// One of the server's own types for dates and times.
    Native,
    Number,
    /// Text, or anything in SQLite, where each value has its own type.
    Text,
}

impl Storage {
    /// Asks the server for the type of `sql`. `None` if that cannot hold a time.
    fn of(connection: &mut Connection, table: &str, sql: &str) -> Result<Option<Self>> {
        let value = format!("(SELECT {sql} FROM {table} WHERE 1 = 0)");
        let query = match connection.dialect() {
            Dialect::Sqlite => format!("SELECT COALESCE({value}, 'text')"),
            // COALESCE turns a domain into its base type.
            Dialect::Postgres => format!(
                "SELECT CASE typcategory WHEN 'N' THEN 'number' WHEN 'S' THEN 'text' \
                 ELSE CASE WHEN typname IN ('date', 'timestamp', 'timestamptz') THEN 'native' END END \
                 FROM pg_type WHERE oid = pg_typeof(COALESCE({value}, NULL))"
            ),
            // MySQL cannot name an expression's type. Numbers and times have coercibility 5, and only a
            // time changes its charset when it is mixed with a number.
            Dialect::Mysql => format!(
                "SELECT CASE WHEN COERCIBILITY({value}) <> 5 THEN 'text' \
                 WHEN CHARSET(COALESCE({value}, 0)) <> CHARSET({value}) THEN 'native' \
                 WHEN CHARSET({value}) = 'binary' THEN 'number' ELSE 'text' END"
            ),
        };
        Ok(
            match connection
                .first(&Sql::raw(query), |row| Ok(row.text(0)))?
                .as_deref()
            {
                Some("native") => Some(Self::Native),
                Some("number") => Some(Self::Number),
                Some("text") => Some(Self::Text),
                _ => None,
            },
        )
    }
}

/// A column or an expression that gives a time, which may also be empty or unreadable.
pub(super) struct Time {
    sql: String,
    storage: Storage,
    clock: Clock,
}

impl Time {
    /// Whether [`Self::has_come`] compares the value as it is stored, so that an index can serve it.
    pub fn can_use_index(&self) -> bool {
        self.storage == Storage::Native
    }

    /// The condition that the time has come, or is empty. It also holds for an unreadable value, so
    /// that the row is read and rejected, and does not wait unseen.
    pub fn has_come(&self) -> String {
        let time = &self.sql;
        match (self.storage, self.clock.dialect) {
            (Storage::Native, Dialect::Postgres) => format!("({time} IS NULL OR {time} <= now())"),
            (Storage::Native, _) => format!("({time} IS NULL OR {time} <= NOW(6))"),
            _ => format!("COALESCE({}, 0) <= 0", self.millis_until()),
        }
    }

    /// An integer, or NULL if the time is empty or unreadable.
    pub fn millis_until(&self) -> String {
        let time = &self.sql;
        match (self.storage, self.clock.dialect) {
            // The limits turn `infinity` into a number.
            (Storage::Native, Dialect::Postgres) => format!(
                "CAST(greatest(least(extract(epoch FROM {time}::timestamptz) - extract(epoch FROM now()), 1e10), -1e10) \
                 * CASE WHEN {time} IS NOT NULL THEN 1000 END AS BIGINT)"
            ),
            (Storage::Native, _) => {
                format!("(TIMESTAMPDIFF(MICROSECOND, NOW(6), {time}) DIV 1000)")
            }
            (Storage::Number, _) => self.spelling().millis_until_number(),
            (Storage::Text, _) => self.spelling().millis_until_text(),
        }
    }

    /// The condition that the value is neither a time nor empty. `None` if its type rules that out.
    pub fn is_unreadable(&self) -> Option<String> {
        // MySQL's own types can hold a date such as 2025-00-00.
        if (self.storage, self.clock.dialect) == (Storage::Native, Dialect::Postgres) {
            return None;
        }
        Some(format!(
            "({} IS NULL AND NOT {})",
            self.millis_until(),
            self.spelling().is_empty()
        ))
    }

    fn spelling(&self) -> Spelling<'_> {
        Spelling {
            dialect: self.clock.dialect,
            zone: self.clock.zone,
            value: &self.sql,
        }
    }
}
