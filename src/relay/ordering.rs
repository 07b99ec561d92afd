//! `ordered`: one message at a time for each value, across retries, cycles and restarts.
//!
//! Each value has a line, sorted by instance and then by place, which is the order of reading.
//! A message is sent only from the front, and leaves only once its outcome is committed. An
//! instance whose messages are not all in their lines yet holds back every later one.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::config::Ordered;
use crate::gateway::MessageRef;
use crate::message::Message;
use crate::repository::{Instance, Origin};
use crate::template::Field;

/// A message's instance, and its place there.
type Position = (i64, MessageRef);

pub(crate) struct Order {
    column: Option<Field>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    lines: HashMap<String, BTreeSet<Position>>,
    /// Each with whether it may have urgent messages.
    unlisted: BTreeMap<i64, bool>,
    unread: BTreeSet<i64>,
}

impl State {
    /// The first instance before `instance_id` that it has to wait for.
    fn unlisted_before(&self, instance_id: i64, urgent: bool) -> Option<i64> {
        self.unlisted
            .range(..instance_id)
            .find(|(_, has_urgent)| **has_urgent || !urgent)
            .map(|(id, _)| *id)
    }
}

impl Order {
    pub fn new(ordered: &Ordered) -> Self {
        let column = match ordered {
            Ordered::Table(_) => None,
            Ordered::Column(field) => Some(field.clone()),
        };
        Self {
            column,
            state: Mutex::default(),
        }
    }

    /// Holds back all later instances until [`Self::listed`].
    pub fn expect(&self, instance: &Instance, has_read: bool) {
        let mut state = self.state.lock();
        state.unlisted.insert(
            instance.id,
            !matches!(instance.origin, Origin::Poll | Origin::Replay),
        );
        state.unread.extend((!has_read).then_some(instance.id));
    }

    pub(crate) fn has_read(&self, instance_id: i64) {
        self.state.lock().unread.remove(&instance_id);
    }

    /// An instance that went on reading after a later one had read would get the later rows.
    pub fn may_read(&self, instance_id: i64) -> bool {
        self.state
            .lock()
            .unread
            .first()
            .is_none_or(|unread| *unread >= instance_id)
    }

    /// Stops waiting for an instance's messages.
    pub fn forget(&self, instance_id: i64) {
        let mut state = self.state.lock();
        state.unlisted.remove(&instance_id);
        state.unread.remove(&instance_id);
        state
            .lines
            .values_mut()
            .for_each(|positions| positions.retain(|(id, _)| *id != instance_id));
    }

    pub(crate) fn listed(&self, instance_id: i64) {
        self.state.lock().unlisted.remove(&instance_id);
    }

    /// Whether every earlier instance is listed.
    pub(crate) fn is_next(&self, instance_id: i64, urgent: bool) -> bool {
        self.state
            .lock()
            .unlisted_before(instance_id, urgent)
            .is_none()
    }

    /// Urgent rows overtake by definition, so they have lines of their own.
    fn line_of(&self, message: &Message) -> String {
        let value = self
            .column
            .as_ref()
            .and_then(|column| column.text(message.payload()));
        format!(
            "{}{}",
            u8::from(message.row.urgent),
            value.unwrap_or_default()
        )
    }

    fn join(&self, line: &str, position: Position) {
        self.state
            .lock()
            .lines
            .entry(line.to_owned())
            .or_default()
            .insert(position);
    }

    fn leave(&self, line: &str, position: Position) {
        let mut state = self.state.lock();
        if state
            .lines
            .get_mut(line)
            .is_some_and(|positions| positions.remove(&position) && positions.is_empty())
        {
            state.lines.remove(line);
        }
    }

    /// Whose turn it is, or the instance that everyone waits for.
    fn front(&self, line: &str) -> Option<Position> {
        let state = self.state.lock();
        let front = *state.lines.get(line)?.first()?;
        let earlier = state.unlisted_before(front.0, line.starts_with('1'));
        Some(earlier.map_or(front, |instance_id| (instance_id, (0, 0))))
    }
}

/// The messages of one `dispatch` step that wait their turn. With no order, none ever does.
pub(crate) struct OrderGate<'a> {
    order: Option<&'a Order>,
    instance_id: i64,
    /// For each line: this step's messages in it, and who was last seen at its front.
    lines: HashMap<String, (VecDeque<MessageRef>, Option<Position>)>,
    /// Those that leave their line once their outcome is committed.
    leaving: Vec<(String, MessageRef)>,
    moved: Instant,
}

impl<'a> OrderGate<'a> {
    pub fn new(order: Option<&'a Order>, instance_id: i64) -> Self {
        Self {
            order,
            instance_id,
            lines: HashMap::new(),
            leaving: Vec::new(),
            moved: Instant::now(),
        }
    }

    /// Says whether the message has to wait its turn.
    pub fn join(&mut self, message: &Message, location: MessageRef) -> bool {
        let Some(order) = self.order else {
            return false;
        };
        let line = order.line_of(message);
        order.join(&line, (self.instance_id, location));
        self.lines.entry(line).or_default().0.push_back(location);
        true
    }

    pub fn take_due(&mut self) -> Vec<MessageRef> {
        let mut due = Vec::new();
        self.lines.retain(|line, (places, seen)| {
            let front = self.order.and_then(|order| order.front(line));
            if std::mem::replace(seen, front) != front {
                self.moved = Instant::now();
            }
            due.extend(
                places.pop_front_if(|location| front == Some((self.instance_id, *location))),
            );
            !places.is_empty()
        });
        due
    }

    pub fn ended(&mut self, message: &Message, location: MessageRef) {
        self.leaving
            .extend(self.order.map(|order| (order.line_of(message), location)));
    }

    pub fn committed(&mut self) {
        for (line, location) in self.leaving.drain(..) {
            self.order
                .inspect(|order| order.leave(&line, (self.instance_id, location)));
        }
    }

    pub fn waiting(&self) -> impl Iterator<Item = MessageRef> {
        self.lines.values().flat_map(|(places, _)| places).copied()
    }

    pub fn withdraw(&mut self, unwanted: impl Fn(MessageRef) -> bool) -> Vec<MessageRef> {
        let withdrawn = self
            .waiting()
            .filter(|location| unwanted(*location))
            .collect();
        self.lines.retain(|_, (places, _)| {
            places.retain(|location| !unwanted(*location));
            !places.is_empty()
        });
        withdrawn
    }

    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// How long none of its lines has moved.
    pub fn still_for(&self) -> Duration {
        self.moved.elapsed()
    }
}
