//! Reads a page of the waiting rows.

use std::collections::{HashMap, HashSet};

use chrono::Utc;

use super::compare::{RowComparer, RowLocking};
use super::oversize::{OversizeRow, OversizeRows};
use super::waiting::{WaitingRows, one_if};
use crate::db::{Connection, Record, Sql};
use crate::error::Result;
use crate::message::{Key, Row};
use crate::privacy::Privacy;
use crate::source::table::column::LARGEST_ROW;
use crate::source::table::dialect::{KeyStatement, RowLimit, RowTime};
use crate::source::table::key::SortDirection;
use crate::source::table::schema::TableSchema;
use crate::source::table::user_sql::enclosed;
use crate::source::{Page, Scan};

/// Rows are looked up by key this many at a time. They come in any order, so a whole lookup is kept
/// in memory until it is sorted.
const ROWS_PER_LOOKUP: usize = 64;

/// A value that the query works out for each row. These follow the columns, in this order.
#[derive(Clone, Copy)]
enum ExtraCell {
    IsOversize,
    MillisUntilExpiry,
    IsWindowed,
    SendAtIsUnreadable,
    ExpiresAtIsUnreadable,
}

pub(crate) struct PageReader<'a> {
    pub schema: &'a TableSchema,
    pub waiting: &'a WaitingRows,
    pub comparer: &'a RowComparer,
    pub oversize: &'a OversizeRows,
    /// The source's `urgent` setting.
    pub urgent: Option<&'a str>,
    /// The job's `window_for` setting.
    pub window_for: Option<&'a str>,
    pub privacy: &'a Privacy,
}

