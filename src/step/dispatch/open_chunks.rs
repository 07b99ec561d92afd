//! The chunks that a `dispatch` step has in memory.

use std::collections::{BTreeMap, HashSet};

use crate::error::Result;
use crate::message::Message;
use crate::queue::{Chunk, Event, MessageRef, Progress};
use crate::repository::{Lease, chunk};

#[derive(Default)]
pub(super) struct OpenChunks(BTreeMap<usize, OpenChunk>);

struct OpenChunk {
    chunk: Chunk,
    /// The number of its messages that this step still has to deal with.
    pending: usize,
}

impl OpenChunks {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Returns the chunk's messages that are still to be sent.
    pub fn add(&mut self, chunk: Chunk) -> Vec<MessageRef> {
        let number = chunk.number;
        let reference = |index| MessageRef {
            chunk: number,
            index,
        };
        let references: Vec<_> = chunk.pending().into_iter().map(reference).collect();
        let pending = references.len();
        self.0.insert(number, OpenChunk { chunk, pending });
        references
    }

    pub fn chunk(&self, number: usize) -> &Chunk {
        &self.0[&number].chunk
    }

    pub fn message(&self, reference: MessageRef) -> &Message {
        &self.chunk(reference.chunk).messages[reference.index]
    }

    pub fn progress(&self, reference: MessageRef) -> &Progress {
        &self.chunk(reference.chunk).progress[reference.index]
    }

    /// Returns the chunk as the event leaves it.
    pub fn record(&mut self, reference: MessageRef, event: Event) -> &Chunk {
        let open = self
            .0
            .get_mut(&reference.chunk)
            .expect("a chunk stays open while it has a pending message");
        if matches!(event, Event::Ended(_) | Event::Returned) {
            open.pending -= 1;
        }
        open.chunk.record(reference.index, event);
        &open.chunk
    }

    /// Returns the messages of each row whose messages are all in `among`, and surely unsent.
    pub fn whole_unsent_rows(&self, among: &HashSet<MessageRef>) -> Vec<MessageRef> {
        let mut found = Vec::new();
        for OpenChunk { chunk, .. } in self.0.values() {
            let reference = |index| MessageRef {
                chunk: chunk.number,
                index,
            };
            let is_unsent = |index| {
                among.contains(&reference(index)) && !chunk.progress[index].tries.may_have_arrived()
            };
            let rows = chunk.rows().filter(|row| row.clone().all(is_unsent));
            found.extend(rows.flatten().map(reference));
        }
        found
    }

    /// Commits the events of all chunks. Returns whether there were any.
    pub fn write_journal(&mut self, lease: &Lease) -> Result<bool> {
        chunk::write_journal(lease, self.0.values_mut().map(|open| &mut open.chunk))
    }

    /// Leaves every message that is still pending to a later execution.
    pub fn give_up_pending(&mut self) {
        for open in self.0.values_mut() {
            open.pending = 0;
        }
    }

    /// Takes the chunks in which this step has nothing left to do.
    pub fn take_finished(&mut self) -> Vec<Chunk> {
        let finished = self.0.extract_if(.., |_, open| open.pending == 0);
        finished.map(|(_, open)| open.chunk).collect()
    }
}
