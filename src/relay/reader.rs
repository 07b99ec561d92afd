//! The one reader of a job: it knows which keys are held, and where the next page starts.
//!
//! A key is held from the moment its row is read until that row has left the source. The chunks in
//! the repository are the truth about that, and this is their copy. Freed keys are taken back only
//! between reads, or a read that began before a delete would see the deleted row as new.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use uuid::Uuid;

use super::parts::Relay;
use super::scanner::{ReadLimit, ReadRequest, Scanner};
use crate::error::{Error, Result};
use crate::message;
use crate::message::{Key, Message};
use crate::repository::{Lease, QueuedChunk, chunk};

/// How often a reader in a long backlog looks for rows that committed behind its cursor.
const LOOK_BEHIND: Duration = Duration::from_secs(2);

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
    /// Each key with the id of its row's first message.
    held: HashMap<Key, Uuid>,
    /// Whether `held` has every key that the repository holds.
    complete: bool,
    /// For the usual rows, and for the urgent ones.
    cursors: [Cursor; 2],
    scanner: Scanner,
}

#[derive(Default)]
struct Cursor {
    after: Option<Key>,
    looked_behind: Option<Instant>,
}

impl Reader {
    pub(crate) fn free<'a>(&self, holders: impl Iterator<Item = &'a Message>) {
        self.freed
            .lock()
            .extend(holders.map(|message| (message.row.key.clone(), message.id)));
    }

    /// Has the next read take in the keys that were queued without this reader.
    pub fn reload(&self) {
        self.state.lock().complete = false;
    }

    /// Why some waiting rows could not be queued, if any could not.
    pub fn stranded(&self) -> Option<String> {
        self.state.lock().scanner.stranded.clone()
    }

    /// Takes the next rows, and holds their keys. `None` while the queue has no room.
    pub fn poll(
        &self,
        relay: &Relay,
        lease: &Lease,
        mut want: ReadRequest<'_>,
    ) -> Result<Option<Poll>> {
        let Some(mut state) = self.state.try_lock() else {
            return Ok(None);
        };
        if !self.catch_up(&mut state, relay, lease, None)? {
            return Ok(None);
        }
        let urgent = want.urgent == Some(true);
        let most = relay.settings.max_queue_size;
        let kept_for_urgent = if relay.source.has_urgent() && !urgent {
            most.div_ceil(10).min(most - 1)
        } else {
            0
        };
        want.room.rows = want
            .room
            .rows
            .min((most - kept_for_urgent).saturating_sub(state.held.len()));
        if want.room.rows == 0 {
            return Ok(None);
        }
        let (cursor, mut messages) = (&mut state.cursors[usize::from(urgent)], Vec::new());
        // In key order, a row that committed behind the cursor must come before any ahead of it.
        let after = cursor
            .after
            .clone()
            .filter(|_| relay.settings.ordered.is_none());
        if after.is_none()
            || cursor
                .looked_behind
                .is_none_or(|at| at.elapsed() > LOOK_BEHIND)
        {
            cursor.looked_behind = Some(Instant::now());
            if after.is_some() && want.room.rows > 1 {
                let room = ReadLimit {
                    rows: want.room.rows / 2,
                    bytes: want.room.bytes / 2,
                };
                state.scan(
                    relay,
                    None,
                    ReadRequest {
                        room,
                        through: after.as_ref(),
                        ..want
                    },
                    &mut messages,
                )?;
            }
        }
        let next = state.scan(relay, after, want, &mut messages)?;
        state.hold(&messages);
        lease
            .node()
            .note_stranded(state.scanner.stranded.as_deref());
        let more = next.is_some();
        state.cursors[usize::from(urgent)].after = next;
        Ok(Some(Poll { messages, more }))
    }

    /// Takes a few rows to try while the brake holds, and holds their keys. A fifth are the newest, and the
    /// others are from a sweep through the table, so that each row gets its chance. In order, it takes the first.
    pub fn sample(
        &self,
        relay: &Relay,
        lease: &Lease,
        want: ReadRequest<'_>,
    ) -> Result<Vec<Message>> {
        let mut messages = Vec::new();
        let Some(mut state) = self.state.try_lock() else {
            return Ok(messages);
        };
        if !self.catch_up(&mut state, relay, lease, None)? {
            return Ok(messages);
        }
        let is_ordered = relay.settings.ordered.is_some();
        let rows = want.room.rows.min(
            relay
                .settings
                .max_queue_size
                .saturating_sub(state.held.len()),
        );
        let newest = match rows {
            _ if is_ordered => 0,
            // If the only row were always the newest, a bad one there would keep the brake on for good.
            1 => usize::from(fastrand::bool()),
            _ => rows.div_ceil(5),
        };
        let with_rows = |rows| ReadRequest {
            room: ReadLimit { rows, ..want.room },
            ..want
        };
        // The urgent rows are few, and must not move the sweep through the others.
        let sweeps = !is_ordered && want.urgent != Some(true);
        let after = relay.brake.trial_cursor().filter(|_| sweeps);
        let next = state.scan(relay, after, with_rows(rows - newest), &mut messages)?;
        if sweeps {
            relay.brake.set_trial_cursor(next.as_ref());
        }
        state.hold(&messages);
        let mut last = Vec::new();
        state.scan(
            relay,
            None,
            ReadRequest {
                from_end: true,
                ..with_rows(newest)
            },
            &mut last,
        )?;
        state.hold(&last);
        messages.append(&mut last);
        Ok(messages)
    }

    /// Hands to `queue` every waiting row that `instance_id` has not queued yet, a page at a time.
    /// Up to a queueful of urgent rows come first. Only their keys are held in memory, so that a
    /// backlog of any size fits.
    pub(crate) fn take_all(
        &self,
        relay: &Relay,
        lease: &Lease,
        instance_id: i64,
        room: ReadLimit,
        mut queue: impl FnMut(Vec<Message>) -> Result<()>,
    ) -> Result<()> {
        let mut state = self.state.lock();
        if !self.catch_up(&mut state, relay, lease, Some(instance_id))? {
            return Err(Error::Unavailable(
                "earlier instances hold more than max_queue_size rows. Run restart-failed first"
                    .to_owned(),
            ));
        }
        state.complete = false;
        let (mut urgent, mut after) = (relay.source.has_urgent(), None);
        for number in chunk::numbers(lease.repository(), instance_id)? {
            let Some(chunk) = chunk::load(lease.repository(), instance_id, number)? else {
                continue;
            };
            let Some(last) = chunk.messages.last() else {
                continue;
            };
            (urgent, after) = (last.row.urgent, Some(last.row.key.clone()));
            state.hold(if urgent { &chunk.messages } else { &[] });
        }
        let Some(last) = relay.source.last_key()? else {
            return Ok(());
        };
        loop {
            let mut messages = Vec::new();
            let want = ReadRequest {
                room,
                urgent: urgent.then_some(true),
                through: Some(&last),
                not_for: &[],
                from_end: false,
            };
            after = state.scan(relay, after, want, &mut messages)?;
            state.hold(if urgent { &messages } else { &[] });
            queue(messages)?;
            if urgent && (after.is_none() || state.held.len() >= relay.settings.max_queue_size) {
                (urgent, after) = (false, None);
            } else if after.is_none() {
                return Ok(());
            }
        }
    }

    /// Brings `held` up to date, but for one instance. False if its keys would not fit the queue.
    fn catch_up(
        &self,
        state: &mut State,
        relay: &Relay,
        lease: &Lease,
        except: Option<i64>,
    ) -> Result<bool> {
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
        let mut chunks = chunk::all_queued(lease.repository(), lease.job())?;
        chunks.retain(|chunk| Some(chunk.instance_id) != except);
        if chunks.iter().map(|chunk| chunk.unsettled).sum::<usize>() > relay.settings.max_queue_size
        {
            return Ok(false);
        }
        for QueuedChunk {
            instance_id,
            number,
            ..
        } in chunks
        {
            let Some(chunk) = chunk::load(lease.repository(), instance_id, number)? else {
                continue;
            };
            state.held.extend(
                chunk
                    .unsettled_rows()
                    .map(|message| (message.row.key.clone(), message.id)),
            );
        }
        state.complete = true;
        Ok(true)
    }
}

impl State {
    fn hold(&mut self, messages: &[Message]) {
        let holders = message::rows(messages).map(|row| &messages[row.start]);
        self.held
            .extend(holders.map(|message| (message.row.key.clone(), message.id)));
    }

    fn scan(
        &mut self,
        relay: &Relay,
        after: Option<Key>,
        want: ReadRequest<'_>,
        messages: &mut Vec<Message>,
    ) -> Result<Option<Key>> {
        self.scanner.scan(
            relay,
            after,
            want,
            &|key| self.held.contains_key(key),
            messages,
        )
    }
}
