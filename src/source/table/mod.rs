//! A table in SQLite, PostgreSQL or MySQL as a source. It needs only SELECT and DELETE.

mod catalogue;
mod claim;
mod codec;
mod keys;
mod notify;
mod removal;

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;

use self::catalogue::Shape;
use self::claim::Claim;
use super::{Page, Scan, Source};
use crate::config::{Place, SourceSettings};
use crate::db::{Connection, Database, Role, Sql};
use crate::error::Result;
use crate::message::{Key, Message, Outcome, Row};
use crate::stop::{Patience, Permit, Stop};

/// A larger row is rejected.
const LARGEST_MESSAGE: usize = 1 << 20;
/// A larger row stays where it is: it could not be stored within MySQL's default packet size.
const LARGEST_ROW: usize = 8 << 20;

pub(crate) struct Table {
    db: Database,
    shape: Shape,
    /// The SQL condition for a row that is waiting.
    waiting: String,
    /// How long a server keeps the locks of a transaction whose process is frozen.
    idle_limit: Duration,
    claim: Mutex<Claim>,
}

impl Table {
    /// Reads the table's shape, and tries each statement so that a wrong setting touches no row.
    pub fn open(
        settings: &SourceSettings,
        place: &Place,
        patience: &Patience,
        idle_limit: Duration,
    ) -> Result<Self> {
        let db = Database::new(&settings.url, Role::Source, patience);
        let shape = Shape::read(&db, settings, place)?;
        // The line break ends a comment that the user's SQL may end with.
        let waiting = settings.filter.as_ref().map_or("1 = 1".to_owned(), |filter| format!("({filter}\n)"));
        let table = Self { db, shape, waiting, idle_limit, claim: Mutex::default() };

        let mut select = table.shape.select();
        select.push(" WHERE 1 = 0 AND ").push(&table.waiting);
        let setting = if settings.filter.is_some() { "where" } else { "table" };
        table.db.run(|connection| connection.each(&select, |_| ())).map_err(|error| {
            let columns = format!("The columns are {}", table.columns().join(", "));
            error.caused_by_setting(&place.child(setting), &columns)
        })?;
        table.db.run(|connection| table.try_removal(connection)).map_err(|error| {
            error.caused_by_setting(&place.child("table"), "Grant SELECT and DELETE on it")
        })?;
        Ok(table)
    }

    /// The statements that make PostgreSQL wake this table's reader.
    pub fn notify_trigger(&self) -> Option<String> {
        notify::trigger(&self.shape)
    }