impl PageReader<'_> {
    pub fn read(&self, connection: &mut Connection, scan: &Scan<'_>) -> Result<Page> {
        let oversize = self.oversize.known();
        let mut page;
        if oversize.is_empty() || !self.schema.key.is_exact() {
            let query = self.query(self.select_list(), scan);
            page = self.fetch(connection, &query, scan)?;
            if !self.schema.key.is_exact() {
                self.drop_unfindable(connection, &query, &mut page)?;
            }
        } else {
            page = self.fetch_around(connection, &oversize, scan)?;
        }
        if scan.from_end {
            page.rows.reverse();
            page.more_after = None;
        }
        // The query leaves out the rows that could not be removed, so the first page reports them.
        if scan.after.is_none() && scan.urgent != Some(true) {
            let without_key = self.waiting.without_key(connection, self.schema)?;
            let hidden = self
                .waiting
                .hidden_by_row_security(connection, self.schema)?;
            page.stranded = without_key.or(hidden).or(page.stranded);
        }
        Ok(page)
    }

    /// Returns the highest key in the table, or `None` if the table is empty.
    pub fn last_key(&self, connection: &mut Connection) -> Result<Option<Key>> {
        let key = &self.schema.key;
        let mut query = Sql::raw(if key.is_exact() {
            self.schema.select_list_of_key()
        } else {
            self.schema.select_list_of(&self.oversize.cells, "")
        });
        query
            .push(" FROM ")
            .push(&self.schema.quoted)
            .push(" WHERE ")
            .push(&key.is_not_null())
            .push(&key.order_by(SortDirection::Descending));
        let query = self.schema.dialect.limit(query, RowLimit::Fixed(1));
        let last = connection.first(&query, |record| {
            Ok(self.schema.read_row(record, &mut Vec::new()))
        })?;
        let Some(last) = last else {
            return Ok(None);
        };
        if key.is_exact() || self.look_up(connection, &[&last])?[0].is_some() {
            return Ok(Some(last.key));
        }
        // A key that does not find its own row is no bound. A key with no parts stands for that.
        Ok(Some(Key::from_iter([])))
    }

    fn select_list(&self) -> String {
        self.schema
            .select_list_of(&self.oversize.cells, &self.extra_cells())
    }

    /// Returns the condition for a row that `scan` asks for, whatever its key.
    fn condition(&self, scan: &Scan<'_>) -> Sql<'static> {
        let dialect = &self.schema.dialect;
        let key = &self.schema.key;
        let is_not = |condition: &str| dialect.is_not_true(Sql::raw(enclosed(condition)));

        let mut condition = self.waiting.condition();
        condition.push(" AND ").push(&key.is_not_null());
        if let (Some(urgent), Some(wants_urgent)) = (self.urgent, scan.urgent) {
            if wants_urgent {
                condition.push(" AND ").push(&enclosed(urgent));
            } else {
                condition.push(" AND ").append(&is_not(urgent));
            }
        }
        if scan.outside_window {
            condition
                .push(" AND ")
                .append(&is_not(self.window_for.unwrap_or("1 = 1")));
        }
        if let Some(removable) = &self.waiting.removable {
            condition.push(" AND ").push(&removable.condition);
        }
        condition
    }

    fn query<'k>(&self, select_list: String, scan: &Scan<'k>) -> Sql<'k> {
        let dialect = &self.schema.dialect;
        let key = &self.schema.key;
        let mut query = Sql::raw(select_list);
        query.push(" FROM ").push(&self.schema.quoted);
        query.push(" WHERE ").append(&self.condition(scan));
        for (operator, bound) in [(">", scan.after), ("<=", scan.through)] {
            if let Some(bound) = bound
                && !bound.parts().is_empty()
            {
                dialect.compare_key(query.push(" AND "), key, operator, bound);
            }
        }
        query.push(&key.order_by(if scan.from_end {
            SortDirection::Descending
        } else {
            SortDirection::Ascending
        }));
        let query = dialect.limit(query, RowLimit::Varying(scan.rows));
        if scan.after.is_some() {
            query.replanned()
        } else {
            query
        }
    }

    /// Returns the expression of each [`ExtraCell`], with a comma before it.
    fn extra_cells(&self) -> String {
        let times = &self.waiting.times;
        let is_unreadable = |time: Option<&dyn RowTime>| Some(one_if(&time?.is_unreadable()?));
        let mut expressions = vec![
            self.oversize.condition.as_deref().map(one_if),
            times.expires_at.as_ref().map(|time| time.millis_until()),
            self.window_for.map(one_if),
            is_unreadable(times.send_at.as_deref()),
            is_unreadable(times.expires_at.as_deref()),
        ];
        // Most jobs use none of these, and should not pay for a cell of NULL in each row.
        while expressions.last() == Some(&None) {
            expressions.pop();
        }
        let mut list = String::new();
        for expression in &expressions {
            list += ", ";
            list += expression.as_deref().unwrap_or("NULL");
        }
        list
    }

    /// Runs `query`, and collects its rows until the scan's limit on bytes is reached.
    fn fetch(&self, connection: &mut Connection, query: &Sql<'_>, scan: &Scan<'_>) -> Result<Page> {
        let now_micros = Utc::now().timestamp_micros();
        let mut page = Page::default();
        let mut rows_seen = 0;
        let mut bytes = 0;
        let mut buffer = Vec::new();
        connection.each(query, |record| {
            rows_seen += 1;
            if bytes >= scan.bytes {
                return;
            }
            let key = self.schema.key.read(record);
            if !(scan.is_held)(&key) {
                match self.read_row(key.clone(), record, scan, now_micros, &mut buffer) {
                    Ok(row) => {
                        bytes += row.payload.len();
                        page.rows.push(row);
                    }
                    Err(warning) => page.stranded = Some(warning),
                }
            }
            page.more_after = Some(key);
        })?;
        if rows_seen < scan.rows && bytes < scan.bytes {
            page.more_after = None;
        }
        Ok(page)
    }

    /// Works like [`Self::fetch`], but reads the keys first, so that the database never touches the
    /// content of the `oversize` rows.
    fn fetch_around(
        &self,
        connection: &mut Connection,
        oversize: &HashMap<Key, OversizeRow>,
        scan: &Scan<'_>,
    ) -> Result<Page> {
        let query = self.query(self.schema.select_list_of_key(), scan);
        let keys = connection.all(&query, |record| Ok(self.schema.key.read(record)))?;
        let select = KeyStatement::Select(self.select_list());
        let condition = self.condition(scan);
        let now_micros = Utc::now().timestamp_micros();
        let mut page = Page::default();
        let mut bytes = 0;
        let mut buffer = Vec::new();
        for keys in keys.chunks(ROWS_PER_LOOKUP) {
            let is_wanted = |key: &&Key| !oversize.contains_key(key) && !(scan.is_held)(key);
            let wanted: Vec<&Key> = keys.iter().filter(is_wanted).collect();
            let mut found = HashMap::new();
            if !wanted.is_empty() {
                for mut query in self.schema.by_keys(&select, &wanted) {
                    connection.each(query.push(" AND ").append(&condition), |record| {
                        let key = self.schema.key.read(record);
                        let row = self.read_row(key.clone(), record, scan, now_micros, &mut buffer);
                        found.insert(key, row);
                    })?;
                }
            }
            for key in keys {
                let known = || Some(Err(oversize.get(key)?.warning.clone()));
                match found.remove(key).or_else(known) {
                    Some(Ok(row)) => {
                        bytes += row.payload.len();
                        page.rows.push(row);
                    }
                    Some(Err(warning)) => page.stranded = Some(warning),
                    None => {}
                }
                if bytes >= scan.bytes {
                    page.more_after = Some(key.clone());
                    return Ok(page);
                }
            }
        }
        if keys.len() >= scan.rows {
            page.more_after = keys.last().cloned();
        }
        Ok(page)
    }

    /// Returns the row in `record`, or a warning if it is too large.
    fn read_row(
        &self,
        key: Key,
        record: &Record,
        scan: &Scan<'_>,
        now_micros: i64,
        buffer: &mut Vec<u8>,
    ) -> Result<Row, String> {
        let mut row = self.schema.read_row_with_key(key, record, buffer);
        // The database measures the cells, and as JSON they can be larger.
        if self.extra_cell(record, ExtraCell::IsOversize) == Some(1)
            || row.payload.len() > LARGEST_ROW
        {
            let key = self.privacy.key_of_row(&row);
            let warning = format!("row {key} is over 8 MiB. Shorten or delete it");
            self.oversize.remember(row.key, warning.clone());
            return Err(warning);
        }
        row.urgent = scan.urgent == Some(true);
        self.read_extra_cells(record, now_micros, &mut row);
        Ok(row)
    }

    fn extra_cell(&self, record: &Record, cell: ExtraCell) -> Option<i64> {
        let position = self.schema.width() + cell as usize;
        if position < record.width() {
            record.optional_int(position).unwrap_or(None)
        } else {
            None
        }
    }

    fn read_extra_cells(&self, record: &Record, now_micros: i64, row: &mut Row) {
        let read = |cell| self.extra_cell(record, cell);
        row.expires_at = read(ExtraCell::MillisUntilExpiry)
            .map(|millis| now_micros.saturating_add(millis.saturating_mul(1000)));
        row.windowed = read(ExtraCell::IsWindowed) != Some(0);
        for (cell, setting) in [
            (ExtraCell::SendAtIsUnreadable, "send_at"),
            (ExtraCell::ExpiresAtIsUnreadable, "expires_at"),
        ] {
            if read(cell) == Some(1) {
                let defect = format!("its `{setting}` is not a time such as 2025-01-15 09:30:00");
                row.defect = Some(defect.into());
            }
        }
    }

    /// Returns the version of each row that its own key finds again.
    fn look_up(&self, connection: &mut Connection, rows: &[&Row]) -> Result<Vec<Option<u32>>> {
        self.comparer
            .versions_if_unchanged(connection, rows, &Sql::raw("1 = 1"), RowLocking::Off)
    }

    /// Takes the rows that their own key does not find out of `page`, which `query` gave. Such a
    /// row could never be removed, and would be sent at every poll.
    fn drop_unfindable(
        &self,
        connection: &mut Connection,
        query: &Sql<'_>,
        page: &mut Page,
    ) -> Result<()> {
        let versions = self.look_up(connection, &Vec::from_iter(&page.rows))?;
        let mut missed = Vec::new();
        for (row, version) in std::mem::take(&mut page.rows).into_iter().zip(versions) {
            match version {
                Some(_) => page.rows.push(row),
                None => missed.push(row),
            }
        }
        if missed.is_empty() {
            return Ok(());
        }
        if missed
            .iter()
            .any(|row| Some(&row.key) == page.more_after.as_ref())
        {
            page.more_after = page.rows.last().map(|row| row.key.clone());
        }
        // A row that the query no longer gives was only deleted or edited meanwhile.
        let missed_payloads: HashSet<&str> = missed.iter().map(|row| &*row.payload).collect();
        let mut buffer = Vec::new();
        connection.each(query, |record| {
            let row = self.schema.read_row(record, &mut buffer);
            if missed_payloads.contains(&*row.payload) {
                page.stranded = Some(format!(
                    "row {} is not found by its key as that reads. Choose another `key`",
                    self.privacy.key_of_row(&row)
                ));
            }
        })
    }
}
