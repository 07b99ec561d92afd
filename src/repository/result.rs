//! `pitcher_result`: a row for each message that has ended.

use uuid::{Builder, Uuid};

use super::{Chunk, Lease};
use crate::db::{Connection, Record, Value, Values};
use crate::error::{Error, Result};
use crate::message::{Ended, Key};

/// Larger statements fall out of the processor's caches, here and in the server.
const ROWS_A_STATEMENT: usize = 512;

impl Lease {
    /// Writes the results of the messages at `indices`, and frees what is settled.
    pub(crate) fn complete(&self, chunk: &mut Chunk, gateway: &str, indices: &[usize]) -> Result<()> {
        self.settle(chunk, |connection, chunk| {
            indices.chunks(ROWS_A_STATEMENT).try_for_each(|indices| {
                let ended: Vec<_> = indices.iter().filter_map(|index| chunk.ended(*index, gateway)).collect();
                insert(connection, self.job(), chunk.instance_id, &ended)
            })
        })
    }
}

fn insert(connection: &mut Connection, job: &str, instance_id: i64, ended: &[Ended<'_>]) -> Result<()> {
    let (messages, outcomes) = (ended.iter().map(|one| one.message), ended.iter().map(|one| one.outcome));
    let gateways = match ended {
        [first, rest @ ..] if rest.iter().all(|one| one.gateway == first.gateway) => {
            Values::same(first.gateway)
        }
        _ => Values::each(ended.iter().map(|one| one.gateway)),
    };
    connection.insert_all(
        "pitcher_result",
        vec![
            ("message_id", Values::each(messages.clone().map(|message| message.id))),
            ("job_name", Values::same(job)),
            ("job_instance_id", Values::same(instance_id)),
            ("source_key", Values::each(messages.clone().map(|message| key_text(&message.row.key)))),
            ("status", Values::each(outcomes.clone().map(|outcome| outcome.status.name()))),
            ("gateway", gateways),
            ("attempts", Values::each(outcomes.clone().map(|outcome| outcome.attempts))),
            ("response", Values::each(outcomes.clone().map(|outcome| &*outcome.response))),
            ("payload", Values::each(messages.map(|message| message.payload()))),
            ("completed_at", Values::each(outcomes.map(|outcome| Value::Instant(outcome.at)))),
        ],
    )
}

/// An id starts with the time its row was read, so the primary key finds results by time.
pub(super) fn first_id_at(millis: u64) -> Uuid {
    Builder::from_unix_timestamp_millis(millis, &[0; 10]).into_uuid()
}

pub(super) fn read_id(row: &Record, column: usize) -> Result<Uuid> {
    row.text(column).parse().map_err(|_| Error::Failed("not a message id".to_owned()))
}

/// PostgreSQL stores no NUL in text. The payload has the key as it was.
fn key_text(key: &Key) -> String {
    let text = key.to_string();
    if text.contains('\0') { text.replace('\0', "\\0") } else { text }
}
