//! `pitcher_result`: a row for each message that has ended.

use super::{Chunk, Lease};
use crate::db::{Value, Values};
use crate::error::Result;
use crate::message::Key;

/// Larger statements fall out of the processor's caches, here and in the server.
const ROWS_A_STATEMENT: usize = 512;

impl Lease {
    /// Writes the results of the messages at `indices`, and frees what is settled.
    pub(crate) fn complete(&self, chunk: &mut Chunk, gateway: &str, indices: &[usize]) -> Result<()> {
        self.settle(chunk, |connection, chunk| {
            indices.chunks(ROWS_A_STATEMENT).try_for_each(|indices| {
                let messages = || indices.iter().map(|index| chunk.ended(*index).0);
                let outcomes = || indices.iter().map(|index| chunk.ended(*index).1);
                connection.insert_all(
                    "pitcher_result",
                    vec![
                        ("message_id", Values::each(messages().map(|message| message.id))),
                        ("job_name", Values::same(self.job())),
                        ("job_instance_id", Values::same(chunk.instance_id)),
                        ("source_key", Values::each(messages().map(|message| key_text(&message.row.key)))),
                        ("status", Values::each(outcomes().map(|outcome| outcome.status.name()))),
                        ("gateway", Values::same(gateway)),
                        ("attempts", Values::each(outcomes().map(|outcome| outcome.attempts))),
                        ("response", Values::each(outcomes().map(|outcome| &*outcome.response))),
                        ("payload", Values::each(messages().map(|message| &*message.row.payload))),
                        ("completed_at", Values::each(outcomes().map(|outcome| Value::Instant(outcome.at)))),
                    ],
                )
            })
        })
    }
}

/// PostgreSQL stores no NUL in text. The payload has the key as it was.
fn key_text(key: &Key) -> String {
    let text = key.to_string();
    if text.contains('\0') { text.replace('\0', "\\0") } else { text }
}
