//! Ids, drawn from Spring Batch's counters so that the two programs can share tables.

use super::Repository;
use super::schema::Spring;
use crate::db::{Dialect, sql};
use crate::error::Result;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Counter {
    Instance,
    Execution,
    Step,
}

impl Repository {
    /// An id is drawn before its row is written, so that repeating the write is harmless.
    pub(crate) fn next_id(&self, counter: Counter) -> Result<i64> {
        let name = match (counter, self.schema.spring) {
            (Counter::Instance, Spring::Five) => "BATCH_JOB_SEQ",
            (Counter::Instance, Spring::Six) => "BATCH_JOB_INSTANCE_SEQ",
            (Counter::Execution, _) => "BATCH_JOB_EXECUTION_SEQ",
            (Counter::Step, _) => "BATCH_STEP_EXECUTION_SEQ",
        };
        self.db.run(|connection| match connection.dialect() {
            Dialect::Postgres => connection.number(&sql!(format!("SELECT nextval('{name}')"))),
            Dialect::Mysql if self.schema.has_sequences => {
                connection.number(&sql!(format!("SELECT NEXT VALUE FOR {name}")))
            }
            Dialect::Mysql => {
                connection.execute(&sql!(format!("UPDATE {name} SET ID = LAST_INSERT_ID(ID + 1)")))?;
                connection.number(&sql!("SELECT LAST_INSERT_ID()"))
            }
            Dialect::Sqlite => connection.transaction(self.lease, |connection| {
                let insert = format!("INSERT INTO {name} VALUES (NULL) RETURNING ID");
                let id = connection.number(&sql!(insert))?;
                connection.execute(&sql!(format!("DELETE FROM {name} WHERE ID < ?"), id))?;
                Ok(id)
            }),
        })
    }
}