    fn and_waiting<'a>(&self, mut query: Sql<'a>) -> Sql<'a> {
        query.push(" WHERE ").push(&self.waiting);
        for column in self.shape.key_columns().filter(|column| column.nullable) {
            query.push(" AND ").push(&column.quoted).push(" IS NOT NULL");
        }
        query
    }

    fn read_page(&self, connection: &mut Connection, scan: &Scan<'_>) -> Result<Page> {
        let mut query = self.and_waiting(self.shape.select());
        for (operator, key) in [(">", scan.after), ("<=", scan.through)] {
            if let Some(key) = key {
                self.shape.compare(query.push(" AND "), operator, key);
            }
        }
        query.push(" ORDER BY ").push(&self.shape.order("")).push(" LIMIT ").bind(scan.rows);
        let query = if scan.after.is_some() { query.replanned() } else { query };

        let (mut page, mut seen, mut bytes) = (Page::default(), 0, 0);
        let mut buffer = Vec::new();
        connection.each(&query, |record| {
            seen += 1;
            if bytes >= scan.bytes {
                return;
            }
            let key = self.shape.key_of(record);
            if !(scan.is_held)(&key) {
                let mut row = self.shape.row_of(key.clone(), record, &mut buffer);
                let size = row.payload.len();
                if size > LARGEST_MESSAGE {
                    row.defect = Some(format!("the row is {size} bytes, over the limit of 1 MiB").into());
                }
                if size > LARGEST_ROW {
                    page.stranded = Some(format!("row {key} is over 8 MiB. Shorten or delete it"));
                } else {
                    bytes += size;
                    page.rows.push(row);
                }
            }
            page.more_after = Some(key);
        })?;
        if seen < scan.rows && bytes < scan.bytes {
            page.more_after = None;
        }
        if scan.after.is_none() {
            page.stranded = page.stranded.or(self.find_keyless(connection)?);
        }
        Ok(page)
    }

    fn find_keyless(&self, connection: &mut Connection) -> Result<Option<String>> {
        for column in self.shape.key_columns().filter(|column| column.nullable) {
            let (table, waiting, quoted) = (&self.shape.quoted, &self.waiting, &column.quoted);
            let query = format!("SELECT 1 FROM {table} WHERE {waiting} AND {quoted} IS NULL LIMIT 1");
            if connection.number(&Sql::raw(query))? == 1 {
                return Ok(Some(format!("a row has NULL in its key `{}`. Give it a value", column.name)));
            }
        }
        Ok(None)
    }

    /// For each of `rows`, its version now if it is still there as it was read.
    fn versions(&self, connection: &mut Connection, rows: &[&Row], lock: bool) -> Result<Vec<Option<u32>>> {
        let places: HashMap<&Key, usize> = rows.iter().enumerate().map(|(at, row)| (&row.key, at)).collect();
        let keys: Vec<&Key> = rows.iter().map(|row| &row.key).collect();
        let (mut versions, mut buffer) = (vec![None; rows.len()], Vec::new());
        for query in self.shape.select_by_keys(&keys, lock) {
            connection.each(&query, |record| {
                let now = self.shape.row_of(self.shape.key_of(record), record, &mut buffer);
                if let Some(&at) = places.get(&now.key)
                    && codec::same_content(&rows[at].payload, &now.payload)
                {
                    versions[at] = Some(now.version);
                }
            })?;
        }
        Ok(versions)
    }
}

impl Source for Table {
    fn columns(&self) -> Vec<String> {
        self.shape.names().map(str::to_owned).collect()
    }

    fn read(&self, scan: &Scan<'_>) -> Result<Page> {
        self.db.run(|connection| self.read_page(connection, scan))
    }

    fn last_key(&self) -> Result<Option<Key>> {
        let mut query = self.and_waiting(self.shape.select());
        query.push(" ORDER BY ").push(&self.shape.order(" DESC")).push(" LIMIT 1");
        self.db.run(|connection| connection.first(&query, |record| Ok(self.shape.key_of(record))))
    }

    fn count(&self) -> Result<u64> {
        let query = self.and_waiting(Sql::raw(format!("SELECT COUNT(*) FROM {}", self.shape.quoted)));
        Ok(self.db.run(|connection| connection.number(&query))? as u64)
    }

    fn still_there(&self, messages: &[&Message]) -> Result<Vec<bool>> {
        let rows: Vec<&Row> = messages.iter().map(|message| &message.row).collect();
        let versions = self.db.run(|connection| self.versions(connection, &rows, false))?;
        Ok(versions.iter().map(Option::is_some).collect())
    }

    fn remove(&self, ended: &[(&Message, &Outcome)], permit: &Permit) -> Result<()> {
        self.db.run(|connection| {
            connection.transaction(self.idle_limit, |connection| {
                self.remove_rows(connection, ended)?;
                permit.require()
            })
        })
    }

    fn claim(&self, owner: &str) -> Result<()> {
        let rows = format!("{} {}", self.shape.identity, self.waiting);
        self.claim.lock().renew(&self.db, &rows, owner, &self.shape.name)
    }

    fn watch(&self, arrived: &dyn Fn(), stop: &Stop) {
        notify::listen(&self.db, &self.shape, arrived, stop);
    }
}
