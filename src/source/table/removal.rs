//! Deleting or marking exactly the rows that were read: by key, and only while their content is the same.

use super::Table;
use super::children::SHARED_KEY;
use super::keys::KeyStatement;
use super::statement::SourceTime;
use crate::config::ConfigLocation;
use crate::db::{Connection, Dialect, Sql, Value};
use crate::error::{Error, Result};
use crate::message::{Ended, Key, Row};

/// The messages of one row.
pub(super) type Siblings<'a> = &'a [Ended<'a>];

fn row<'a>(siblings: &Siblings<'a>) -> &'a Row {
    &siblings[0].message.row
}

impl Table {
    /// Has the server check the grants, so that nothing is sent that could never be settled.
    pub(super) fn try_removal(&self, location: &ConfigLocation) -> Result<()> {
        let table = &self.shape.quoted;
        if let (Dialect::Mysql, Some(index)) = (self.shape.dialect, &self.shape.key_index) {
            let lookup = format!(
                "SELECT 1 FROM {table} FORCE INDEX ({}) WHERE 1 = 0",
                self.shape.dialect.quote(index)
            );
            self.probe(
                &location.child("key"),
                "Its index must be visible",
                |connection| connection.each(&Sql::raw(&lookup), |_| ()),
            )?;
        }
        match &self.mark {
            None => self.probe(
                &location.child("table"),
                "Grant SELECT and DELETE on it",
                |connection| connection.script(&format!("EXPLAIN DELETE FROM {table} WHERE 1 = 0")),
            ),
            Some(mark) => self.probe(
                &location.child("mark"),
                "It needs UPDATE, and values that fit",
                |connection| mark.try_on(connection, &self.shape),
            ),
        }?;
        self.on_result
            .iter()
            .filter(|statement| statement.is_plain_write)
            .try_for_each(|statement| {
                self.probe(
                    &location.child("on_result"),
                    "Check the statement",
                    |connection| {
                        let moment = SourceTime::new(self.clock.now(connection)?);
                        statement.explain(connection, &moment)
                    },
                )
            })
    }

