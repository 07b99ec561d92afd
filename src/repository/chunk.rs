//! `pitcher_chunk` and `pitcher_journal`, which together are the queue.
//!
//! Many messages share a row, because a row for each message, updated as it goes, would cost more
//! than sending it.

use super::lease::Lease;
use super::record::Writes;
use super::{Repository, result};
use crate::db::{Connection, Value, Values, sql};
use crate::error::Result;
use crate::queue::{Chunk, JournalEntry, Progress};

const OF_CHUNK: &str = "job_instance_id = ? AND chunk_no = ?";

/// A chunk that has unsettled messages.
pub(crate) struct QueuedChunk {
    pub instance_id: i64,
    pub number: usize,
    pub unsettled: usize,
}

/// The chunks that hold unsettled messages of `job`, by instance and number, with how many.
pub(crate) fn all_queued(repository: &Repository, job: &str) -> Result<Vec<QueuedChunk>> {
    let query = "SELECT job_instance_id, chunk_no, unsettled FROM pitcher_chunk WHERE job_name = ?";
    repository.db.run(|connection| {
        connection.all(&sql!(query, job), |row| {
            Ok(QueuedChunk {
                instance_id: row.int(0)?,
                number: row.int(1)? as usize,
                unsettled: row.int(2)? as usize,
            })
        })
    })
}

pub(crate) fn numbers(repository: &Repository, instance_id: i64) -> Result<Vec<usize>> {
    let query = "SELECT chunk_no FROM pitcher_chunk WHERE job_instance_id = ? ORDER BY chunk_no";
    repository
        .db
        .run(|connection| connection.all(&sql!(query, instance_id), |row| Ok(row.int(0)? as usize)))
}

/// `None` once all its messages are settled.
pub(crate) fn load(
    repository: &Repository,
    instance_id: i64,
    number: usize,
) -> Result<Option<Chunk>> {
    repository.db.run(|connection| {
        // The journal first: the two are deleted together, and a chunk must not outlive it here.
        let journal = format!(
            "SELECT entry_no, events FROM pitcher_journal WHERE {OF_CHUNK} ORDER BY entry_no"
        );
        let journal = connection.all(&sql!(journal, instance_id, number), |row| {
            Ok(JournalEntry {
                number: row.int(0)? as usize,
                events: row.bytes(1).to_vec(),
            })
        })?;
        let query = format!("SELECT read_ms, messages FROM pitcher_chunk WHERE {OF_CHUNK}");
        connection.first(&sql!(query, instance_id, number), |row| {
            Chunk::restore(instance_id, number, row.int(0)?, row.bytes(1), &journal)
        })
    })
}

/// The statements that put `chunks` in the queue.
pub(crate) fn insert(lease: &Lease, chunks: &[Chunk]) -> Writes {
    let insert = |chunk: &Chunk| {
        let messages = chunk.packed_messages();
        sql!(
            "INSERT INTO pitcher_chunk VALUES (?, ?, ?, ?, ?, ?)",
            chunk.instance_id,
            chunk.number,
            lease.job().to_owned(),
            chunk.read_ms,
            chunk.messages.len(),
            Value::Bytes(messages.into()),
        )
    };
    let marks = chunks
        .iter()
        .flat_map(|chunk| result::mark_replayed(&chunk.messages));
    Writes(chunks.iter().map(insert).chain(marks).collect())
}

/// Commits the events that `chunks` have noted. Says whether there were any.
pub(crate) fn write_journal<'a>(
    lease: &Lease,
    chunks: impl IntoIterator<Item = &'a mut Chunk>,
) -> Result<bool> {
    let mut chunks: Vec<_> = chunks
        .into_iter()
        .filter(|chunk| chunk.has_unwritten())
        .collect();
    if chunks.is_empty() {
        return Ok(false);
    }
    let changed: Vec<&Chunk> = chunks.iter().map(|chunk| &**chunk).collect();
    lease.write(|connection| append(connection, &changed))?;
    chunks.iter_mut().for_each(|chunk| chunk.mark_written());
    Ok(true)
}

/// Commits `results` together with the chunk's events, or with its removal if it is settled.
pub(super) fn settle(
    lease: &Lease,
    chunk: &mut Chunk,
    results: impl Fn(&mut Connection, &Chunk) -> Result<()>,
) -> Result<()> {
    // Messages that went back to the source are in the journal already, but not yet in the chunk's count.
    let has_changed = chunk.has_unwritten() || chunk.progress.iter().any(Progress::is_returned);
    if !has_changed && chunk.count_unsettled() > 0 {
        return Ok(());
    }
    let (id, number, unsettled) = (chunk.instance_id, chunk.number, chunk.count_unsettled());
    lease.write(|connection| {
        results(connection, chunk)?;
        if unsettled == 0 {
            connection.execute(&sql!(
                format!("DELETE FROM pitcher_journal WHERE {OF_CHUNK}"),
                id,
                number
            ))?;
            connection.execute(&sql!(
                format!("DELETE FROM pitcher_chunk WHERE {OF_CHUNK}"),
                id,
                number
            ))?;
            return Ok(());
        }
        let update = format!("UPDATE pitcher_chunk SET unsettled = ? WHERE {OF_CHUNK}");
        connection.execute(&sql!(update, unsettled, id, number))?;
        append(connection, &[chunk])
    })?;
    chunk.mark_written();
    Ok(())
}

fn append(connection: &mut Connection, chunks: &[&Chunk]) -> Result<()> {
    let entries: Vec<_> = chunks.iter().map(|chunk| chunk.next_entry()).collect();
    for (chunk, entry) in chunks.iter().zip(&entries) {
        if entry.replaces_earlier() {
            let delete = format!("DELETE FROM pitcher_journal WHERE {OF_CHUNK} AND entry_no < ?");
            connection.execute(&sql!(delete, chunk.instance_id, chunk.number, entry.number))?;
        }
    }
    connection.insert_all(
        "pitcher_journal",
        vec![
            (
                "job_instance_id",
                Values::each(chunks.iter().map(|chunk| chunk.instance_id)),
            ),
            (
                "chunk_no",
                Values::each(chunks.iter().map(|chunk| chunk.number)),
            ),
            (
                "entry_no",
                Values::each(entries.iter().map(|entry| entry.number)),
            ),
            (
                "events",
                Values::each(entries.iter().map(|entry| entry.events.as_slice())),
            ),
        ],
    )
}
