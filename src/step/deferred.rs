//! The messages of one `dispatch` step that wait for the brake.

use crate::gateway::MessageRef;
use crate::relay::Relay;

pub(super) struct Deferred {
    /// Each with the outlet that it goes to first.
    messages: Vec<(usize, MessageRef)>,
    /// The outlets for which the brake held at the last look.
    holding: Vec<usize>,
    /// How many of them may still be tried. A step that the brake catches on its way has no trial.
    trial_size: usize,
}

impl Deferred {
    pub fn new(relay: &Relay) -> Self {
        let holding = relay.brake.holding();
        let trial_size = if holding.is_empty() {
            0
        } else {
            relay.brake.trial_size(relay.settings.ordered.is_some())
        };
        Self {
            messages: Vec::new(),
            holding,
            trial_size,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub fn add(&mut self, outlet: usize, location: MessageRef) {
        self.messages.push((outlet, location));
    }

    /// The outlets for which the brake has begun to hold since the last call.
    pub fn newly_held(&mut self, holding: Vec<usize>) -> Vec<usize> {
        let new = holding
            .iter()
            .copied()
            .filter(|outlet| !self.holding.contains(outlet))
            .collect();
        self.holding = holding;
        new
    }

    /// Takes those for which the brake no longer holds.
    pub fn take_released(&mut self) -> Vec<MessageRef> {
        let released = self
            .messages
            .extract_if(.., |(outlet, _)| !self.holding.contains(outlet));
        released.map(|(_, location)| location).collect()
    }

    /// Takes the messages of the step's one trial. They are picked at random among the open chunks, so that
    /// a few bad ones do not spoil every trial.
    pub fn take_trial(&mut self) -> Vec<MessageRef> {
        let size = std::mem::take(&mut self.trial_size).min(self.messages.len());
        if size < self.messages.len() {
            fastrand::shuffle(&mut self.messages);
        }
        self.messages
            .drain(..size)
            .map(|(_, location)| location)
            .collect()
    }

    pub fn take_all(&mut self) -> Vec<MessageRef> {
        self.messages
            .drain(..)
            .map(|(_, location)| location)
            .collect()
    }
}
