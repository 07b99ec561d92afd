//! `replay`: cycles that read from the results, and never touch the source.
//!
//! A result is marked in the transaction that queues its new message, so it is replayed only once.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use uuid::Uuid;

use crate::error::{Error, Result};
use crate::message::{KeyPart, Message, Original, Row};
use crate::repository::{Lease, Replay, Repository, ResultFilter, StoredResult};
use crate::step::Room;

/// Their ids are kept in memory.
const MOST_RESULTS: usize = 1_000_000;
const RESULTS_A_QUERY: usize = 500;

pub(crate) struct Replaying {
    replay: Replay,
    /// Those that are left, the newest first.
    ids: Vec<Uuid>,
    /// How many are left out, by reason.
    pub skipped: BTreeMap<String, usize>,
    pub(super) queued: usize,
}

impl Replaying {
    pub fn find(repository: &Repository, job: &str, replay: &Replay) -> Result<Self> {
        let (mut ids, mut skipped) = (Vec::new(), BTreeMap::new());
        repository.each_result(job, &ResultFilter { brief: true, ..filter(replay) }, |result| {
            match obstacle(replay, &result) {
                Some(reason) => *skipped.entry(reason.to_owned()).or_default() += 1,
                None => ids.push(result.id),
            }
            if ids.len() > MOST_RESULTS { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        if ids.len() > MOST_RESULTS {
            return Err(Error::Usage(
                "that is over 1,000,000 results. Start with a shorter --since".to_owned(),
            ));
        }
        Ok(Self { replay: replay.clone(), ids, skipped, queued: 0 })
    }

    pub fn left(&self) -> usize {
        self.ids.len()
    }

    pub(super) fn is_exhausted(&self) -> bool {
        self.ids.is_empty()
    }

    /// The next messages, the oldest first.
    pub(super) fn take(&mut self, lease: &Lease, room: Room) -> Result<Vec<Message>> {
        let (mut messages, mut bytes) = (Vec::new(), 0);
        while messages.len() < room.rows && bytes < room.bytes && !self.is_exhausted() {
            // The first few show how large they are.
            let fitting = (room.bytes - bytes) / (bytes + (1 << 20)).div_ceil(messages.len() + 1) + 1;
            let wanted = (room.rows - messages.len()).min(fitting).min(RESULTS_A_QUERY);
            let ids = self.ids.split_off(self.ids.len().saturating_sub(wanted));
            // A receipt may have changed a status since the search.
            for result in lease.repository().results(lease.job(), &filter(&self.replay), &ids)? {
                bytes += result.payload.len();
                messages
                    .extend(obstacle(&self.replay, &result).is_none().then(|| message(&self.replay, result)));
            }
        }
        self.queued += messages.len();
        Ok(messages)
    }
}

fn filter(replay: &Replay) -> ResultFilter<'_> {
    let Replay { id, since, ended_by, .. } = *replay;
    ResultFilter {
        id,
        status: Some(&replay.status),
        since,
        ended_by: Some(ended_by),
        ..ResultFilter::default()
    }
}

fn obstacle<'a>(replay: &Replay, result: &'a StoredResult) -> Option<&'a str> {
    result
        .no_replay
        .as_deref()
        .or((result.is_replay && !replay.again).then_some("from an earlier replay, which needs --again"))
}

fn message(replay: &Replay, result: StoredResult) -> Message {
    let mut message = Message::new(
        Row::new([KeyPart::Text(result.key.into())].into_iter().collect(), result.payload),
        None,
    );
    message.replays =
        Some(Original { id: result.id, gateway: replay.is_in_doubt().then(|| result.gateway.into()) }.into());
    if !replay.was_turned_down() {
        message.id = result.id;
    }
    message
}
