//! The messages of one `dispatch` step that wait because the brake is engaged.

use crate::queue::MessageRef;
use crate::relay::Brake;

pub(super) struct Deferred {
    /// Each message is with the route that it counts for.
    messages: Vec<(usize, MessageRef)>,
    /// The routes for which the brake was engaged at the last look.
    engaged: Vec<usize>,
    /// How many messages the step may still try. Only a step that starts under the brake makes a
    /// trial, since one that the brake catches on its way has just seen its messages fail.
    trial_size: usize,
}

impl Deferred {
    pub fn new(brake: &Brake, is_ordered: bool) -> Self {
        let engaged = brake.engaged_routes();
        let trial_size = if engaged.is_empty() {
            0
        } else {
            brake.trial_size(is_ordered)
        };
        Self {
            messages: Vec::new(),
            engaged,
            trial_size,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub fn add(&mut self, route: usize, message: MessageRef) {
        self.messages.push((route, message));
    }

    /// Returns the routes for which the brake has engaged since the last call.
    pub fn look_at(&mut self, brake: &Brake) -> Vec<usize> {
        let earlier = std::mem::replace(&mut self.engaged, brake.engaged_routes());
        let engaged = self.engaged.iter().copied();
        engaged.filter(|route| !earlier.contains(route)).collect()
    }

    /// Takes the messages for which the brake was no longer engaged at the last look.
    pub fn take_released(&mut self) -> Vec<MessageRef> {
        self.messages
            .extract_if(.., |(route, _)| !self.engaged.contains(route))
            .map(|(_, message)| message)
            .collect()
    }

    /// Takes the messages of the step's one trial. They are picked at random, so that a few bad
    /// ones do not spoil the trial of every restart.
    pub fn take_trial(&mut self) -> Vec<MessageRef> {
        let size = std::mem::take(&mut self.trial_size).min(self.messages.len());
        if size < self.messages.len() {
            fastrand::shuffle(&mut self.messages);
        }
        let trial = self.messages.drain(..size);
        trial.map(|(_, message)| message).collect()
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = MessageRef> {
        self.messages.drain(..).map(|(_, message)| message)
    }
}
