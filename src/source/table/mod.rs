//! A table in SQLite, PostgreSQL or MySQL as a source. It needs only SELECT, and DELETE or UPDATE.

mod access;
mod advice;
mod catalogue;
mod children;
mod claim;
mod clock;
mod codec;
mod domain;
mod edits;
mod engines;
mod expansion;
mod keys;
mod mark;
mod narrowing;
mod neighbours;
mod notify;
mod ordering;
mod reading;
mod removal;
mod schema;
mod spelling;
mod statement;
mod warnings;

use std::time::Duration;

use parking_lot::{Mutex, RwLock};

use self::claim::Claim;
use self::clock::{Clock, Times};
use self::domain::Domain;
use self::edits::Edits;
use self::engines::Rollback;
use self::expansion::Expansion;
use self::mark::Mark;
pub(crate) use self::narrowing::Narrowing;
use self::neighbours::Neighbours;
use self::schema::TableSchema;
use self::statement::OnResult;
use super::{Page, Scan, Source};
use crate::config::{ConfigLocation, JobSettings, SourceSettings};
use crate::db::{Connection, Database, Dialect, Record, Role, Sql};
use crate::error::Result;
use crate::message::{Ended, Key, Message, Row};
use crate::stop::{OutagePolicy, Permit, Stop};

pub(crate) struct Table {
    db: Database,
    shape: TableSchema,
    settings: SourceSettings,
    job: JobSettings,
    /// An operator's condition on top of the job's.
    narrowed_to: Option<Sql<'static>>,
    clock: Clock,
    times: Times,
    edits: Edits,
    neighbours: RwLock<Neighbours>,
    /// The condition for the rows that row security lets this user settle, if that is not all that it shows.
    removable: Option<String>,
    has_transactions: bool,
    rollback: Mutex<Option<Rollback>>,
    mark: Option<Mark>,
    expansion: Expansion,
    on_result: Vec<OnResult>,
    /// How long a server keeps the locks of a transaction whose process is frozen.
    idle_limit: Duration,
    claim: Mutex<Claim>,
}

/// The user's SQL as one term. The line break ends a comment that it may end with.
fn enclosed(sql: &str) -> String {
    format!("({}\n)", sql.trim_end().trim_end_matches(';'))
}

impl Table {
    /// Reads the table's shape, and tries each statement so that a wrong setting touches no row.
    pub fn open(
        job: &JobSettings,
        outage_policy: &OutagePolicy,
        idle_limit: Duration,
    ) -> Result<Self> {
        let location = job.location.child("source");
        let missing = || {
            job.location.error(format!(
                "[jobs.{}.source] is missing. Add it, with `url` and `table`",
                job.name
            ))
        };
        let settings = job.source.clone().ok_or_else(missing)?;
        let zone = settings.timezone.map(|zone| zone.get());
        let db = Database::new(&settings.url, Role::Source(zone), outage_policy);
        let shape = TableSchema::read(&db, &settings, &location)?;
        if let Some(field) = job
            .redact
            .0
            .iter()
            .find(|field| shape.key_columns().any(|key| key.name == field.name()))
        {
            let cause = format!(
                "`{}` is a part of the key, which results and logs need. Choose another `key`",
                field.name()
            );
            return Err(job.location.child("redact").error(cause));
        }
        ordering::require_key_that_follows_time(job, &shape)?;
        let expansion = Expansion::open(&db, &shape, &settings, &location)?;
        let columns = expansion.columns(&shape);
        let clock = Clock {
            dialect: db.dialect(),
            zone,
        };
        let mut table = Self {
            clock,
            times: Times::read(&db, &shape, clock, &settings, &location)?,
            edits: Edits::read(&db, &shape)?,
            has_transactions: engines::has_transactions(&db, &shape)?,
            neighbours: RwLock::default(),
            removable: None,
            rollback: Mutex::default(),
            mark: Mark::new(
                &settings,
                job.region,
                &shape,
                &columns,
                &location.child("mark"),
            )?,
            on_result: OnResult::all(&settings.on_result, &columns, &location.child("on_result"))?,
            job: job.clone(),
            claim: Mutex::default(),
            narrowed_to: None,
            db,
            shape,
            settings,
            expansion,
            idle_limit,
        };
        table.try_conditions(&location, &job.location)?;
        table.require_writable(&location)?;
        table.try_removal(&location)?;
        table.removable = table.read_row_security(&location)?;
        table.meet_neighbours()?;
        Ok(table)
    }

    pub fn key_names(&self) -> Vec<String> {
        self.shape
            .key_columns()
            .map(|column| column.name.clone())
            .collect()
    }

    /// The statements that make PostgreSQL wake this table's reader.
    pub fn notify_trigger(&self) -> Option<String> {
        notify::trigger(&self.shape)
    }

    /// Has the server check what was built from the setting at `place`.
    fn probe(
        &self,
        location: &ConfigLocation,
        hint: &str,
        work: impl FnMut(&mut Connection) -> Result<()>,
    ) -> Result<()> {
        self.db
            .run(work)
            .map_err(|error| error.caused_by_setting(location, hint))
    }
}

