//! Which rows are waiting, and reading them.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use chrono::Utc;

use super::children::SHARED_KEY;
use super::clock::Time;
use super::{Table, enclosed};
use crate::config::ConfigLocation;
use crate::db::{Connection, Record, Sql};
use crate::error::{Error, Result};
use crate::message::{Key, Row};
use crate::source::{Page, Scan};

/// A larger row stays where it is: it could not be stored within MySQL's default packet size.
const LARGEST_ROW: usize = 8 << 20;

/// One where `condition` holds, and zero where it does not or is NULL.
fn flag(condition: &str) -> String {
    format!("CASE WHEN {} THEN 1 ELSE 0 END", enclosed(condition))
}

impl Table {
    /// The condition for a row that this job's own settings ask it to send now.
    pub(super) fn asked_for(&self) -> Sql<'static> {
        let mut terms = vec![
            self.settings
                .filter
                .as_deref()
                .map_or("1 = 1".to_owned(), enclosed),
        ];
        terms.extend(self.times.send_at.as_ref().map(Time::has_come));
        terms.extend(self.expansion.condition(&self.shape));
        let mut asked_for = Sql::raw(terms.join(" AND "));
        for condition in [self.unmarked()].iter().chain(&self.narrowed_to) {
            asked_for.push(" AND ").append(condition);
        }
        asked_for
    }

    /// The condition for a row that should be sent now.
    pub(super) fn waiting(&self) -> Sql<'static> {
        let mut waiting = self.asked_for();
        self.neighbours.read().leave_out(&mut waiting);
        waiting
    }

    pub(super) fn any_row(&self, connection: &mut Connection, condition: &Sql<'_>) -> Result<bool> {
        let mut query = Sql::raw(format!("SELECT 1 FROM {} WHERE ", self.shape.quoted));
        Ok(connection.number(query.append(condition).push(" LIMIT 1"))? == 1)
    }

    /// The condition for a row that the job's sending window applies to.
    fn windowed(&self) -> &str {
        self.job.window_for.as_deref().unwrap_or("1 = 1")
    }

    /// The longest that a waiting row has been due. A row is not due while its window is closed.
    pub(super) fn longest_wait(&self) -> Result<Option<Duration>> {
        let Some(created_at) = &self.times.created_at else {
            return Ok(None);
        };
        let send_at = self
            .times
            .send_at
            .as_ref()
            .map_or("NULLIF(0, 0)".to_owned(), Time::millis_until);
        let until_due =
            "CASE WHEN until_sent > until_created THEN until_sent ELSE until_created END";
        let mut query = Sql::raw(format!(
            "SELECT MIN(CASE WHEN windowed = 0 THEN {until_due} END), MIN(CASE WHEN windowed = 1 THEN {until_due} END) \
             FROM (SELECT {} AS until_created, {send_at} AS until_sent, {} AS windowed FROM {} WHERE ",
            created_at.millis_until(),
            flag(self.windowed()),
            self.shape.quoted
        ));
        query.append(&self.waiting()).push(") pitcher_query");
        let wait = |until: Option<i64>| {
            until.map(|millis| Duration::from_millis(millis.min(0).unsigned_abs()))
        };
        let waits = self.db.run(|connection| {
            connection.first(&query, |row| {
                Ok([wait(row.optional_int(0)?), wait(row.optional_int(1)?)])
            })
        })?;
        let [at_any_hour, mut within_window] = waits.unwrap_or_default();
        if let Some(window) = self.job.window {
            let (now, zone) = (Utc::now(), self.job.timezone.get());
            let open_for = (now - window.last_opened(now, zone))
                .to_std()
                .unwrap_or_default();
            within_window = within_window
                .filter(|_| window.at(now, zone).is_open())
                .map(|wait| wait.min(open_for));
        }
        Ok(at_any_hour.max(within_window))
    }

    pub(super) fn unmarked(&self) -> Sql<'static> {
        self.mark
            .as_ref()
            .and_then(|mark| mark.unmarked.clone())
            .unwrap_or_else(|| Sql::raw("1 = 1"))
    }

    pub(super) fn try_conditions(
        &self,
        source: &ConfigLocation,
        job: &ConfigLocation,
    ) -> Result<()> {
        let (settings, times) = (&self.settings, &self.times);
        let is_time = |time: &Option<Time>| time.as_ref().map(|time| time.millis_until() + " > 0");
        let conditions = [
            (source.child("table"), Some("1 = 1".to_owned())),
            (
                source.child("where"),
                settings.filter.as_deref().map(enclosed),
            ),
            (
                source.child("urgent"),
                settings.urgent.as_deref().map(enclosed),
            ),
            (
                job.child("window_for"),
                self.job.window_for.as_deref().map(enclosed),
            ),
            (source.child("send_at"), is_time(&times.send_at)),
            (source.child("created_at"), is_time(&times.created_at)),
            (source.child("expires_at"), is_time(&times.expires_at)),
        ];
        conditions.iter().try_for_each(|(location, condition)| {
            condition
                .iter()
                .try_for_each(|condition| self.try_condition(location, &Sql::raw(condition)))
        })
    }

    pub(super) fn try_condition(
        &self,
        location: &ConfigLocation,
        condition: &Sql<'_>,
    ) -> Result<()> {
        let mut select = self.shape.select("");
        select.push(" WHERE 1 = 0 AND ").append(condition);
        self.probe(location, &self.shape.list_of_columns(), |connection| {
            connection.each(&select, |_| ())
        })
    }

    /// What is read besides the columns, in the order that [`Self::read_row`] takes it.
    fn extras(&self) -> String {
        let is_unreadable = |time: &Option<Time>| Some(flag(&time.as_ref()?.is_unreadable()?));
        let extras = [
            self.times.expires_at.as_ref().map(Time::millis_until),
            self.job.window_for.as_deref().map(flag),
            is_unreadable(&self.times.send_at),
            is_unreadable(&self.times.expires_at),
        ];
        // Most jobs have none, and pay for none.
        let used = extras
            .iter()
            .rposition(Option::is_some)
            .map_or(0, |last| last + 1);
        extras[..used]
            .iter()
            .map(|extra| format!(", {}", extra.as_deref().unwrap_or("NULL")))
            .collect()
    }

    fn read_row(&self, key: Key, record: &Record, now_micros: i64, buffer: &mut Vec<u8>) -> Row {
        let extra = |location: usize| {
            let column = self.shape.width() + location;
            (column < record.width())
                .then(|| record.optional_int(column).ok()?)
                .flatten()
        };
        let mut row = self.shape.row_of(key, record, buffer);
        row.expires_at =
            extra(0).map(|millis| now_micros.saturating_add(millis.saturating_mul(1000)));
        row.windowed = extra(1) != Some(0);
        for (location, setting) in [(2, "send_at"), (3, "expires_at")] {
            if extra(location) == Some(1) {
                row.defect = Some(
                    format!("its `{setting}` is not a time such as 2025-01-15 09:30:00").into(),
                );
            }
        }
        row
    }

    pub(super) fn read_page(&self, connection: &mut Connection, scan: &Scan<'_>) -> Result<Page> {
        let mut query = self.shape.select(&self.extras());
        query
            .push(" WHERE ")
            .append(&self.waiting())
            .push(" AND ")
            .push(&self.shape.has_key());
        match (self.settings.urgent.as_deref(), scan.urgent) {
            (Some(urgent), Some(true)) => query.push(" AND ").push(&enclosed(urgent)),
            (Some(urgent), Some(false)) => {
                query.push(&format!(" AND {} IS NOT TRUE", enclosed(urgent)))
            }
            _ => &mut query,
        };
        if scan.outside_window {
            query.push(&format!(" AND {} IS NOT TRUE", enclosed(self.windowed())));
        }
        if let Some(removable) = &self.removable {
            query.push(" AND ").push(removable);
        }
        for (operator, key) in [(">", scan.after), ("<=", scan.through)] {
            if let Some(key) = key.filter(|key| !key.parts().is_empty()) {
                self.shape.compare(query.push(" AND "), operator, key);
            }
        }
        let direction = if scan.from_end { " DESC" } else { "" };
        query
            .push(" ORDER BY ")
            .push(&self.shape.order(direction))
            .push(" LIMIT ")
            .bind(scan.rows);
        let query = if scan.after.is_some() {
            query.replanned()
        } else {
            query
        };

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
                    let key = self.job.privacy.key_of_row(&row);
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
        if scan.after.is_none() && scan.urgent != Some(true) {
            page.stranded = self
                .keyless_row(connection)?
                .or(self.hidden_by_policy(connection)?)
                .or(page.stranded);
        }
        Ok(page)
    }

    /// Says so if a waiting row has NULL in its key. Such a row is not read.
    fn keyless_row(&self, connection: &mut Connection) -> Result<Option<String>> {
        let is_found = self.shape.key_columns().any(|column| column.nullable)
            && self.any_row(
                connection,
                self.waiting()
                    .push(&format!(" AND NOT ({})", self.shape.has_key())),
            )?;
        Ok(is_found.then(|| {
            format!(
                "a row has NULL in its key `{}`. Give it a value",
                self.key_names().join(", ")
            )
        }))
    }

    /// A row that its own key does not find could never be removed, and would be sent at every poll.
    fn drop_unfindable(
        &self,
        connection: &mut Connection,
        scan: &Sql<'_>,
        page: &mut Page,
    ) -> Result<()> {
        let versions = self.versions(
            connection,
            &Vec::from_iter(&page.rows),
            &Sql::raw("1 = 1"),
            false,
        )?;
        let mut found = versions.iter();
        let missed: Vec<Row> = page
            .rows
            .extract_if(.., |_| found.next() == Some(&None))
            .collect();
        if missed.is_empty() {
            return Ok(());
        }
        if missed
            .iter()
            .any(|row| Some(&row.key) == page.more_after.as_ref())
        {
            page.more_after = page.rows.last().map(|row| row.key.clone());
        }
        // One that the scan no longer gives was only deleted or edited meanwhile.
        let (missed, mut buffer) = (
            HashSet::<&str>::from_iter(missed.iter().map(|row| &*row.payload)),
            Vec::new(),
        );
        connection.each(scan, |record| {
            let row = self
                .shape
                .row_of(self.shape.key_of(record), record, &mut buffer);
            if missed.contains(&*row.payload) {
                page.stranded = Some(format!(
                    "row {} is not found by its key as that reads. Choose another `key`",
                    self.job.privacy.key_of_row(&row)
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
        let keys: Vec<&Key> = rows
            .chunk_by(|a, b| a.key == b.key)
            .map(|same| &same[0].key)
            .collect();
        let (mut buffer, marked_by_others) =
            (Vec::new(), self.neighbours.read().marked_columns.clone());
        let (mut seen, mut is_shared) = (HashSet::new(), false);
        for query in self.shape.select_by_keys(&keys, condition, lock) {
            connection.each(&query, |record| {
                let now = self
                    .shape
                    .row_of(self.shape.key_of(record), record, &mut buffer);
                if let Some((read, version)) = found.get_mut(&now.key) {
                    is_shared |= lock && self.shape.has_versions() && !seen.insert(&read.key);
                    let is_same =
                        self.edits
                            .same_content(&read.payload, &now.payload, &marked_by_others);
                    *version = version.or(is_same.then_some(now.version));
                }
            })?;
        }
        if is_shared {
            return Err(Error::Failed(SHARED_KEY.to_owned()));
        }
        Ok(rows.iter().map(|row| found[&row.key].1).collect())
    }
}
