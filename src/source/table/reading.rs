//! Which rows are waiting, and reading them.

use std::collections::{HashMap, HashSet};

use chrono::Utc;

use super::{Table, codec, enclosed};
use crate::config::Place;
use crate::db::{Connection, Record, Sql};
use crate::error::Result;
use crate::message::{Key, Row};
use crate::source::{Page, Scan};

/// A larger row stays where it is: it could not be stored within MySQL's default packet size.
const LARGEST_ROW: usize = 8 << 20;

/// One where `condition` holds, and zero where it does not or is NULL.
fn flag(condition: &str) -> String {
    format!("CASE WHEN {} THEN 1 ELSE 0 END", enclosed(condition))
}

impl Table {
    /// A column's name in any case, or else SQL.
    fn expression(&self, setting: &Option<String>) -> Option<String> {
        let text = setting.as_deref()?;
        Some(self.shape.find(text).map_or_else(|| enclosed(text), |column| column.quoted.clone()))
    }

    /// The condition for a row that should be sent now.
    pub(super) fn waiting(&self) -> Sql<'static> {
        let mut terms = vec![self.settings.filter.as_deref().map_or("1 = 1".to_owned(), enclosed)];
        terms.extend(self.expression(&self.settings.send_at).map(|time| self.clock.has_come(&time)));
        terms.extend(self.expansion.condition(&self.shape));
        let mut waiting = Sql::raw(terms.join(" AND "));
        for condition in [self.unmarked()].iter().chain(&self.narrowed_to) {
            waiting.push(" AND ").append(condition);
        }
        waiting
    }

    /// The query for the milliseconds until the oldest waiting row was due, which are negative.
    pub(super) fn until_oldest(&self) -> Option<Sql<'static>> {
        let created = self.expression(&self.settings.created_at)?;
        let due = match self.expression(&self.settings.send_at) {
            Some(send_at) => format!("CASE WHEN {send_at} > {created} THEN {send_at} ELSE {created} END"),
            None => created,
        };
        let (until, table) = (self.clock.millis_until("oldest"), &self.shape.quoted);
        let mut query =
            Sql::raw(format!("SELECT {until} FROM (SELECT MIN({due}) AS oldest FROM {table} WHERE "));
        query.append(&self.waiting()).push(") pitcher_query");
        Some(query)
    }

    pub(super) fn unmarked(&self) -> Sql<'static> {
        self.mark.as_ref().and_then(|mark| mark.unmarked.clone()).unwrap_or_else(|| Sql::raw("1 = 1"))
    }

    pub(super) fn try_conditions(&self, source: &Place, job: &Place) -> Result<()> {
        let settings = &self.settings;
        let conditions = [
            (source.child("table"), Some("1 = 1".to_owned())),
            (source.child("where"), settings.filter.as_deref().map(enclosed)),
            (source.child("urgent"), settings.urgent.as_deref().map(enclosed)),
            (job.child("window_for"), self.window_for.as_deref().map(enclosed)),
            (
                source.child("send_at"),
                self.expression(&settings.send_at).map(|time| self.clock.has_come(&time)),
            ),
            (
                source.child("created_at"),
                self.expression(&settings.created_at).map(|time| self.clock.has_come(&time)),
            ),
            (
                source.child("expires_at"),
                self.expression(&settings.expires_at).map(|time| self.clock.millis_until(&time) + " > 0"),
            ),
        ];
        conditions.iter().try_for_each(|(place, condition)| {
            condition.iter().try_for_each(|condition| self.try_condition(place, condition))
        })
    }

    pub(super) fn try_condition(&self, place: &Place, condition: &str) -> Result<()> {
        let hint = format!("The columns are {}", self.shape.names().collect::<Vec<_>>().join(", "));
        let mut select = self.shape.select("");
        select.push(" WHERE 1 = 0 AND ").push(condition);
        self.probe(place, &hint, |connection| connection.each(&select, |_| ()))
    }

    /// What is read besides the columns, in the order that [`Self::read_row`] takes it.
    fn extras(&self) -> String {
        let times = [&self.settings.send_at, &self.settings.expires_at].map(|time| self.expression(time));
        let unreadable: Vec<_> =
            times.iter().flatten().filter_map(|time| self.clock.is_unreadable(time)).collect();
        let extras = [
            times[1].as_ref().map(|time| self.clock.millis_until(time)),
            self.window_for.as_deref().map(flag),
            (!unreadable.is_empty()).then(|| flag(&unreadable.join(" OR "))),
        ];
        // Most jobs have none, and pay for none.
        let used = extras.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        extras[..used].iter().map(|extra| format!(", {}", extra.as_deref().unwrap_or("NULL"))).collect()
    }

    fn read_row(&self, key: Key, record: &Record, now_micros: i64, buffer: &mut Vec<u8>) -> Row {
        let extra = |place: usize| {
            let column = self.shape.width() + place;
            (column < record.width()).then(|| record.optional_int(column).ok()?).flatten()
        };
        let mut row = self.shape.row_of(key, record, buffer);
        row.expires_at = extra(0).map(|millis| now_micros.saturating_add(millis.saturating_mul(1000)));
        row.windowed = extra(1) != Some(0);
        if extra(2) == Some(1) {
            row.defect =
                Some("its `send_at` or `expires_at` is not a time such as 2025-01-15 09:30:00".into());
        }
        row
    }

    pub(super) fn read_page(&self, connection: &mut Connection, scan: &Scan<'_>) -> Result<Page> {
        let mut query = self.shape.select(&self.extras());
        query.push(" WHERE ").append(&self.waiting()).push(" AND ").push(&self.shape.has_key());
        match (self.settings.urgent.as_deref(), scan.urgent) {
            (Some(urgent), Some(true)) => query.push(" AND ").push(&enclosed(urgent)),
            (Some(urgent), Some(false)) => query.push(&format!(" AND {} IS NOT TRUE", enclosed(urgent))),
            _ => &mut query,
        };
        if scan.outside_window {
            query.push(&format!(
                " AND {} IS NOT TRUE",
                enclosed(self.window_for.as_deref().unwrap_or("1 = 1"))
            ));
        }
        for (operator, key) in [(">", scan.after), ("<=", scan.through)] {
            if let Some(key) = key.filter(|key| !key.parts().is_empty()) {
                self.shape.compare(query.push(" AND "), operator, key);
            }
        }
        let direction = if scan.from_end { " DESC" } else { "" };
        query.push(" ORDER BY ").push(&self.shape.order(direction)).push(" LIMIT ").bind(scan.rows);
        let query = if scan.after.is_some() { query.replanned() } else { query };

        let (mut page, mut seen, mut bytes) = (Page::default(), 0, 0);
        let (mut buffer, now) = (Vec::new(), Utc::now().timestamp_micros());
        connection.each(&query, |record| {
            seen += 1;
            if bytes >= scan.bytes {
                return;
            }
            let key = self.shape.key_of(record);
            if !(scan.is_held)(&key) {
                let row = Row {
                    urgent: scan.urgent == Some(true),
                    ..self.read_row(key.clone(), record, now, &mut buffer)
                };
                if row.payload.len() > LARGEST_ROW {
                    page.stranded = Some(format!("row {key} is over 8 MiB. Shorten or delete it"));
                } else {
                    bytes += row.payload.len();
                    page.rows.push(row);
                }
            }
            page.more_after = Some(key);
        })?;
        if seen < scan.rows && bytes < scan.bytes {
            page.more_after = None;
        }
        if !self.shape.has_exact_key() {
            self.drop_unfindable(connection, &query, &mut page)?;
        }
        if scan.from_end {
            page.rows.reverse();
            page.more_after = None;
        }
        if scan.after.is_none()
            && scan.urgent != Some(true)
            && self.shape.key_columns().any(|column| column.nullable)
        {
            let mut keyless = Sql::raw(format!(
                "SELECT 1 FROM {} WHERE NOT ({}) AND ",
                self.shape.quoted,
                self.shape.has_key()
            ));
            if connection.number(keyless.append(&self.waiting()).push(" LIMIT 1"))? == 1 {
                let names: Vec<_> = self.shape.key_columns().map(|column| column.name.as_str()).collect();
                page.stranded =
                    Some(format!("a row has NULL in its key `{}`. Give it a value", names.join(", ")));
            }
        }
        Ok(page)
    }

    /// A row that its own key does not find could never be removed, and would be sent at every poll.
    fn drop_unfindable(&self, connection: &mut Connection, scan: &Sql<'_>, page: &mut Page) -> Result<()> {
        let versions = self.versions(connection, &Vec::from_iter(&page.rows), &Sql::raw("1 = 1"), false)?;
        let mut found = versions.iter();
        let missed: Vec<Row> = page.rows.extract_if(.., |_| found.next() == Some(&None)).collect();
        if missed.is_empty() {
            return Ok(());
        }
        if missed.iter().any(|row| Some(&row.key) == page.more_after.as_ref()) {
            page.more_after = page.rows.last().map(|row| row.key.clone());
        }
        // One that the scan no longer gives was only deleted or edited meanwhile.
        let (missed, mut buffer) =
            (HashSet::<&str>::from_iter(missed.iter().map(|row| &*row.payload)), Vec::new());
        connection.each(scan, |record| {
            let row = self.shape.row_of(self.shape.key_of(record), record, &mut buffer);
            if missed.contains(&*row.payload) {
                page.stranded = Some(format!(
                    "row {} is not found by its key as that reads. Choose another `key`",
                    row.key
                ));
            }
        })
    }

    /// For each of `rows`, its version now if it is as it was read and `condition` holds.
    pub(super) fn versions(
        &self,
        connection: &mut Connection,
        rows: &[&Row],
        condition: &Sql<'_>,
        lock: bool,
    ) -> Result<Vec<Option<u32>>> {
        let mut found: HashMap<&Key, (&Row, Option<u32>)> =
            rows.iter().map(|row| (&row.key, (*row, None))).collect();
        let keys: Vec<&Key> = rows.chunk_by(|a, b| a.key == b.key).map(|same| &same[0].key).collect();
        let mut buffer = Vec::new();
        for query in self.shape.select_by_keys(&keys, condition, lock) {
            connection.each(&query, |record| {
                let now = self.shape.row_of(self.shape.key_of(record), record, &mut buffer);
                if let Some((read, version)) = found.get_mut(&now.key) {
                    *version = codec::same_content(&read.payload, &now.payload).then_some(now.version);
                }
            })?;
        }
        Ok(rows.iter().map(|row| found[&row.key].1).collect())
    }
}