impl Source for Table {
    fn columns(&self) -> Vec<String> {
        self.expansion
            .columns(&self.shape)
            .into_iter()
            .map(|column| column.name.clone())
            .collect()
    }

    fn false_as_text(&self, name: &str) -> Result<Option<String>> {
        let columns = self.expansion.columns(&self.shape);
        let Some(column) = columns.iter().rfind(|column| column.name == name) else {
            return Ok(None);
        };
        if self.shape.dialect != Dialect::Sqlite || column.domain != Domain::Boolean {
            return Ok(column.false_as_text().map(str::to_owned));
        }
        // Only the rows can show how an application spells a boolean in SQLite.
        let query = Sql::raw(format!(
            "SELECT flag FROM (SELECT {} AS flag FROM {} LIMIT 10000) \
             WHERE typeof(flag) = 'text' AND lower(flag) IN ('{}') LIMIT 1",
            column.quoted,
            self.shape.quoted,
            domain::words_for(false).join("', '")
        ));
        self.db
            .run(|connection| connection.first(&query, |row| Ok(row.text(0))))
    }

    fn read(&self, scan: &Scan<'_>) -> Result<Page> {
        self.db.run(|connection| self.read_page(connection, scan))
    }

    fn expand(&self, rows: &mut [Row], bytes: usize) -> Result<Option<Vec<Vec<Box<str>>>>> {
        if self.expansion.is_none() {
            return Ok(None);
        }
        self.db
            .run(|connection| self.expansion.expand(connection, rows, bytes))
            .map(Some)
    }

    fn has_urgent(&self) -> bool {
        self.settings.urgent.is_some()
    }

    fn last_key(&self) -> Result<Option<Key>> {
        let mut query = self.shape.select("");
        query
            .push(" WHERE ")
            .push(&self.shape.has_key())
            .push(" ORDER BY ")
            .push(&self.shape.order(" DESC"))
            .push(" LIMIT 1");
        self.db.run(|connection| {
            let read = |record: &Record| {
                Ok(self
                    .shape
                    .row_of(self.shape.key_of(record), record, &mut Vec::new()))
            };
            let Some(last) = connection.first(&query, read)? else {
                return Ok(None);
            };
            // A key that does not find its own row bounds nothing, and one with no parts says so.
            let is_bound = self.shape.has_exact_key()
                || self.versions(connection, &[&last], &Sql::raw("1 = 1"), false)?[0].is_some();
            Ok(Some(if is_bound {
                last.key
            } else {
                Key::from_iter([])
            }))
        })
    }

    fn count(&self) -> Result<u64> {
        let mut query = Sql::raw(format!("SELECT COUNT(*) FROM {} WHERE ", self.shape.quoted));
        query.append(&self.waiting());
        Ok(self.db.run(|connection| connection.number(&query))? as u64)
    }

    fn oldest_wait(&self) -> Result<Option<Duration>> {
        self.longest_wait()
    }

    fn warnings(&self) -> Result<Vec<String>> {
        self.db.run(|connection| self.find_warnings(connection))
    }

    fn still_there(&self, messages: &[&Message]) -> Result<Vec<bool>> {
        let rows: Vec<&Row> = messages.iter().map(|message| &message.row).collect();
        // Its caller has outcomes to commit, so it must not wait out an outage.
        let ask = || {
            self.db
                .once(|connection| self.versions(connection, &rows, &self.waiting(), false))
        };
        let versions = ask().or_else(|_| ask())?;
        Ok(versions.iter().map(Option::is_some).collect())
    }

    fn remove(&self, ended: &[Ended<'_>], permit: &Permit) -> Result<()> {
        // Once a write that cannot be rolled back is made, giving up would only have it made again.
        let is_final = !self.has_transactions
            || self
                .rollback
                .lock()
                .as_ref()
                .is_some_and(|known| !known.is_whole);
        self.db.run(|connection| {
            connection.transaction(self.idle_limit, |connection| {
                if is_final {
                    permit.require()?;
                    return self.remove_rows(connection, ended);
                }
                self.remove_rows(connection, ended)?;
                permit.require()
            })
        })
    }

    fn removes_singly(&self) -> Result<bool> {
        self.must_settle_singly()
    }

    fn claim(&self, owner: &str) -> Result<()> {
        self.meet_undecided_neighbours()?;
        let mut rows = format!(
            "{}.{} {:?} {:?}",
            self.shape.schema, self.shape.name, self.settings.filter, self.settings.select
        );
        if self.neighbours.read().has_earlier_twin {
            rows.extend(self.settings.marked_columns());
        }
        self.claim
            .lock()
            .renew(&self.db, &self.settings.url, &rows, owner, &self.shape.name)
    }

    fn watch(&self, arrived: &dyn Fn(), stop: &Stop) {
        notify::listen(&self.db, &self.shape, arrived, stop);
    }
}
