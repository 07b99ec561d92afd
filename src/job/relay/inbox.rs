//! The one channel through which other threads reach a master.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::execute::CycleReport;

pub(super) enum MasterEvent {
    CycleEnded(Box<CycleReport>),
    /// Rows may have arrived, or the time of a fire has come.
    WorkMayBeDue,
    /// Some of the rows that this instance had to leave are no longer locked.
    RowsFreed {
        instance_id: i64,
    },
    /// An operator's command has been opened or closed, or a stop has been asked for.
    ControlChanged,
}

pub(crate) struct Inbox {
    sender: Sender<MasterEvent>,
    receiver: Receiver<MasterEvent>,
    /// A busy table notifies at every insert, and one unread event stands for all of those.
    has_work_event: Arc<AtomicBool>,
}

impl Inbox {
    pub fn new() -> Self {
        let (sender, receiver) = mpsc::channel();
        Self {
            sender,
            receiver,
            has_work_event: Arc::default(),
        }
    }

    /// Returns a function that tells the master to look for new rows, or at its schedule.
    pub fn work_notifier(&self) -> impl Fn() + Send + Sync + use<> {
        let sender = self.sender.clone();
        let has_work_event = self.has_work_event.clone();
        move || {
            if !has_work_event.swap(true, Ordering::SeqCst) {
                // A master that has ended needs no event.
                let _ = sender.send(MasterEvent::WorkMayBeDue);
            }
        }
    }

    pub(super) fn control_notifier(&self) -> impl Fn() + Send + Sync + use<> {
        let sender = self.sender.clone();
        move || _ = sender.send(MasterEvent::ControlChanged)
    }

    pub(super) fn sender(&self) -> Sender<MasterEvent> {
        self.sender.clone()
    }

    /// Returns the next event, if one comes within `limit`.
    pub(super) fn next(&self, limit: Duration) -> Option<MasterEvent> {
        let event = self.receiver.recv_timeout(limit).ok()?;
        if let MasterEvent::WorkMayBeDue = event {
            self.has_work_event.store(false, Ordering::SeqCst);
        }
        Some(event)
    }
}