    pub(super) fn remove_rows(
        &self,
        connection: &mut Connection,
        ended: &[Ended<'_>],
    ) -> Result<()> {
        let mut rows: Vec<Siblings<'_>> = ended
            .chunk_by(|a, b| a.message.row.key == b.message.row.key)
            .collect();
        if let Some(row) = rows
            .iter()
            .map(row)
            .find(|row| row.key.parts().len() != self.shape.key.len())
        {
            return Err(Error::Failed(format!(
                "row {} was read under another `key`. Set that key again",
                self.job.privacy.key_of_row(row)
            )));
        }
        // PostgreSQL locks a row only for those who may UPDATE it, but it has `xmin`, which changes
        // with every write. Only a row whose `xmin` did change needs its content compared.
        let by_version = connection.dialect() == Dialect::Postgres && self.mark.is_none();
        if by_version && self.on_result.is_empty() {
            let versions: Vec<_> = rows.iter().map(|siblings| row(siblings).version).collect();
            let deleted =
                connection.execute(&self.versioned_delete(&keys(&rows), &versions, true))?;
            if is_all(deleted, &rows)? {
                return Ok(());
            }
        }
        let versions = self.keep_unchanged(connection, &mut rows, !by_version)?;
        if rows.is_empty() {
            return Ok(());
        }
        match (&self.mark, rows.as_slice()) {
            // A mark that stayed would make the row look settled, or edited, when it is tried again.
            (Some(mark), [only]) if !self.has_transactions => {
                mark.remember(connection, &self.shape, &row(only).key)?;
                let settled = self.settle(connection, &rows, &versions);
                if settled.is_err() {
                    mark.undo(connection, &self.shape, &row(only).key)?;
                }
                settled
            }
            _ => self.settle(connection, &rows, &versions),
        }
    }

    /// Marks or deletes rows that are known to be unchanged, and runs `on_result` for their messages.
    fn settle(
        &self,
        connection: &mut Connection,
        rows: &[Siblings<'_>],
        versions: &[u32],
    ) -> Result<()> {
        let needs_time = self.mark.is_some() || !self.on_result.is_empty();
        let moment = SourceTime::new(if needs_time {
            self.clock.now(connection)?
        } else {
            Default::default()
        });
        let marked = self
            .mark
            .as_ref()
            .map(|mark| mark.apply(connection, &self.shape, rows, &moment))
            .transpose()?;
        for rows in rows.chunks(128).filter(|_| !self.on_result.is_empty()) {
            let (dialect, moment) = (self.shape.dialect, &moment);
            let of_message = |ended| {
                self.on_result
                    .iter()
                    .map(move |statement| statement.for_message(dialect, ended, moment))
            };
            let statements: Vec<_> = rows
                .iter()
                .copied()
                .flatten()
                .flat_map(of_message)
                .collect();
            connection
                .execute_all(&statements)
                .map_err(|error| error.about("on_result"))?;
        }
        let statements = match marked {
            Some(_) => Vec::new(),
            None if self.shape.has_versions() => {
                vec![self.versioned_delete(&keys(rows), versions, false)]
            }
            None => self.shape.by_keys(&KeyStatement::Delete, &keys(rows)),
        };
        let deleted = statements
            .iter()
            .map(|statement| connection.execute(statement))
            .sum::<Result<usize>>()?;
        if is_all(deleted, rows)? {
            return Ok(());
        }
        self.require_gone(connection, rows)
    }

    /// A row that still waits after its DELETE or UPDATE would be sent again at every poll.
    fn require_gone(&self, connection: &mut Connection, rows: &[Siblings<'_>]) -> Result<()> {
        let mut left = 0;
        for query in self
            .shape
            .select_by_keys(&keys(rows), &self.waiting(), false)
        {
            connection.each(&query, |_| left += 1)?;
        }
        match (left, &self.mark) {
            (0, _) => Ok(()),
            (_, None) => Err(Error::Failed(
                "the DELETE left the row in place; a trigger or policy keeps it".to_owned(),
            )),
            (_, Some(_)) => Err(Error::Failed(
                "the marked row still counts as waiting; see `mark` and `where`".to_owned(),
            )),
        }
    }

    /// Drops the rows that are no longer as they were read, and gives the versions of the others.
    fn keep_unchanged(
        &self,
        connection: &mut Connection,
        rows: &mut Vec<Siblings<'_>>,
        lock: bool,
    ) -> Result<Vec<u32>> {
        let versions = self.versions(
            connection,
            &rows.iter().map(row).collect::<Vec<_>>(),
            &self.unmarked(),
            lock,
        )?;
        let mut found = versions.iter();
        let dropped: Vec<_> = rows
            .extract_if(.., |_| found.next() == Some(&None))
            .map(|siblings| row(&siblings))
            .collect();
        // Row-level security hides a row from a lock, and would leave it for the next poll to send again.
        let may_be_hidden =
            lock && connection.dialect() == Dialect::Postgres && !dropped.is_empty();
        if may_be_hidden
            && self
                .versions(connection, &dropped, &self.unmarked(), false)?
                .iter()
                .any(Option::is_some)
        {
            return Err(Error::Failed(
                "a row-level security policy keeps the row from being updated".to_owned(),
            ));
        }
        Ok(versions.into_iter().flatten().collect())
    }

    fn versioned_delete<'a>(&self, keys: &[&'a Key], versions: &[u32], sorted: bool) -> Sql<'a> {
        let shape = &self.shape;
        let names: Vec<_> = (0..shape.key.len())
            .map(|location| format!("pitcher_{location}"))
            .collect();
        let (names, columns) = (names.join(", "), shape.key_list());
        let versions = versions
            .iter()
            .map(|version| Value::Int((*version as i32).into()))
            .collect();
        let mut delete = Sql::raw(format!("DELETE FROM {} USING unnest(", shape.quoted));
        shape.arrays(&mut delete, keys);
        delete.push(", ").bind(Value::Array(versions)).push(&format!(
            ") AS pitcher_read ({names}, pitcher_xmin) WHERE ({columns}) = ({names}) AND xmin = pitcher_xmin::int4"
        ));
        // With a range the planner walks one stretch of the index, and not the whole table.
        if sorted {
            shape.compare(delete.push(" AND "), ">=", keys[0]);
            shape.compare(delete.push(" AND "), "<=", keys[keys.len() - 1]);
        }
        delete.replanned()
    }
}

/// Whether a statement that wrote `written` rows reached all of `rows`. It must not reach others.
fn is_all(written: usize, rows: &[Siblings<'_>]) -> Result<bool> {
    if written > rows.len() {
        return Err(Error::Failed(SHARED_KEY.to_owned()));
    }
    Ok(written == rows.len())
}

fn keys<'a>(rows: &[Siblings<'a>]) -> Vec<&'a Key> {
    rows.iter().map(|siblings| &row(siblings).key).collect()
}
