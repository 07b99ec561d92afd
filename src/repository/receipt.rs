//! Delivery receipts. Whatever their order or number, `DELIVERED` wins over `UNDELIVERED`.

use uuid::Uuid;

use super::{Repository, lookup};
use crate::db::{Connection, FromRow, row_struct, sql};
use crate::error::{Error, Result};
use crate::message::Receipt;

/// How long a receipt waits for its result, which `save_results = false` may never write.
const WAIT_MILLIS: i64 = 3 * 86_400_000;

row_struct! {
    struct ReceiptRow {
        message_id: Uuid,
        gateway: String,
        status: String,
        detail: String,
    }
}

/// Applies `receipt` to its result. If the result is not written yet, the receipt waits in
/// `pitcher_receipt`.
pub(crate) fn store(repository: &Repository, gateway: &str, receipt: &Receipt) -> Result<()> {
    let stored = repository.db.run(|connection| {
        if apply(connection, gateway, receipt)? > 0 {
            return Ok(());
        }
        let insert = format!(
            "INSERT INTO pitcher_receipt (message_id, gateway, status, detail, received_ms) \
             VALUES (?, ?, ?, ?, {})",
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
    let columns = ReceiptRow::columns(repository.db.dialect());
    let query = sql!(format!(
        "SELECT {columns} FROM pitcher_receipt w \
         WHERE (SELECT 1 FROM pitcher_result r WHERE r.message_id = w.message_id) = 1 LIMIT 1000"
    ));
    let delete = "DELETE FROM pitcher_receipt WHERE message_id = ? AND gateway = ? AND status = ?";
    repository.db.run_once(|connection| {
        let ready: Vec<ReceiptRow> = connection.rows(&query)?;
        let count = ready.len();
        for row in ready {
            let receipt = Receipt {
                message_id: row.message_id,
                delivered: row.status == "DELIVERED",
                detail: row.detail,
            };
            apply(connection, &row.gateway, &receipt)?;
            connection.execute(&sql!(
                delete,
                row.message_id,
                &row.gateway,
                receipt.status()
            ))?;
        }
        Ok(count)
    })
}

/// Deletes the receipts that have waited too long for their results, and counts them.
pub(crate) fn prune(repository: &Repository) -> Result<usize> {
    let delete = format!(
        "DELETE FROM pitcher_receipt WHERE received_ms < (SELECT {}) - ?",
        repository.db.dialect().now_millis()
    );
    repository
        .db
        .run_once(|connection| connection.execute(&sql!(delete, WAIT_MILLIS)))
}

/// Gives the receipt's status to its result, even to one that ended in doubt. Returns how many
/// results it changed.
fn apply(connection: &mut Connection, gateway: &str, receipt: &Receipt) -> Result<usize> {
    if let Some(insert) = lookup::add_status(receipt.message_id, receipt.status()) {
        match connection.execute(&insert) {
            Ok(_) | Err(Error::Duplicate(_)) => {}
            Err(error) => return Err(error),
        }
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
