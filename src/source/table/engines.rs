//! MySQL's storage engines that cannot roll back, such as MyISAM, Aria and MEMORY.

use super::Table;
use super::schema::TableSchema;
use super::statement::SourceTime;
use crate::config::words;
use crate::db::{Connection, Database, Dialect, Sql};
use crate::error::Result;

/// The query for the tables that cannot roll back. A view has no engine, and may stand for such a table.
fn without_transactions() -> Sql<'static> {
    Sql::raw(
        "SELECT 1 FROM information_schema.TABLES WHERE COALESCE(ENGINE, '') NOT IN \
         (SELECT ENGINE FROM information_schema.ENGINES WHERE TRANSACTIONS = 'YES')",
    )
}

/// Whether a rollback undoes every write, as it was found for some statements.
pub(super) struct Rollback {
    statements: String,
    pub is_whole: bool,
}

/// Whether a rollback undoes what is written to the table itself.
pub(super) fn has_transactions(db: &Database, shape: &TableSchema) -> Result<bool> {
    if shape.dialect != Dialect::Mysql {
        return Ok(true);
    }
    let names = [shape.schema.clone().into(), shape.name.clone().into()];
    let query = without_transactions().and(" AND TABLE_SCHEMA = ? AND TABLE_NAME = ?", names);
    Ok(db.run(|connection| connection.number(&query))? == 0)
}

impl Table {
    /// Whether settling many rows at once can fail halfway, and leave writes that must not be repeated.
    pub(super) fn must_settle_singly(&self) -> Result<bool> {
        match (self.has_transactions, self.on_result.is_empty()) {
            (false, true) => Ok(self
                .mark
                .as_ref()
                .is_some_and(|mark| !mark.surely_ends_waiting)),
            (false, false) => Ok(true),
            (true, false) if self.shape.dialect == Dialect::Mysql => self
                .db
                .run(|connection| Ok(!self.on_result_rolls_back(connection)?)),
            (true, _) => Ok(false),
        }
    }

    /// It is asked again when the month changes, since the new month's table may have another engine.
    fn on_result_rolls_back(&self, connection: &mut Connection) -> Result<bool> {
        let moment = SourceTime::new(self.clock.now(connection)?);
        let statements: Vec<_> = self
            .on_result
            .iter()
            .map(|statement| statement.text(&moment))
            .collect();
        let statements = statements.join("\n");
        if let Some(known) = self
            .rollback
            .lock()
            .as_ref()
            .filter(|known| known.statements == statements)
        {
            return Ok(known.is_whole);
        }
        // Any word of a statement may be the name of a schema or of a table, and so may anything in backticks.
        let names = || {
            words(&statements)
                .chain(statements.split('`').skip(1).step_by(2))
                .map(str::to_owned)
        };
        let mut query = without_transactions();
        query
            .push(" AND (TABLE_SCHEMA = DATABASE() OR TABLE_SCHEMA IN ")
            .list(names())
            .push(")");
        // A procedure may write to any table.
        if self
            .on_result
            .iter()
            .all(|statement| statement.is_plain_write)
        {
            query.push(" AND TABLE_NAME IN ").list(names());
        }
        let is_whole = connection.number(query.push(" LIMIT 1"))? == 0;
        // A table that is still missing has no engine yet, so the answer is kept only once all exist.
        let mut writes = self
            .on_result
            .iter()
            .filter(|statement| statement.is_plain_write);
        if writes.all(|statement| statement.explain(connection, &moment).is_ok()) {
            *self.rollback.lock() = Some(Rollback {
                statements,
                is_whole,
            });
        }
        Ok(is_whole)
    }
}
