//! The one reader of a job: it knows which keys are held, and where the next page starts.
//!
//! A key is held from the moment its row is read until that row has left the source. The chunks in
//! the repository are the truth about that, and this is their copy. Freed keys are taken back only
//! between reads, or a read that began before a delete would see the deleted row as new.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use uuid::Uuid;

use super::Relay;
use crate::error::{Error, Result};
use crate::message::{Key, Message, Row};
use crate::repository::Lease;
use crate::source::Scan;

/// How often a reader in a long backlog looks for rows that committed behind its cursor.
const LOOK_BEHIND: Duration = Duration::from_secs(2);

/// How much a read may take.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Room {
    pub rows: usize,
    pub bytes: usize,
}

pub(crate) struct Poll {
    pub messages: Vec<Message>,
    /// Whether more rows may be waiting.
    pub more: bool,
}

#[derive(Default)]
pub(crate) struct Reader {
    state: Mutex<State>,
    freed: Mutex<Vec<(Key, Uuid)>>,
}

#[derive(Default)]
struct State {
    /// Each key with the id of the message that holds it.
    held: HashMap<Key, Uuid>,
    /// Whether `held` has every key that the repository holds.
    complete: bool,
    cursor: Option<Key>,
    looked_behind: Option<Instant>,
    /// Of the last rows read. It keeps a page of large rows from being mostly thrown away.
    row_size: Option<usize>,
    stranded: Option<String>,
}

impl Reader {
    pub(super) fn free<'a>(&self, messages: impl Iterator<Item = &'a Message>) {
        self.freed.lock().extend(messages.map(|message| (message.row.key.clone(), message.id)));
    }

    /// Why some waiting rows could not be queued, if any could not.
    pub fn stranded(&self) -> Option<String> {
        self.state.lock().stranded.clone()
    }

    /// Takes the next rows up to the key `through`, and holds their keys.
    /// `None` while the queue has no room for a page.
    pub fn poll(
        &self,
        relay: &Relay,
        lease: &Lease,
        mut room: Room,
        through: Option<&Key>,
    ) -> Result<Option<Poll>> {
        let Some(mut state) = self.state.try_lock() else { return Ok(None) };
        if !self.catch_up(&mut state, relay, lease, None)? {
            return Ok(None);
        }
        room.rows = room.rows.min(relay.settings.max_queue_size.saturating_sub(state.held.len()));
        if room.rows == 0 {
            return Ok(None);
        }
        let mut rows = Vec::new();
        let cursor = state.cursor.clone();
        if cursor.is_none() || state.looked_behind.is_none_or(|at| at.elapsed() > LOOK_BEHIND) {
            state.looked_behind = Some(Instant::now());
            if cursor.is_some() && room.rows > 1 {
                let half = Room { rows: room.rows / 2, bytes: room.bytes / 2 };
                state.scan(relay, None, cursor.as_ref(), half, &mut rows)?;
            }
        }
        state.cursor = state.scan(relay, cursor, through, room, &mut rows)?;
        let messages: Vec<Message> = rows.into_iter().map(Message::from).collect();
        state.held.extend(messages.iter().map(|message| (message.row.key.clone(), message.id)));
        Ok(Some(Poll { messages, more: state.cursor.is_some() }))
    }

    /// Hands every waiting row behind `after` to `queue`, a page at a time. It holds no key in
    /// memory, so that a backlog of any size fits.
    pub(super) fn take_all(
        &self,
        relay: &Relay,
        lease: &Lease,
        (instance_id, mut after): (i64, Option<Key>),
        page: Room,
        mut queue: impl FnMut(Vec<Message>) -> Result<()>,
    ) -> Result<()> {
        let mut state = self.state.lock();
        if !self.catch_up(&mut state, relay, lease, Some(instance_id))? {
            return Err(Error::Unavailable(
                "earlier instances hold more than max_queue_size rows. Run restart-failed first".to_owned(),
            ));
        }
        state.complete = false;
        let Some(last) = relay.source.last_key()? else { return Ok(()) };
        loop {
            let mut rows = Vec::new();
            after = state.scan(relay, after, Some(&last), page, &mut rows)?;
            queue(rows.into_iter().map(Message::from).collect())?;
            if after.is_none() {
                return Ok(());
            }
        }
    }

    /// Brings `held` up to date, but for one instance. False if its keys would not fit the queue.
    fn catch_up(&self, state: &mut State, relay: &Relay, lease: &Lease, except: Option<i64>) -> Result<bool> {
        for (key, id) in std::mem::take(&mut *self.freed.lock()) {
            if let std::collections::hash_map::Entry::Occupied(holder) = state.held.entry(key)
                && *holder.get() == id
            {
                holder.remove();
            }
        }
        if state.complete {
            return Ok(true);
        }
        let mut chunks = lease.repository().queued(lease.job())?;
        chunks.retain(|(instance_id, ..)| Some(*instance_id) != except);
        if chunks.iter().map(|(.., unsettled)| unsettled).sum::<usize>() > relay.settings.max_queue_size {
            return Ok(false);
        }
        for (instance_id, number, _) in chunks {
            let Some(chunk) = lease.repository().load_chunk(instance_id, number)? else { continue };
            let held =
                chunk.messages.iter().zip(&chunk.progress).filter(|(_, progress)| !progress.is_settled());
            state.held.extend(held.map(|(message, _)| (message.row.key.clone(), message.id)));
        }
        state.complete = true;
        Ok(true)
    }
}

impl State {
    /// Fills `rows` up to `room`. Returns where to go on, unless the stretch has ended.
    fn scan(
        &mut self,
        relay: &Relay,
        mut after: Option<Key>,
        through: Option<&Key>,
        room: Room,
        rows: &mut Vec<Row>,
    ) -> Result<Option<Key>> {
        const FIRST_PAGE: usize = 256;
        let size = |rows: &[Row]| rows.iter().map(|row| row.payload.len()).sum::<usize>();
        let mut passed_over = 0;
        loop {
            let (wanted, bytes) = (room.rows - rows.len(), room.bytes.saturating_sub(size(rows)).max(1));
            let fitting = self.row_size.map_or(FIRST_PAGE, |row_size| bytes / row_size + 1);
            let is_held = |key: &Key| self.held.contains_key(key);
            // Doubling gets past a long run of held rows in few statements.
            let limit = wanted.min(fitting).max(passed_over.min(self.held.len()));
            let scan = Scan { after: after.as_ref(), through, rows: limit, bytes, is_held: &is_held };
            let mut page = relay.source.read(&scan)?;
            if page.rows.len() > wanted {
                page.rows.truncate(wanted);
                page.more_after = page.rows.last().map(|row| row.key.clone());
            }
            passed_over += limit - page.rows.len();
            if !page.rows.is_empty() {
                self.row_size = Some(size(&page.rows) / page.rows.len() + 1);
            }
            if page.stranded.is_some() && page.stranded != self.stranded {
                log::error!("{}: {}", relay.settings.name, page.stranded.as_deref().unwrap_or_default());
                self.stranded = page.stranded;
            }
            rows.append(&mut page.rows);
            after = page.more_after;
            if after.is_none() || rows.len() >= room.rows || size(rows) >= room.bytes {
                return Ok(after);
            }
        }
    }
}
