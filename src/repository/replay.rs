//! What a replay does to the results that it sends again.

use std::collections::HashMap;

use uuid::Uuid;

use crate::db::{Connection, FromRow, Sql, for_ids, row_struct};
use crate::error::Result;
use crate::message::{Ended, Message, Status};

/// Returns the statements that mark the results that `messages` send again.
pub(super) fn mark_replayed(messages: &[Message]) -> Vec<Sql<'static>> {
    let ids: Vec<_> = messages
        .iter()
        .filter_map(|message| message.replay_of())
        .collect();
    for_ids(
        "UPDATE pitcher_result SET no_replay = 'replayed' WHERE message_id",
        &ids,
    )
    .collect()
}

row_struct! {
    struct OldResultRow {
        message_id: Uuid,
        status: String,
    }
}

/// Deletes the old result of each replayed message in `ended` that kept its id, to make room for
/// the new one.
///
/// The old result stays if it says more than the new one: that the message arrived, or that it may
/// have. The message is then removed from `ended`, and its old result can be replayed again.
pub(super) fn supersede(connection: &mut Connection, ended: &mut Vec<Ended<'_>>) -> Result<()> {
    let mut ids = Vec::new();
    for one in ended.iter() {
        if one.message.replay_of() == Some(one.message.id) {
            ids.push(one.message.id);
        }
    }
    if ids.is_empty() {
        return Ok(());
    }
    let columns = OldResultRow::columns(connection.dialect());
    let select = format!("SELECT {columns} FROM pitcher_result WHERE message_id");
    let mut old = HashMap::new();
    for query in for_ids(&select, &ids) {
        for row in connection.rows::<OldResultRow>(&query)? {
            old.insert(row.message_id, row.status);
        }
    }
    let says_less = |one: &mut Ended<'_>| match old.get(&one.message.id).map(String::as_str) {
        Some("DELIVERED") => true,
        Some("UNKNOWN" | "FAILED") => !matches!(
            one.outcome.status,
            Status::Sent | Status::Unknown | Status::Failed
        ),
        _ => false,
    };
    let kept: Vec<_> = ended
        .extract_if(.., says_less)
        .map(|one| one.message.id)
        .collect();
    let replaced: Vec<_> = ended
        .iter()
        .map(|one| one.message.id)
        .filter(|id| old.contains_key(id))
        .collect();
    let reopen =
        "UPDATE pitcher_result SET no_replay = NULL, replay_of = message_id WHERE message_id";
    let changes = for_ids(reopen, &kept).chain(for_ids(
        "DELETE FROM pitcher_result WHERE message_id",
        &replaced,
    ));
    connection.execute_all(&Vec::from_iter(changes))
}
