//! The durable queue: immutable chunks of messages, and a journal of what became of them.
//!
//! A row for each message, updated as it goes, would cost more than sending it. Both tables hold
//! LZ4-compressed postcard, after a byte that numbers the format.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::lease::Lease;
use super::record::Writes;
use super::{Repository, result};
use crate::db::{Connection, Value, Values, sql};
use crate::error::{Error, Result};
use crate::message;
use crate::message::{Ended, Event, Message, Outcome, Tries};

/// Format 2 only adds events, so the same code reads format 1.
const FORMAT: u8 = 2;
/// Every so many entries, one restates the whole chunk and replaces the others. Each probe of an outage adds two.
const MOST_JOURNAL_ENTRIES: usize = 1000;
const OF_CHUNK: &str = "job_instance_id = ? AND chunk_no = ?";

/// What the journal says about one message.
#[derive(Debug, Clone, Default)]
pub(crate) struct Progress {
    pub tries: Tries,
    /// A request may have started, and its outcome is not known.
    pub intended: bool,
    /// Why a try did not end it.
    pub last_response: Option<Box<str>>,
    pub outcome: Option<Outcome>,
    pub removed: bool,
    pub recorded: bool,
    pub gateway: Option<Box<str>>,
}

impl Progress {
    /// Its tries, as someone who has just taken over the message must count them: a request that was intended
    /// and has no outcome was cut off by a crash.
    pub fn tries_at_takeover(&self) -> Tries {
        Tries {
            uncounted_doubt: self.tries.uncounted_doubt || self.intended,
            ..self.tries
        }
    }

    /// Whether it went back to the source unsent.
    pub fn is_returned(&self) -> bool {
        self.outcome.is_none() && self.is_settled()
    }

    pub fn is_settled(&self) -> bool {
        self.removed && self.recorded
    }

    /// The events that lead from a message that was just read to this state.
    fn as_events(&self) -> impl Iterator<Item = Event> {
        let events = [
            self.gateway.clone().map(Event::Routed),
            self.last_response.clone().map(|reason| Event::Waiting {
                tries: self.tries,
                reason,
            }),
            self.intended.then_some(Event::Intended),
            self.outcome.clone().map(Event::Ended),
            self.removed.then_some(Event::Removed),
            self.recorded.then_some(Event::Recorded),
        ];
        events.into_iter().flatten()
    }
}

#[derive(Debug)]
pub(crate) struct Chunk {
    pub instance_id: i64,
    pub number: usize,
    pub read_ms: i64,
    pub messages: Arc<[Message]>,
    pub progress: Vec<Progress>,
    /// The job's own gateway when requests for this chunk were last made.
    pub own_gateway: Option<Box<str>>,
    /// The number of the next entry in the journal.
    journal_entries: usize,
    /// Events that are applied to `progress` and not yet in the journal.
    unwritten: Vec<u8>,
}

impl Chunk {
    pub fn new(instance_id: i64, number: usize, read_ms: i64, messages: Vec<Message>) -> Self {
        Self {
            instance_id,
            number,
            read_ms,
            progress: messages
                .iter()
                .map(|message| Progress {
                    removed: message.replays.is_some(),
                    gateway: message
                        .replays
                        .as_ref()
                        .and_then(|original| original.gateway.clone()),
                    tries: Tries {
                        uncounted_doubt: message
                            .replays
                            .as_ref()
                            .is_some_and(|original| original.gateway.is_some()),
                        ..Tries::default()
                    },
                    ..Progress::default()
                })
                .collect(),
            messages: messages.into(),
            own_gateway: None,
            journal_entries: 0,
            unwritten: Vec::new(),
        }
    }

    /// Applies `event` to a message, and keeps it for the next write of the journal.
    pub fn note(&mut self, index: usize, event: Event) {
        self.unwritten = serialise(&(index, &event), std::mem::take(&mut self.unwritten));
        self.apply(index, event);
    }

    /// The indices of each row's messages.
    pub fn rows(&self) -> impl Iterator<Item = std::ops::Range<usize>> {
        message::rows(&self.messages)
    }

    /// `None` while the message has no outcome. `gateway` is the job's own.
    pub fn ended<'a>(&'a self, index: usize, gateway: &'a str) -> Option<Ended<'a>> {
        let progress = &self.progress[index];
        let gateway = progress.gateway.as_deref().unwrap_or(gateway);
        Some(Ended {
            message: &self.messages[index],
            outcome: progress.outcome.as_ref()?,
            gateway,
        })
    }

    /// The first message of each row that is settled, or of each that is not.
    pub fn holders(&self, settled: bool) -> impl Iterator<Item = &Message> {
        let wanted = move |row: &std::ops::Range<usize>| {
            self.progress[row.clone()].iter().all(Progress::is_settled) == settled
        };
        self.rows()
            .filter(wanted)
            .map(|row| &self.messages[row.start])
            .filter(|message| message.replay_of().is_none())
    }

    /// The indices of the messages that are still to be sent.
    pub fn pending(&self) -> Vec<usize> {
        let is_pending = |progress: &Progress| progress.outcome.is_none() && !progress.is_settled();
        (0..self.progress.len())
            .filter(|index| is_pending(&self.progress[*index]))
            .collect()
    }

    pub fn unsettled(&self) -> usize {
        self.progress
            .iter()
            .filter(|progress| !progress.is_settled())
            .count()
    }

    pub fn has_unwritten(&self) -> bool {
        !self.unwritten.is_empty()
    }

