//! `pitcher_result`: a row for each message that has ended.

use std::borrow::Cow;
use std::collections::HashMap;

use chrono::{DateTime, Utc};
use uuid::{Builder, Uuid};

use super::chunk;
use super::lease::Lease;
use super::lookup::{Entries, Term};
use crate::config::JobSettings;
use crate::db::{Connection, Record, Sql, Value, Values, for_ids};
use crate::error::{Error, Result};
use crate::message::{Ended, Key, Message, Outcome, Status};
use crate::queue::Chunk;

/// Larger statements fall out of the processor's caches, here and in the server.
const ROWS_A_STATEMENT: usize = 512;

/// Writes the results of the messages at `indices`, and frees what is settled.
pub(crate) fn store(
    lease: &Lease,
    chunk: &mut Chunk,
    job: &JobSettings,
    indices: &[usize],
) -> Result<()> {
    chunk::settle(lease, chunk, |connection, chunk| {
        let mut entries = Entries::default();
        for indices in indices.chunks(ROWS_A_STATEMENT) {
            let mut ended: Vec<_> = indices
                .iter()
                .filter_map(|index| chunk.ended(*index, &job.gateway))
                .collect();
            supersede(connection, &mut ended)?;
            if ended.is_empty() {
                continue;
            }
            let keys: Vec<_> = ended
                .iter()
                .map(|one| key_text(&one.message.row.key))
                .collect();
            insert(connection, job, chunk.instance_id, &ended, &keys)?;
            index(&mut entries, job, &ended, &keys);
        }
        entries.insert(connection, &job.name, chunk.instance_id)
    })
}

fn insert(
    connection: &mut Connection,
    job: &JobSettings,
    instance_id: i64,
    ended: &[Ended<'_>],
    keys: &[String],
) -> Result<()> {
    let (messages, outcomes) = (
        ended.iter().map(|one| one.message),
        ended.iter().map(|one| one.outcome),
    );
    let payloads: Vec<_> = messages
        .clone()
        .map(|message| job.privacy.redacted(message.payload()))
        .collect();
    let no_replay: Vec<_> = ended
        .iter()
        .zip(&payloads)
        .map(|(one, payload)| no_replay(one, matches!(payload, Cow::Owned(_))))
        .collect();
    connection.insert_all(
        "pitcher_result",
        vec![
            (
                "message_id",
                Values::each(messages.clone().map(|message| message.id)),
            ),
            ("job_name", Values::same(&job.name)),
            ("job_instance_id", Values::same(instance_id)),
            ("source_key", Values::each(keys)),
            (
                "status",
                Values::alike(outcomes.clone().map(|outcome| outcome.status.name())),
            ),
            (
                "gateway",
                Values::alike(ended.iter().map(|one| one.gateway)),
            ),
            (
                "attempts",
                Values::alike(outcomes.clone().map(|outcome| outcome.attempts)),
            ),
            (
                "response",
                Values::each(outcomes.clone().map(|outcome| &*outcome.response)),
            ),
            (
                "payload",
                Values::each(payloads.into_iter().map(Value::Text)),
            ),
            (
                "completed_at",
                Values::each(outcomes.map(|outcome| Value::Instant(outcome.at))),
            ),
            (
                "expires_ms",
                Values::alike(
                    messages
                        .clone()
                        .map(|message| message.row.expires_at.map(|micros| micros / 1000)),
                ),
            ),
            (
                "any_hour",
                Values::alike(
                    messages
                        .clone()
                        .map(|message| (!message.row.windowed).then_some(1_i64)),
                ),
            ),
            (
                "replay_of",
                Values::alike(messages.map(|message| message.replay_of())),
            ),
            ("no_replay", Values::alike(no_replay.into_iter())),
        ],
    )
}

/// Why sending the stored payload would be wrong.
fn no_replay(ended: &Ended<'_>, is_redacted: bool) -> Option<&'static str> {
    match ended.message.row.defect {
        _ if is_redacted => Some("redacted"),
        Some(_) => Some("unsendable"),
        None => ended
            .outcome
            .response
            .starts_with(Outcome::WITHDRAWN)
            .then_some("withdrawn"),
    }
}

/// Marks the results that `messages` send again.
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

/// A replay that keeps its id takes the place of its old result, unless that says more: that the message
/// arrived, or that it may have. It then leaves `ended`.
fn supersede(connection: &mut Connection, ended: &mut Vec<Ended<'_>>) -> Result<()> {
    let ids = ended
        .iter()
        .map(|one| one.message)
        .filter(|message| message.replay_of() == Some(message.id));
    let (ids, mut old) = (
        Vec::from_iter(ids.map(|message| message.id)),
        HashMap::new(),
    );
    if ids.is_empty() {
        return Ok(());
    }
    let select = format!(
        "SELECT {}, status FROM pitcher_result WHERE message_id",
        connection.dialect().as_text("message_id")
    );
    for query in for_ids(&select, &ids) {
        old.extend(connection.all(&query, |row| Ok((read_id(row, 0)?, row.text(1))))?);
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

fn index(entries: &mut Entries, job: &JobSettings, ended: &[Ended<'_>], mut keys: &[String]) {
    // The ids of a replay may lie far apart, with any number of other results between them.
    let about_a_second = |one: &Ended<'_>| one.message.id.as_u128() >> 90;
    for ended in ended.chunk_by(|a, b| about_a_second(a) == about_a_second(b)) {
        let keys = keys.split_off(..ended.len()).expect("a key for each");
        let ids: Vec<_> = ended.iter().map(|one| one.message.id).collect();
        let recipient = |one: &Ended<'_>| {
            job.privacy
                .recipient_of(one.message.payload())
                .map(|text| job.privacy.canonical(&text))
        };
        let recipients: Vec<_> = ended.iter().map(recipient).collect();
        entries.add(&ids, std::iter::repeat(Some(Term::Any)));
        entries.add(
            &ids,
            ended
                .iter()
                .map(|one| Term::status(one.outcome.status.name())),
        );
        entries.add(&ids, keys.iter().map(|key| Some(Term::key(key))));
        entries.add(
            &ids,
            recipients
                .iter()
                .map(|recipient| Some(Term::Recipient(recipient.as_deref()))),
        );
    }
}

/// An id starts with the time its row was read, so the primary key finds results by time.
pub(super) fn first_id_at(time: DateTime<Utc>) -> Uuid {
    Builder::from_unix_timestamp_millis(time.timestamp_millis().max(0) as u64, &[0; 10]).into_uuid()
}

pub(super) fn read_id(row: &Record, column: usize) -> Result<Uuid> {
    Uuid::try_parse_ascii(row.bytes(column))
        .map_err(|_| Error::Failed("not a message id".to_owned()))
}

/// PostgreSQL stores no NUL in text. The payload has the key as it was.
fn key_text(key: &Key) -> String {
    let text = key.to_string();
    if text.contains('\0') {
        text.replace('\0', "\\0")
    } else {
        text
    }
}
