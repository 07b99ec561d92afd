//! Delivery receipts. Whatever their order or number, `DELIVERED` wins over `UNDELIVERED`.

use super::result::read_id;
use super::{Repository, lookup};
use crate::db::{Connection, sql};
use crate::error::{Error, Result};
use crate::message::Receipt;

/// How long a receipt waits for its result, which `save_results = false` may never write.
const WAIT_MILLIS: i64 = 3 * 86_400_000;

/// Once this returns, the receipt is in its result or waits for it.
pub(crate) fn store(repository: &Repository, gateway: &str, receipt: &Receipt) -> Result<()> {
    let stored = repository.db.run(|connection| {
        if apply(connection, gateway, receipt)? > 0 {
            return Ok(());
        }
        let insert = format!(
            "INSERT INTO pitcher_receipt VALUES (?, ?, ?, ?, {})",
            connection.dialect().now_millis()
        );
        connection
            .execute(&sql!(
                insert,
                receipt.message_id,
                gateway,
                receipt.status(),
                &receipt.detail
            ))
            .map(drop)
    });
    match stored {
        Err(Error::Duplicate(_)) => Ok(()),
        stored => stored,
    }
}

/// Applies the receipts whose results have been written since, and counts them.
pub(crate) fn apply_early(repository: &Repository) -> Result<usize> {
    repository.db.once(|connection| {
            let query = sql!(
                "SELECT CAST(w.message_id AS CHAR(36)), w.gateway, w.status, w.detail FROM pitcher_receipt w \
                 WHERE (SELECT 1 FROM pitcher_result r WHERE r.message_id = w.message_id) = 1 LIMIT 1000"
            );
            let ready = connection.all(&query, |row| {
                let message_id = read_id(row, 0)?;
                Ok((
                    row.text(1),
                    Receipt { message_id, delivered: row.text(2) == "DELIVERED", detail: row.text(3) },
                ))
            })?;
            for (gateway, receipt) in &ready {
                apply(connection, gateway, receipt)?;
                let delete =
                    "DELETE FROM pitcher_receipt WHERE message_id = ? AND gateway = ? AND status = ?";
                connection.execute(&sql!(delete, receipt.message_id, gateway, receipt.status()))?;
            }
            Ok(ready.len())
        })
}

pub(crate) fn prune(repository: &Repository) -> Result<usize> {
    let delete = format!(
        "DELETE FROM pitcher_receipt WHERE received_ms < (SELECT {}) - ?",
        repository.db.dialect().now_millis()
    );
    repository
        .db
        .once(|connection| connection.execute(&sql!(delete, WAIT_MILLIS)))
}

/// A receipt also settles a message that ended in doubt.
fn apply(connection: &mut Connection, gateway: &str, receipt: &Receipt) -> Result<usize> {
    match lookup::add_status(receipt.message_id, receipt.status())
        .map(|insert| connection.execute(&insert))
    {
        None | Some(Ok(_) | Err(Error::Duplicate(_))) => {}
        Some(Err(error)) => return Err(error),
    }
    let overrides = if receipt.delivered {
        ", 'UNDELIVERED'"
    } else {
        ""
    };
    let update = format!(
        "UPDATE pitcher_result SET status = ?, receipt = ? \
         WHERE message_id = ? AND gateway = ? AND status IN ('SENT', 'UNKNOWN', 'FAILED'{overrides})"
    );
    connection.execute(&sql!(
        update,
        receipt.status(),
        &receipt.detail,
        receipt.message_id,
        gateway
    ))
}
