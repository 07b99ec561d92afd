//! `pitcher_chunk` and `pitcher_journal`, which together are the queue.
//!
//! Many messages share a row, because a row for each message, updated as it goes, would cost more
//! than sending it.

use super::lease::Lease;
use super::writes::Writes;
use super::{Repository, replay};
use crate::db::{Connection, FromRow, Value, Values, row_struct, sql};
use crate::error::Result;
use crate::queue::{Chunk, JournalEntry, Progress};

const OF_CHUNK: &str = "job_instance_id = ? AND chunk_no = ?";

row_struct! {
    /// A chunk that has unsettled messages.
    pub(crate) struct QueuedChunk {
        pub instance_id: i64 = "job_instance_id",
        pub number: usize = "chunk_no",
        pub unsettled: usize,
    }
}

row_struct! {
    struct ChunkRow {
        read_ms: i64,
        messages: Vec<u8>,
    }
}

row_struct! {
    struct JournalRow {
        entry_no: usize,
        events: Vec<u8>,
    }
}

/// Returns the chunks of `job` that have unsettled messages.
pub(crate) fn all_queued(repository: &Repository, job: &str) -> Result<Vec<QueuedChunk>> {
    let columns = QueuedChunk::columns(repository.db.dialect());
    let query = sql!(
        format!("SELECT {columns} FROM pitcher_chunk WHERE job_name = ?"),
        job
    );
    repository.db.run(|connection| connection.rows(&query))
}

/// Returns the numbers of an instance's queued chunks, in order.
pub(crate) fn numbers(repository: &Repository, instance_id: i64) -> Result<Vec<usize>> {
    let query = "SELECT chunk_no FROM pitcher_chunk WHERE job_instance_id = ? ORDER BY chunk_no";
    repository
        .db
        .run(|connection| connection.values(&sql!(query, instance_id)))
}

/// Returns a chunk with its journal applied, or `None` once all its messages are settled.
pub(crate) fn load(
    repository: &Repository,
    instance_id: i64,
    number: usize,
) -> Result<Option<Chunk>> {
    repository.db.run(|connection| {
        // The two are deleted together. If the chunk were read first, it could be found without its
        // journal, and its messages would look unsent.
        let journal = select_journal(connection, instance_id, number)?;
        let columns = ChunkRow::columns(connection.dialect());
        let query = format!("SELECT {columns} FROM pitcher_chunk WHERE {OF_CHUNK}");
        let Some(row) = connection.row::<ChunkRow>(&sql!(query, instance_id, number))? else {
            return Ok(None);
        };
        Chunk::restore(instance_id, number, row.read_ms, &row.messages, &journal).map(Some)
    })
}

fn select_journal(
    connection: &mut Connection,
    instance_id: i64,
    number: usize,
) -> Result<Vec<JournalEntry>> {
    let columns = JournalRow::columns(connection.dialect());
    let query = format!("SELECT {columns} FROM pitcher_journal WHERE {OF_CHUNK} ORDER BY entry_no");
    let rows = connection.rows(&sql!(query, instance_id, number))?;
    let entry = |row: JournalRow| JournalEntry {
        number: row.entry_no,
        events: row.events,
    };
    Ok(rows.into_iter().map(entry).collect())
}

/// Returns the statements that put `chunks` in the queue.
pub(crate) fn insert(lease: &Lease, chunks: &[Chunk]) -> Writes {
    let insert = |chunk: &Chunk| {
        let messages = chunk.packed_messages();
        sql!(
            "INSERT INTO pitcher_chunk \
             (job_instance_id, chunk_no, job_name, read_ms, unsettled, messages) \
             VALUES (?, ?, ?, ?, ?, ?)",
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
        .flat_map(|chunk| replay::mark_replayed(&chunk.messages));
    Writes(chunks.iter().map(insert).chain(marks).collect())
}

/// Commits the events that `chunks` have noted, and returns whether there were any.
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
    lease.write(|connection| append_to_journal(connection, &changed))?;
    for chunk in &mut chunks {
        chunk.mark_written();
    }
    Ok(true)
}

/// Commits what `results` writes together with the chunk's events. If all its messages are settled,
/// the chunk and its journal are deleted instead.
pub(super) fn settle(
    lease: &Lease,
    chunk: &mut Chunk,
    results: impl Fn(&mut Connection, &Chunk) -> Result<()>,
) -> Result<()> {
    // Messages that went back to the source are in the journal already, but not yet in the chunk's
    // count.
    let has_changed = chunk.has_unwritten() || chunk.progress.iter().any(Progress::is_returned);
    if !has_changed && chunk.count_unsettled() > 0 {
        return Ok(());
    }
    let id = chunk.instance_id;
    let number = chunk.number;
    let unsettled = chunk.count_unsettled();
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
        append_to_journal(connection, &[chunk])
    })?;
    chunk.mark_written();
    Ok(())
}

fn append_to_journal(connection: &mut Connection, chunks: &[&Chunk]) -> Result<()> {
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
