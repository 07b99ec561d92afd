//! An operator's order that a relay send nothing. It is a row, so it outlives every process.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use super::Repository;
use crate::db::{Connection, sql};
use crate::error::{Error, Result};

const LOOK: Duration = Duration::from_millis(500);

pub(super) fn is_paused(connection: &mut Connection, job: &str) -> Result<bool> {
    Ok(connection.number(&sql!("SELECT COUNT(*) FROM pitcher_pause WHERE job_name = ?", job))? > 0)
}

impl Repository {
    pub(crate) fn set_paused(&self, job: &str, paused: bool) -> Result<()> {
        let change = match paused {
            true => {
                sql!(format!("INSERT INTO pitcher_pause VALUES (?, {})", self.db.dialect().now_millis()), job)
            }
            false => sql!("DELETE FROM pitcher_pause WHERE job_name = ?", job),
        };
        match self.db.run(|connection| connection.execute(&change)) {
            Ok(_) | Err(Error::Duplicate(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// A flag that follows the repository until it is dropped, so that no sender waits for a query.
    pub(crate) fn watch_pause(&self, job: &str) -> Result<Arc<AtomicBool>> {
        let flag = Arc::new(AtomicBool::new(self.db.run(|connection| is_paused(connection, job))?));
        let (db, job, watched) = (self.db.clone(), job.to_owned(), Arc::downgrade(&flag));
        thread::spawn(move || {
            loop {
                thread::sleep(LOOK);
                let Some(flag) = watched.upgrade() else { break };
                if let Ok(paused) = db.once(|connection| is_paused(connection, &job))
                    && flag.swap(paused, Ordering::SeqCst) != paused
                {
                    log::info!("{job}: {}", if paused { "paused" } else { "resumed" });
                }
            }
        });
        Ok(flag)
    }
}
