//! Deleting exactly the rows that were read: by key, and only while their content is the same.

use super::Table;
use crate::db::{Connection, Dialect, Sql, Value};
use crate::error::{Error, Result};
use crate::message::{Key, Message, Outcome, Row};

impl Table {
    /// Has the server check the grant, so that nothing is sent that could never be deleted.
    pub(super) fn try_removal(&self, connection: &mut Connection) -> Result<()> {
        let delete = format!("EXPLAIN DELETE FROM {} WHERE 1 = 0", self.shape.quoted);
        connection.script(&delete)
    }

    pub(super) fn remove_rows(
        &self,
        connection: &mut Connection,
        ended: &[(&Message, &Outcome)],
    ) -> Result<()> {
        let rows: Vec<&Row> = ended.iter().map(|(message, _)| &message.row).collect();
        if let Some(row) = rows.iter().find(|row| row.key.parts().len() != self.shape.key.len()) {
            let key = &row.key;
            return Err(Error::Failed(format!("row {key} was read under another `key`. Set that key again")));
        }
        let all_gone = match connection.dialect() {
            Dialect::Postgres => self.delete_by_version(connection, &rows)?,
            _ => self.lock_and_delete(connection, &rows)?,
        };
        match all_gone {
            true => Ok(()),
            false => {
                Err(Error::Failed("the DELETE left the row in place; a trigger or policy keeps it".into()))
            }
        }
    }

    fn lock_and_delete(&self, connection: &mut Connection, rows: &[&Row]) -> Result<bool> {
        let (keys, _) = self.unchanged(connection, rows, true)?;
        let delete = match connection.dialect() {
            Dialect::Mysql => format!("DELETE {}", self.shape.quoted),
            _ => "DELETE".to_owned(),
        };
        let mut deleted = 0;
        for statement in self.shape.by_keys(&delete, &keys) {
            deleted += connection.execute(&statement)?;
        }
        // A cascade may have taken some first.
        Ok(deleted == keys.len() || self.unchanged(connection, rows, true)?.0.is_empty())
    }

    /// PostgreSQL locks a row only for those who may UPDATE it, but it has `xmin`, which changes
    /// with every write. Only a row whose `xmin` did change has its content compared.
    fn delete_by_version(&self, connection: &mut Connection, rows: &[&Row]) -> Result<bool> {
        let (mut keys, mut versions): (Vec<_>, Vec<_>) =
            rows.iter().map(|row| (&row.key, row.version)).unzip();
        for round in 0..3 {
            if keys.is_empty()
                || connection.execute(&self.versioned_delete(&keys, &versions, round == 0))? == keys.len()
            {
                return Ok(true);
            }
            (keys, versions) = self.unchanged(connection, rows, false)?;
        }
        Ok(keys.is_empty())
    }

    fn versioned_delete<'a>(&self, keys: &[&'a Key], versions: &[u32], sorted: bool) -> Sql<'a> {
        let shape = &self.shape;
        let names: Vec<_> = (0..shape.key.len()).map(|place| format!("pitcher_{place}")).collect();
        let (names, columns) = (names.join(", "), shape.key_list());
        let versions = versions.iter().map(|version| Value::Int((*version as i32).into())).collect();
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

    /// The keys and present versions of those `rows` that are still there as they were read.
    fn unchanged<'a>(
        &self,
        connection: &mut Connection,
        rows: &[&'a Row],
        lock: bool,
    ) -> Result<(Vec<&'a Key>, Vec<u32>)> {
        let versions = self.versions(connection, rows, lock)?;
        Ok(rows.iter().zip(versions).filter_map(|(row, version)| Some((&row.key, version?))).unzip())
    }
}
