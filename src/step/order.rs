//! `ordered`: one message at a time for each value, across retries, cycles and restarts.
//!
//! Each value has a line, sorted by instance and then by place, which is the order of reading.
//! A message is sent only from the front, and leaves only once its outcome is committed. An
//! instance whose messages are not all in their lines yet holds back every later one.

use std::collections::{BTreeSet, HashMap};

use parking_lot::Mutex;

use crate::config::Ordered;
use crate::gateway::Place;
use crate::message::Message;
use crate::template::Variables;

/// A message's instance, and its place there.
pub(super) type Ticket = (i64, Place);

pub(crate) struct Order {
    column: Option<(String, Variables)>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    lines: HashMap<String, BTreeSet<Ticket>>,
    unlisted: BTreeSet<i64>,
}

impl Order {
    pub fn new(ordered: &Ordered) -> Self {
        let column = match ordered {
            Ordered::Table(_) => None,
            Ordered::Column(name) => Some((name.clone(), [name].into_iter().collect())),
        };
        Self { column, state: Mutex::default() }
    }

    /// Holds back all later instances until [`Self::listed`].
    pub fn expect(&self, instance_id: i64) {
        self.state.lock().unlisted.insert(instance_id);
    }

    pub(super) fn listed(&self, instance_id: i64) {
        self.state.lock().unlisted.remove(&instance_id);
    }

    /// Urgent rows overtake by definition, so they have lines of their own.
    pub(super) fn line_of(&self, message: &Message) -> String {
        let value = self.column.as_ref().and_then(|(name, variables)| variables.of(message).text(name).ok());
        format!("{}{}", u8::from(message.row.urgent), value.unwrap_or_default())
    }

    pub(super) fn join(&self, line: &str, ticket: Ticket) {
        self.state.lock().lines.entry(line.to_owned()).or_default().insert(ticket);
    }

    pub(super) fn leave(&self, line: &str, ticket: Ticket) {
        let mut state = self.state.lock();
        if state.lines.get_mut(line).is_some_and(|tickets| tickets.remove(&ticket) && tickets.is_empty()) {
            state.lines.remove(line);
        }
    }

    /// Whose turn it is, or the instance that everyone waits for.
    pub(super) fn front(&self, line: &str) -> Option<Ticket> {
        let state = self.state.lock();
        let front = *state.lines.get(line)?.first()?;
        let earlier = state.unlisted.first().filter(|unlisted| **unlisted < front.0);
        Some(earlier.map_or(front, |instance_id| (*instance_id, (0, 0))))
    }
}
