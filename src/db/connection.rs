//! One connection to any of the three databases, with a deadline on every statement.

use std::num::NonZeroU32;
use std::pin::pin;
use std::time::Duration;

use chrono::Utc;
use chrono_tz::Tz;
use diesel::QueryResult;
use diesel::connection::{Connection as _, SimpleConnection};
use diesel::sqlite::{ProgressDecision, SqliteConnection};
use diesel_async::{AsyncConnectionCore, AsyncMysqlConnection, AsyncPgConnection, SimpleAsyncConnection};
use futures_util::future::join_all;
use futures_util::{Stream, StreamExt};
use tokio::runtime::Runtime;
use tokio::time::timeout;

use super::errors::classify;
use super::{DatabaseUrl, Dialect, Record, Sql, mysql, postgres, sqlite};
use crate::error::{Error, Result};
use crate::stop::Stop;

const CONNECT_DEADLINE: Duration = Duration::from_secs(4);
/// Short enough to be at work again within ten seconds of a network that swallowed a statement.
pub(super) const STATEMENT_DEADLINE: Duration = Duration::from_secs(8);

/// Whose database it is. A source belongs to someone else, so it is never created or reconfigured.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Repository,
    /// With the zone that its times are in, if that is not the server's own.
    Source(Option<Tz>),
}

enum Driver {
    Sqlite(SqliteConnection),
    Postgres(Box<AsyncPgConnection>, Reactor),
    Mysql(AsyncMysqlConnection, Reactor),
}

/// Drives one asynchronous connection on the calling thread.
struct Reactor(Option<Runtime>);

impl Reactor {
    fn new() -> Result<Self> {
        Ok(Self(Some(tokio::runtime::Builder::new_current_thread().enable_all().build()?)))
    }

    /// Runs `action` at `stop`, if a statement is being waited for then.
    fn on(&self, stop: Stop, action: impl Future<Output = ()> + Send + 'static) {
        self.0.as_ref().map(|runtime| {
            runtime.spawn(async move {
                stop.requested().await;
                action.await;
            })
        });
    }

