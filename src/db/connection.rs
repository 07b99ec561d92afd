//! One connection to any of the three databases, with a deadline on every statement.

use std::borrow::Cow;
use std::num::NonZeroU32;
use std::pin::pin;
use std::time::Duration;

use chrono::Utc;
use chrono_tz::Tz;
use diesel::QueryResult;
use diesel::connection::{Connection as _, SimpleConnection};
use diesel::result::DatabaseErrorInformation;
use diesel::sqlite::{ProgressDecision, SqliteConnection};
use diesel_async::{
    AsyncConnectionCore, AsyncMysqlConnection, AsyncPgConnection, SimpleAsyncConnection,
};
use futures_util::StreamExt;
use futures_util::future::join_all;
use tokio::runtime::Runtime;
use tokio::time::timeout;

use super::errors::{Cause, classify, classify_by_sqlstate};
use super::postgres::{Peer, Server};
use super::row::{Record, visit_rows};
use super::sql::Sql;
use super::sqlite_code::LastErrorCode;
use super::url::{DatabaseUrl, Dialect};
use super::{mysql, mysql_errors, postgres, sqlite};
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
    Sqlite(SqliteConnection, LastErrorCode),
    Postgres(Box<AsyncPgConnection>, Reactor),
    Mysql(AsyncMysqlConnection, Reactor),
}

/// Drives one asynchronous connection on the calling thread.
struct Reactor(Option<Runtime>);

