//! `pitcher_brake`: the messages in a row that ended unsent, for each job and gateway.

use std::fmt;
use std::time::{Duration, Instant};

use super::Repository;
use super::lease::Lease;
use crate::db::{Connection, sql};
use crate::error::Result;
use crate::message::{Key, Status};

/// The messages that ended unsent since a gateway last accepted one of a job's.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Streak {
    pub gateway: String,
    pub unsent: usize,
    /// Those of them that `replay` cannot send again, or that may have arrived.
    pub unsafe_to_replay: usize,
    /// When the first of them ended, and when the last did.
    pub since: Instant,
    pub last_at: Instant,
    pub last_status: Status,
    /// It quotes neither the message nor the reply.
    pub last_reason: String,
    /// Whether the last of them may have reached its recipient. It ended as `UNKNOWN`, or a rule that
    /// may be wrong rejected it.
    pub last_may_have_arrived: bool,
    /// The key behind which the next trial goes on through the source.
    pub trial_cursor: Option<Key>,
}

impl Streak {
    /// From this length on, it is unlikely to be chance.
    pub const SUSPICIOUS: usize = 20;
    const MOST_UNSENT: usize = 1000;
    const MOST_UNSAFE_TO_REPLAY: usize = 100;

    /// Whether it is long enough for the brake to hold.
    pub fn engages_brake(&self) -> bool {
        self.unsent >= Self::MOST_UNSENT || self.unsafe_to_replay >= Self::MOST_UNSAFE_TO_REPLAY
    }

    fn cursor_json(&self) -> Option<String> {
        self.trial_cursor
            .as_ref()
            .map(|key| serde_json::to_string(key).expect("plain data"))
    }
}

impl fmt::Display for Streak {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            gateway,
            unsent,
            last_reason,
            ..
        } = self;
        let status = self.last_status.name();
        write!(
            out,
            "{unsent} messages in a row for gateway {gateway} were not accepted, the last as {status} ({last_reason})"
        )?;
        if self.engages_brake() {
            write!(
                out,
                ". The brake holds, so rows stay in the table until one is accepted. Mend the cause, and `replay` what ended"
            )?;
        }
        write!(
            out,
            ". See `pitcher messages --status {}`",
            status.to_lowercase()
        )
    }
}

fn millis_ago(millis: i64) -> Instant {
    Instant::now()
        .checked_sub(Duration::from_millis(millis.max(0) as u64))
        .unwrap_or_else(Instant::now)
}

pub(super) fn select(connection: &mut Connection, job: &str) -> Result<Vec<Streak>> {
    let query = format!(
        "SELECT gateway, unsent, unsafe_to_replay, {now} - since_ms, last_status, last_reason, trial_cursor, \
         {now} - last_ms, last_may_have_arrived FROM pitcher_brake WHERE job_name = ?",
        now = connection.dialect().now_millis()
    );
    connection.all(&sql!(query, job), |row| {
        let status = row.text(4);
        Ok(Streak {
            gateway: row.text(0),
            unsent: row.int(1)? as usize,
            unsafe_to_replay: row.int(2)? as usize,
            since: millis_ago(row.int(3)?),
            last_at: millis_ago(row.int(7)?),
            last_status: Status::ALL
                .into_iter()
                .find(|known| known.name() == status)
                .unwrap_or(Status::Unknown),
            last_reason: row.text(5),
            last_may_have_arrived: row.int(8)? != 0,
            trial_cursor: serde_json::from_slice(row.bytes(6)).ok(),
        })
    })
}

pub(crate) fn load(repository: &Repository, job: &str) -> Result<Vec<Streak>> {
    repository.db.run(|connection| select(connection, job))
}

/// Forgets a job's streaks, as an operator may ask. Its master notices that they are gone.
pub(crate) fn delete_all(repository: &Repository, job: &str) -> Result<usize> {
    repository.db.run(|connection| {
        connection.execute(&sql!("DELETE FROM pitcher_brake WHERE job_name = ?", job))
    })
}

/// Makes `streaks` all that is stored for the job.
pub(crate) fn store(lease: &Lease, streaks: &[Streak]) -> Result<()> {
    lease.write(|connection| {
            connection.execute(&sql!("DELETE FROM pitcher_brake WHERE job_name = ?", lease.job()))?;
            let insert = format!(
                "INSERT INTO pitcher_brake \
                 (job_name, gateway, unsent, unsafe_to_replay, since_ms, last_ms, last_status, last_reason, trial_cursor, last_may_have_arrived) \
                 VALUES (?, ?, ?, ?, {now} - ?, {now} - ?, ?, ?, ?, ?)",
                now = connection.dialect().now_millis()
            );
            for streak in streaks {
                connection.execute(&sql!(
                    insert,
                    lease.job(),
                    &streak.gateway,
                    streak.unsent,
                    streak.unsafe_to_replay,
                    streak.since.elapsed().as_millis() as i64,
streak.last_at.elapsed().as_millis() as i64,
                    streak.last_status.name(),
                    &streak.last_reason,
                    streak.cursor_json(),
i64::from(streak.last_may_have_arrived),
                ))?;
            }
            Ok(())
        })
}
