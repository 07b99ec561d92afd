//! The keys of the rows that are in the queue, and so must not be read again.
//!
//! A key is held from the moment its row is read until its messages are settled. The chunks in the
//! repository are the truth about that, and this is a copy in memory.

use foldhash::HashMap;
use parking_lot::Mutex;
use uuid::Uuid;

use crate::message::{Key, Message};

#[derive(Default)]
pub(crate) struct HeldKeys(Mutex<HeldKeysState>);

#[derive(Default)]
struct HeldKeysState {
    /// Each key has the id of its row's first message, since a later row may reuse the key.
    ids: HashMap<Key, Uuid>,
    /// While a read is under way, this has the keys that are released when it ends.
    released_during_read: Option<Vec<(Key, Uuid)>>,
}

impl HeldKeysState {
    fn remove(&mut self, key: &Key, id: Uuid) {
        if let Some((key, other_id)) = self.ids.remove_entry(key)
            && other_id != id
        {
            self.ids.insert(key, other_id);
        }
    }
}

impl HeldKeys {
    pub fn count(&self) -> usize {
        self.0.lock().ids.len()
    }

    pub fn contains(&self, key: &Key) -> bool {
        self.0.lock().ids.contains_key(key)
    }

    /// `rows` has the first message of each row.
    pub fn hold<'a>(&self, rows: impl IntoIterator<Item = &'a Message>) {
        let entries = rows.into_iter().map(entry_of);
        self.0.lock().ids.extend(entries);
    }

    /// `rows` has the first message of each row.
    pub fn release<'a>(&self, rows: impl IntoIterator<Item = &'a Message>) {
        let mut state = self.0.lock();
        match &mut state.released_during_read {
            Some(released) => released.extend(rows.into_iter().map(entry_of)),
            None => {
                for message in rows {
                    state.remove(&message.row.key, message.id);
                }
            }
        }
    }

    /// Runs `read`, and releases no key meanwhile. A read that began before a row was deleted may
    /// still return that row, and would take it for a new one if its key were free by then.
    pub(super) fn during_read<T>(&self, read: impl FnOnce() -> T) -> T {
        self.0.lock().released_during_read.get_or_insert_default();
        let result = read();
        let mut state = self.0.lock();
        for (key, id) in state.released_during_read.take().unwrap_or_default() {
            state.remove(&key, id);
        }
        result
    }
}

fn entry_of(message: &Message) -> (Key, Uuid) {
    (message.row.key.clone(), message.id)
}