    fn apply(&mut self, index: usize, event: Event) {
        let progress = &mut self.progress[index];
        match event {
            Event::Intended => progress.intended = true,
            Event::Waiting { tries, reason } => {
                (progress.tries, progress.intended, progress.last_response) =
                    (tries, false, Some(reason))
            }
            Event::WaitingInFormat1 {
                attempts,
                blamed,
                reason,
            } => {
                // However often it was tried before the upgrade, it keeps its one repeat.
                let tries = Tries {
                    attempts,
                    blamed,
                    in_doubt: attempts.min(1),
                    ..progress.tries
                };
                self.apply(index, Event::Waiting { tries, reason });
            }
            Event::OwnGateway(name) => self.own_gateway = Some(name),
            Event::NotStarted => progress.intended = false,
            Event::Returned => (progress.removed, progress.recorded) = (true, true),
            Event::Ended(outcome) => progress.outcome = Some(outcome),
            Event::Removed => progress.removed = true,
            Event::Recorded => progress.recorded = true,
            Event::Routed(gateway) => {
                let tries = Tries {
                    uncounted_doubt: progress.tries.uncounted_doubt,
                    ..Tries::default()
                };
                *progress = Progress {
                    gateway: Some(gateway),
                    removed: progress.removed,
                    tries,
                    ..Progress::default()
                }
            }
        }
    }

    /// Whether the next entry in the journal replaces all before it.
    fn restates(&self) -> bool {
        self.journal_entries > 0 && self.journal_entries.is_multiple_of(MOST_JOURNAL_ENTRIES)
    }

    fn next_entry(&self) -> Vec<u8> {
        if !self.restates() {
            return pack(&self.unwritten);
        }
        let own_gateway = self
            .own_gateway
            .clone()
            .map(|name| (0, Event::OwnGateway(name)));
        let of_messages = self
            .progress
            .iter()
            .enumerate()
            .flat_map(|(index, progress)| progress.as_events().map(move |event| (index, event)));
        pack(
            &own_gateway
                .into_iter()
                .chain(of_messages)
                .fold(Vec::new(), |all, one| serialise(&one, all)),
        )
    }

    fn written(&mut self) {
        self.journal_entries += 1;
        self.unwritten = Vec::new();
    }
}

fn serialise(value: &impl Serialize, buffer: Vec<u8>) -> Vec<u8> {
    postcard::to_extend(value, buffer).expect("writing to memory")
}

fn pack(bytes: &[u8]) -> Vec<u8> {
    let mut packed = lz4_flex::block::compress_prepend_size(bytes);
    packed.insert(0, FORMAT);
    packed
}

fn unpack<T: DeserializeOwned>(packed: &[u8]) -> Result<Vec<T>> {
    let damaged =
        |cause: &dyn std::fmt::Display| Error::Failed(format!("the queue is unreadable: {cause}"));
    let Some((1..=FORMAT, compressed)) = packed.split_first() else {
        return Err(damaged(&"it is in another release's format"));
    };
    let bytes =
        lz4_flex::block::decompress_size_prepended(compressed).map_err(|error| damaged(&error))?;
    let (mut items, mut rest) = (Vec::new(), bytes.as_slice());
    while !rest.is_empty() {
        let item;
        (item, rest) = postcard::take_from_bytes(rest).map_err(|error| damaged(&error))?;
        items.push(item);
    }
    Ok(items)
}

/// The chunks that hold unsettled messages of `job`, by instance and number, with how many.
pub(crate) fn all_queued(repository: &Repository, job: &str) -> Result<Vec<(i64, usize, usize)>> {
    let query = "SELECT job_instance_id, chunk_no, unsettled FROM pitcher_chunk WHERE job_name = ?";
    repository.db.run(|connection| {
        connection.all(&sql!(query, job), |row| {
            Ok((row.int(0)?, row.int(1)? as usize, row.int(2)? as usize))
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
            Ok((row.int(0)? as usize, unpack(row.bytes(1))?))
        })?;
        let query = format!("SELECT read_ms, messages FROM pitcher_chunk WHERE {OF_CHUNK}");
        let mut chunk = connection.first(&sql!(query, instance_id, number), |row| {
            Ok(Chunk::new(
                instance_id,
                number,
                row.int(0)?,
                unpack(row.bytes(1))?,
            ))
        })?;
        if let Some(chunk) = &mut chunk {
            chunk.journal_entries = journal.last().map_or(0, |(entry_no, _)| entry_no + 1);
            journal
                .into_iter()
                .flat_map(|(_, events)| events)
                .for_each(|(index, event)| chunk.apply(index, event));
        }
        Ok(chunk)
    })
}

/// The statements that put `chunks` in the queue.
pub(crate) fn insert(lease: &Lease, chunks: &[Chunk]) -> Writes {
    let insert = |chunk: &Chunk| {
        let messages = pack(
            &chunk
                .messages
                .iter()
                .fold(Vec::new(), |all, one| serialise(one, all)),
        );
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
    chunks.iter_mut().for_each(|chunk| chunk.written());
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
    if !has_changed && chunk.unsettled() > 0 {
        return Ok(());
    }
    let (id, number, unsettled) = (chunk.instance_id, chunk.number, chunk.unsettled());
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
    chunk.written();
    Ok(())
}

fn append(connection: &mut Connection, chunks: &[&Chunk]) -> Result<()> {
    for chunk in chunks.iter().filter(|chunk| chunk.restates()) {
        let delete = format!("DELETE FROM pitcher_journal WHERE {OF_CHUNK} AND entry_no < ?");
        connection.execute(&sql!(
            delete,
            chunk.instance_id,
            chunk.number,
            chunk.journal_entries
        ))?;
    }
    let events: Vec<_> = chunks.iter().map(|chunk| chunk.next_entry()).collect();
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
                Values::each(chunks.iter().map(|chunk| chunk.journal_entries)),
            ),
            ("events", Values::each(events.iter().map(Vec::as_slice))),
        ],
    )
}