    /// `None` once `deadline` has passed.
    fn wait<T>(&self, deadline: Duration, work: impl Future<Output = T>) -> Option<T> {
        self.0.as_ref()?.block_on(async { timeout(deadline, work).await.ok() })
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        // A plain drop would wait for a name lookup that hangs.
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

pub(crate) struct Connection {
    driver: Driver,
    pub(super) deadline: Duration,
    /// A transaction pooler may hand each transaction to another server session.
    pooled: bool,
    in_transaction: bool,
    pub(super) broken: bool,
    pub(super) timed_out: bool,
    /// That of the last statement that the server refused.
    pub(super) sqlstate: Option<String>,
}

impl Connection {
    pub fn open(url: &DatabaseUrl, role: Role) -> Result<Self> {
        let silent = || Error::Unavailable(format!("no answer within {CONNECT_DEADLINE:?}"));
        let (driver, pooled) = match url {
            DatabaseUrl::Sqlite(path) => (Driver::Sqlite(sqlite::connect(path, role)?), false),
            DatabaseUrl::Postgres(url) => {
                let reactor = Reactor::new()?;
                let connected = reactor.wait(CONNECT_DEADLINE, postgres::connect(url));
                let (connection, pooled) = connected.ok_or_else(silent)??;
                (Driver::Postgres(connection.into(), reactor), pooled)
            }
            DatabaseUrl::Mysql(url) => {
                let reactor = Reactor::new()?;
                let connected = reactor.wait(CONNECT_DEADLINE, mysql::connect(url, role));
                (Driver::Mysql(connected.ok_or_else(silent)??, reactor), false)
            }
        };
        let mut connection = Self {
            driver,
            deadline: STATEMENT_DEADLINE,
            pooled,
            in_transaction: false,
            broken: false,
            timed_out: false,
            sqlstate: None,
        };
        if let Role::Source(Some(zone)) = role {
            connection.set_zone(zone)?;
        }
        Ok(connection)
    }

    pub fn dialect(&self) -> Dialect {
        match self.driver {
            Driver::Sqlite(_) => Dialect::Sqlite,
            Driver::Postgres(..) => Dialect::Postgres,
            Driver::Mysql(..) => Dialect::Mysql,
        }
    }

    pub fn is_pooled(&self) -> bool {
        self.pooled
    }

    /// Has the server's clock, and whatever it writes for us, go by `zone`.
    fn set_zone(&mut self, zone: Tz) -> Result<()> {
        let offset = Utc::now().with_timezone(&zone).format("%:z");
        match self.dialect() {
            Dialect::Sqlite => Ok(()),
            Dialect::Postgres => self.script(&format!("SET TIME ZONE '{zone}'")),
            // Most MySQL servers lack the tables of named zones.
            Dialect::Mysql => self.script(&format!(
                "SET time_zone = IF(CONVERT_TZ(NOW(), '+00:00', '{zone}') IS NULL, '{offset}', '{zone}')"
            )),
        }
    }

    /// Lets statements take any time, until `stop`. That also ends the one that the server is running.
    pub fn run_until(&mut self, stop: &Stop) -> Result<()> {
        self.deadline = Duration::from_secs(365 * 86_400);
        let stop = stop.clone();
        match &mut self.driver {
            Driver::Sqlite(sqlite) => sqlite.on_progress(NonZeroU32::MIN.saturating_add(10_000), move || {
                match stop.is_requested() {
                    true => ProgressDecision::Interrupt,
                    false => ProgressDecision::Continue,
                }
            }),
            Driver::Postgres(pg, reactor) => {
                let (token, tls) = (pg.cancel_token(), postgres::unverified_tls()?);
                reactor.on(stop, async move { _ = token.cancel_query(tls).await });
            }
            Driver::Mysql(my, reactor) => {
                let token = my.cancel_token();
                reactor.on(stop, async move { _ = token.cancel_query().await });
            }
        }
        Ok(())
    }

    /// Shortens the deadline of the statements that follow.
    pub fn hurry(&mut self, deadline: Duration) {
        self.deadline = self.deadline.min(deadline);
    }

    /// Runs statements that bind nothing.
    pub fn script(&mut self, text: &str) -> Result<()> {
        let result = match &mut self.driver {
            Driver::Sqlite(sqlite) => Some(sqlite.batch_execute(text)),
            Driver::Postgres(pg, reactor) => reactor.wait(self.deadline, pg.batch_execute(text)),
            Driver::Mysql(my, reactor) => reactor.wait(self.deadline, my.batch_execute(text)),
        };
        self.judge(result)
    }

    /// Returns how many rows the statement matched.
    pub fn execute(&mut self, statement: &Sql<'_>) -> Result<usize> {
        self.in_one_session(|this| {
            let result = match &mut this.driver {
                Driver::Sqlite(sqlite) => Some(sqlite.execute_returning_count(statement)),
                Driver::Postgres(pg, reactor) => {
                    reactor.wait(this.deadline, pg.execute_returning_count(statement))
                }
                Driver::Mysql(my, reactor) => {
                    reactor.wait(this.deadline, my.execute_returning_count(statement))
                }
            };
            this.judge(result)
        })
    }

    /// Runs statements inside a transaction. PostgreSQL gets them all before it has answered one.
    pub fn execute_all(&mut self, statements: &[Sql<'_>]) -> Result<()> {
        let (Driver::Postgres(pg, reactor), false) = (&self.driver, self.pooled) else {
            return statements.iter().try_for_each(|statement| self.execute(statement).map(drop));
        };
        let start = |statement| (&**pg).execute_returning_count(statement);
        // Unconstrained, since being made to yield could let a later statement overtake.
        let all = tokio::task::unconstrained(join_all(statements.iter().map(start)));
        let results = reactor.wait(self.deadline, all);
        self.judge(results.map(|results| results.into_iter().try_for_each(|result| result.map(drop))))
    }

    /// Visits each row of the result as it arrives.
    pub fn each(&mut self, query: &Sql<'_>, mut visit: impl FnMut(&Record)) -> Result<()> {
        self.load(query, &mut Record::default(), &mut visit)
    }

    /// The names of the columns of a result that has exactly one row.
    pub fn column_names(&mut self, query: &Sql<'_>) -> Result<Vec<String>> {
        let mut record = Record::default();
        record.names = Some(Vec::new());
        self.load(query, &mut record, &mut |_| ())?;
        Ok(record.names.unwrap_or_default())
    }

    fn load(&mut self, query: &Sql<'_>, record: &mut Record, visit: &mut dyn FnMut(&Record)) -> Result<()> {
        self.in_one_session(|this| {
            let result = match &mut this.driver {
                Driver::Sqlite(connection) => Some(sqlite::each(connection, query, record, visit)),
                Driver::Postgres(pg, reactor) => {
                    reactor.wait(this.deadline, stream(pg.load(query), postgres::decode, record, visit))
                }
                Driver::Mysql(my, reactor) => {
                    reactor.wait(this.deadline, stream(my.load(query), mysql::decode, record, visit))
                }
            };
            this.judge(result)
        })
    }

    pub fn all<T>(
        &mut self,
        query: &Sql<'_>,
        mut convert: impl FnMut(&Record) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut rows = Vec::new();
        self.each(query, |record| rows.push(convert(record)))?;
        rows.into_iter().collect()
    }

    pub fn first<T>(
        &mut self,
        query: &Sql<'_>,
        convert: impl FnMut(&Record) -> Result<T>,
    ) -> Result<Option<T>> {
        Ok(self.all(query, convert)?.into_iter().next())
    }

    /// The first cell of the result. No row and NULL read as zero.
    pub fn number(&mut self, query: &Sql<'_>) -> Result<i64> {
        Ok(self.first(query, |record| record.int(0))?.unwrap_or_default())
    }

    /// Runs `work` in a transaction. A server ends it if this process is silent for `idle_limit`,
    /// so that a frozen master cannot keep its locks from its successor.
    pub fn transaction<T>(
        &mut self,
        idle_limit: Duration,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let (begin, after) = match self.dialect() {
            Dialect::Sqlite => ("BEGIN IMMEDIATE".to_owned(), ""),
            Dialect::Postgres => {
                let limit = idle_limit.as_millis();
                let begin = "BEGIN ISOLATION LEVEL READ COMMITTED";
                (format!("{begin}; SET LOCAL idle_in_transaction_session_timeout = {limit}"), "")
            }
            Dialect::Mysql => (
                format!("SET wait_timeout = {}; START TRANSACTION", idle_limit.as_secs().max(1)),
                "; SET wait_timeout = DEFAULT",
            ),
        };
        self.script(&begin)?;
        self.in_transaction = true;
        let result = work(self).and_then(|value| {
            self.script(&format!("COMMIT{after}"))?;
            Ok(value)
        });
        if result.is_err() && !self.broken && self.script(&format!("ROLLBACK{after}")).is_err() {
            self.broken = true;
        }
        self.in_transaction = false;
        result
    }

    /// Opens a transaction that lasts as long as the connection, to keep one session of a pooler.
    pub fn pin(&mut self) -> Result<()> {
        self.in_transaction = true;
        self.script("BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = 0")
    }

    /// Waits for a PostgreSQL notification, and says whether one came within `limit`.
    pub fn await_notification(&mut self, limit: Duration) -> Result<bool> {
        let Driver::Postgres(pg, reactor) = &mut self.driver else {
            return Ok(false);
        };
        match reactor.wait(limit, async { pin!(pg.notifications_stream()).next().await }) {
            None => Ok(false),
            Some(Some(notification)) => notification.map(|_| true).map_err(classify),
            Some(None) => Err(Error::Unavailable("the server closed the connection".to_owned())),
        }
    }

    /// A statement is prepared and run in two round trips, which a pooler must not separate.
    fn in_one_session<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.pooled && !self.in_transaction {
            self.transaction(STATEMENT_DEADLINE, work)
        } else {
            work(self)
        }
    }

    fn judge<T>(&mut self, result: Option<QueryResult<T>>) -> Result<T> {
        if let Some(Err(diesel::result::Error::DatabaseError(_, details))) = &result {
            self.sqlstate = details.sqlstate().map(|state| state.to_string());
        }
        self.timed_out = result.is_none();
        let result = match result {
            Some(result) => result.map_err(classify),
            None => Err(Error::Unavailable(format!("no answer within {:?}", self.deadline))),
        };
        self.broken |= matches!(result, Err(Error::Unavailable(_)));
        result
    }
}

async fn stream<R>(
    rows: impl Future<Output = QueryResult<impl Stream<Item = QueryResult<R>>>>,
    decode: impl Fn(&R, &mut Record),
    record: &mut Record,
    visit: &mut dyn FnMut(&Record),
) -> QueryResult<()> {
    let mut rows = pin!(rows.await?);
    while let Some(row) = rows.next().await {
        record.clear();
        decode(&row?, record);
        visit(record);
    }
    Ok(())
}
