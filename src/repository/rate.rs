//! `pitcher_rate` says up to which time each gateway's `rate` is reserved, so that all nodes share
//! it.
//!
//! No statement here is in a transaction, because a process that froze inside one would keep the
//! row locked, and no other node could send.

use std::time::Duration;

use super::Repository;
use crate::db::{Borrower, row_struct, sql};
use crate::error::{Error, Result};

/// A stored time is ignored if it is more than a minute ahead, and also more than this many times
/// the length that the caller asks for. It is then left over from a lower `rate`, or from before
/// the database's clock was set back.
const MOST_RESERVATIONS_AHEAD: i64 = 1000;
const MINUTE_US: i64 = 60_000_000;

row_struct! {
    struct RateRow {
        reserved_until_us: i64,
        now_ms: i64,
    }
}

/// Reserves the gateway for `length`, and returns how long it is until that time begins.
pub(crate) fn reserve(
    repository: &Repository,
    gateway: &str,
    length: Duration,
) -> Result<Duration> {
    let length_us = length.as_micros().max(1) as i64;
    let now = repository.db.dialect().now_millis();
    let select =
        format!("SELECT reserved_until_us, {now} AS now_ms FROM pitcher_rate WHERE gateway = ?");
    let insert = "INSERT INTO pitcher_rate (gateway, reserved_until_us) VALUES (?, 0)";
    let update =
        "UPDATE pitcher_rate SET reserved_until_us = ? WHERE gateway = ? AND reserved_until_us = ?";
    // All jobs of the gateway wait for this, so it must not wait behind one job's other statements.
    let db = repository.db.with_borrower(Borrower::new_for_repository());
    // If the answer to an update is lost, the next try reserves again, which only wastes a slot.
    db.run(|connection| {
        loop {
            let Some(row) = connection.row::<RateRow>(&sql!(select, gateway))? else {
                match connection.execute(&sql!(insert, gateway)) {
                    Ok(_) | Err(Error::Duplicate(_)) => continue,
                    Err(error) => return Err(error),
                }
            };
            let now_us = row.now_ms * 1000;
            let mut delay_us = (row.reserved_until_us - now_us).max(0);
            if delay_us > MINUTE_US.max(length_us.saturating_mul(MOST_RESERVATIONS_AHEAD)) {
                delay_us = 0;
            }
            let until = now_us + delay_us + length_us;
            // The update matches no row if another node has reserved since the select.
            if connection.execute(&sql!(update, until, gateway, row.reserved_until_us))? > 0 {
                return Ok(Duration::from_micros(delay_us as u64));
            }
        }
    })
}