impl Reactor {
    fn new() -> Result<Self> {
        Ok(Self(Some(
            tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()?,
        )))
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
        self.0
            .as_ref()?
            .block_on(async { timeout(deadline, work).await.ok() })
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
    /// Only PostgreSQL reports anything here.
    peer: Peer,
    /// Whether it was opened by [`Self::open_primary`].
    needs_primary: bool,
    in_transaction: bool,
    /// Whether it went back to a pool after earlier work.
    pub(super) is_reused: bool,
    pub(super) broken: bool,
    pub(super) timed_out: bool,
    /// That of the last statement that the server refused.
    pub(super) sqlstate: Option<String>,
}

impl Connection {
    pub fn open(url: &DatabaseUrl, role: Role) -> Result<Self> {
        let silent = || Error::Unavailable(format!("no answer within {CONNECT_DEADLINE:?}"));
        let (driver, peer) = match url {
            DatabaseUrl::Sqlite(path) => {
                let (connection, code) = sqlite::connect(path, role)?;
                (Driver::Sqlite(connection, code), Peer::default())
            }
            DatabaseUrl::Postgres(url) => {
                let reactor = Reactor::new()?;
                let connected = reactor.wait(CONNECT_DEADLINE, postgres::connect(url));
                let (connection, peer) = connected.ok_or_else(silent)??;
                (Driver::Postgres(connection.into(), reactor), peer)
            }
            DatabaseUrl::Mysql(url) => {
                let reactor = Reactor::new()?;
                let connected = reactor.wait(CONNECT_DEADLINE, mysql::connect(url, role));
                (
                    Driver::Mysql(connected.ok_or_else(silent)??, reactor),
                    Peer::default(),
                )
            }
        };
        let mut connection = Self {
            driver,
            deadline: STATEMENT_DEADLINE,
            peer,
            needs_primary: false,
            is_reused: false,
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

    /// As [`Self::open`], but not to a replica, which still shows rows that were sent and deleted. That counts
    /// as an outage, because during a failover the same address soon leads to a primary again.
    pub(super) fn open_primary(url: &DatabaseUrl, role: Role) -> Result<Self> {
        let mut connection = Self::open(url, role)?;
        let is_read_only = connection.dialect() == Dialect::Mysql
            && connection.number(&Sql::raw(format!("SELECT {}", mysql::IS_READ_ONLY)))? == 1;
        let problem = match connection.peer.reads_from {
            Server::Standby => {
                "the server is a read-only standby. The URL must lead to the primary"
            }
            Server::BalancedStandby => {
                "the pooler sends reads to a standby. In Pgpool, turn `allow_sql_comments` off, or set \
                 `disable_load_balance_on_write` to `transaction`"
            }
            Server::Primary if is_read_only => {
                "the server is read-only, as a replica is. The URL must lead to the primary"
            }
            Server::Primary => {
                connection.needs_primary = true;
                return Ok(connection);
            }
        };
        Err(Error::Unavailable(problem.to_owned()))
    }

    pub fn dialect(&self) -> Dialect {
        match self.driver {
            Driver::Sqlite(..) => Dialect::Sqlite,
            Driver::Postgres(..) => Dialect::Postgres,
            Driver::Mysql(..) => Dialect::Mysql,
        }
    }

    pub fn is_pooled(&self) -> bool {
        self.peer.is_pooled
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
            Driver::Sqlite(sqlite, _) => {
                sqlite.on_progress(NonZeroU32::MIN.saturating_add(10_000), move || {
                    match stop.is_requested() {
                        true => ProgressDecision::Interrupt,
                        false => ProgressDecision::Continue,
                    }
                })
            }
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
        let text: &str = &match self.peer.is_pooled {
            true => Cow::Owned(format!("{}{text}", postgres::TO_PRIMARY)),
            false => Cow::Borrowed(text),
        };
        let result = match &mut self.driver {
            Driver::Sqlite(sqlite, _) => Some(sqlite.batch_execute(text)),
            Driver::Postgres(pg, reactor) => reactor.wait(self.deadline, pg.batch_execute(text)),
            Driver::Mysql(my, reactor) => reactor.wait(self.deadline, my.batch_execute(text)),
        };
        self.judge(result, &[])
    }

    /// Returns how many rows the statement matched.
    pub fn execute(&mut self, statement: &Sql<'_>) -> Result<usize> {
        self.in_one_session(statement, |this, statement| {
            let result = match &mut this.driver {
                Driver::Sqlite(sqlite, _) => Some(sqlite.execute_returning_count(statement)),
                Driver::Postgres(pg, reactor) => {
                    reactor.wait(this.deadline, pg.execute_returning_count(statement))
                }
                Driver::Mysql(my, reactor) => {
                    reactor.wait(this.deadline, my.execute_returning_count(statement))
                }
            };
            this.judge(result, std::slice::from_ref(statement))
        })
    }

    /// Runs statements inside a transaction. PostgreSQL gets them all before it has answered one.
    pub fn execute_all(&mut self, statements: &[Sql<'_>]) -> Result<()> {
        let (Driver::Postgres(pg, reactor), false) = (&self.driver, self.peer.is_pooled) else {
            return statements
                .iter()
                .try_for_each(|statement| self.execute(statement).map(drop));
        };
        let start = |statement| (&**pg).execute_returning_count(statement);
        // Unconstrained, since being made to yield could let a later statement overtake.
        let all = tokio::task::unconstrained(join_all(statements.iter().map(start)));
        let results = reactor.wait(self.deadline, all);
        let result =
            results.map(|results| results.into_iter().try_for_each(|result| result.map(drop)));
        self.judge(result, statements)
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

    fn load(
        &mut self,
        query: &Sql<'_>,
        record: &mut Record,
        visit: &mut dyn FnMut(&Record),
    ) -> Result<()> {
        self.in_one_session(query, |this, query| {
            let result = match &mut this.driver {
                Driver::Sqlite(connection, _) => {
                    Some(sqlite::each(connection, query, record, visit))
                }
                Driver::Postgres(pg, reactor) => reactor.wait(
                    this.deadline,
                    visit_rows(pg.load(query), postgres::decode, record, visit),
                ),
                Driver::Mysql(my, reactor) => reactor.wait(
                    this.deadline,
                    visit_rows(my.load(query), mysql::decode, record, visit),
                ),
            };
            this.judge(result, std::slice::from_ref(query))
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
        Ok(self
            .first(query, |record| record.int(0))?
            .unwrap_or_default())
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
                let mut begin = postgres::begin(idle_limit);
                // A pooler can be pointed at another server while its clients stay connected.
                if self.peer.is_pooled && self.needs_primary {
                    begin = format!("{begin}; {}", postgres::REQUIRE_PRIMARY);
                }
                (begin, "")
            }
            Dialect::Mysql => (
                format!(
                    "SET wait_timeout = {}; START TRANSACTION",
                    idle_limit.as_secs().max(1)
                ),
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
        self.script(&postgres::begin(Duration::ZERO))
    }

    /// Waits for a PostgreSQL notification, and says whether one came within `limit`.
    pub fn await_notification(&mut self, limit: Duration) -> Result<bool> {
        let Driver::Postgres(pg, reactor) = &mut self.driver else {
            return Ok(false);
        };
        match reactor.wait(limit, async {
            pin!(pg.notifications_stream()).next().await
        }) {
            None => Ok(false),
            Some(Some(notification)) => notification.map(|_| true).map_err(classify_by_sqlstate),
            Some(None) => Err(Error::Unavailable(
                "the server closed the connection".to_owned(),
            )),
        }
    }

    /// A statement is prepared and run in two round trips, which a pooler must neither separate nor send
    /// to a standby.
    fn in_one_session<T>(
        &mut self,
        statement: &Sql<'_>,
        work: impl FnOnce(&mut Self, &Sql<'_>) -> Result<T>,
    ) -> Result<T> {
        if !self.peer.is_pooled {
            return work(self, statement);
        }
        let statement = statement.behind(postgres::TO_PRIMARY);
        if self.in_transaction {
            work(self, &statement)
        } else {
            self.transaction(STATEMENT_DEADLINE, |this| work(this, &statement))
        }
    }

    /// `result` is that of `statements`, or `None` if they outlasted the deadline.
    fn judge<T>(&mut self, result: Option<QueryResult<T>>, statements: &[Sql<'_>]) -> Result<T> {
        if let Some(Err(diesel::result::Error::DatabaseError(_, details))) = &result {
            self.sqlstate = details.sqlstate().map(|state| state.to_string());
        }
        self.timed_out = result.is_none();
        let error = match result {
            Some(Ok(value)) => return Ok(value),
            Some(Err(error)) => classify(&error, statements, |details| {
                self.cause(details, statements)
            }),
            None => Error::Unavailable(format!("no answer within {:?}", self.deadline)),
        };
        self.broken |= matches!(error, Error::Unavailable(_));
        Err(error)
    }

    fn cause(&mut self, details: &dyn DatabaseErrorInformation, statements: &[Sql<'_>]) -> Cause {
        match &mut self.driver {
            Driver::Sqlite(connection, code) => match (sqlite::cause(code), statements) {
                (Cause::Statement, [statement]) if sqlite::compiles(connection, statement) => {
                    Cause::BadValue
                }
                (cause, _) => cause,
            },
            Driver::Postgres(..) => postgres::cause(details, self.is_reused),
            Driver::Mysql(my, reactor) => {
                let deadline = self.deadline.min(STATEMENT_DEADLINE);
                reactor
                    .wait(deadline, mysql_errors::cause(my, details))
                    .unwrap_or(Cause::Outage)
            }
        }
    }
}
