//! `replay`: cycles that read from the results, and never touch the source.
//!
//! A result is marked in the transaction that queues its new message, so it is replayed only once.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use chrono::Utc;
use uuid::Uuid;

use crate::config::JobSettings;
use crate::error::{Error, Result};
use crate::message::{KeyPart, Message, Original, Row, Status};
use crate::relay::ReadLimit;
use crate::repository::{Lease, Replay, Repository, ResultFilter, StoredResult};

/// Their ids are kept in memory.
const MOST_RESULTS: usize = 1_000_000;
const RESULTS_A_QUERY: usize = 500;

pub(crate) struct ReplayBacklog {
    replay: Replay,
    /// The ids that are left, the newest first: those that the sending window applies to, and the others.
    windowed: Vec<Uuid>,
    any_hour: Vec<Uuid>,
    /// How many are left out, by reason.
    pub skipped: BTreeMap<String, usize>,
    pub(crate) queued: usize,
}

impl ReplayBacklog {
    pub fn find(repository: &Repository, job: &JobSettings, replay: &Replay) -> Result<Self> {
        let mut found = Self {
            replay: replay.clone(),
            windowed: Vec::new(),
            any_hour: Vec::new(),
            skipped: BTreeMap::new(),
            queued: 0,
        };
        let (is_closed, wanted) = (
            job.is_outside_window() && job.window_for.is_some(),
            replay.response.as_deref(),
        );
        crate::repository::search::each_result(
            repository,
            &job.name,
            &ResultFilter {
                brief: wanted.is_none(),
                ..filter(replay)
            },
            |result| {
                let obstacle = obstacle(replay, &result)
                    .or((is_closed && !result.any_hour).then_some("outside the sending window"));
                match obstacle {
                    _ if wanted.is_some_and(|text| !result.response.contains(text)) => {}
                    Some(reason) => *found.skipped.entry(reason.to_owned()).or_default() += 1,
                    None if result.any_hour => found.any_hour.push(result.id),
                    None => found.windowed.push(result.id),
                }
                if found.left() > MOST_RESULTS {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                }
            },
        )?;
        if found.left() > MOST_RESULTS {
            return Err(Error::Usage(
                "that is over 1,000,000 results. Start with a shorter --since".to_owned(),
            ));
        }
        Ok(found)
    }

    pub fn left(&self) -> usize {
        self.windowed.len() + self.any_hour.len()
    }

    pub(crate) fn is_exhausted(&self) -> bool {
        self.left() == 0
    }

    /// Whether any of those that are left may be sent now.
    pub(crate) fn has_due(&self, job: &JobSettings) -> bool {
        !self.any_hour.is_empty() || !self.windowed.is_empty() && !job.is_outside_window()
    }

    /// Takes up to `count` of the ids that may be sent now, the oldest first.
    fn take_ids(&mut self, job: &JobSettings, count: usize) -> Vec<Uuid> {
        let is_open = !job.is_outside_window();
        let next = || match (
            self.windowed.last().filter(|_| is_open),
            self.any_hour.last(),
        ) {
            (Some(windowed), other) if other.is_none_or(|other| windowed < other) => {
                self.windowed.pop()
            }
            _ => self.any_hour.pop(),
        };
        std::iter::from_fn(next).take(count).collect()
    }

    /// The next messages, the oldest first.
    pub(crate) fn take(
        &mut self,
        job: &JobSettings,
        lease: &Lease,
        room: ReadLimit,
    ) -> Result<Vec<Message>> {
        let (mut messages, mut bytes) = (Vec::new(), 0);
        while messages.len() < room.rows && bytes < room.bytes && self.has_due(job) {
            // The first few show how large they are.
            let fitting =
                (room.bytes - bytes) / (bytes + (1 << 20)).div_ceil(messages.len() + 1) + 1;
            let wanted = (room.rows - messages.len())
                .min(fitting)
                .min(RESULTS_A_QUERY);
            let ids = self.take_ids(job, wanted);
            // A receipt may have changed a status since the search.
            for result in crate::repository::search::by_ids(
                lease.repository(),
                lease.job(),
                &filter(&self.replay),
                &ids,
            )? {
                bytes += result.payload.len();
                messages.extend(
                    obstacle(&self.replay, &result)
                        .is_none()
                        .then(|| message(&self.replay, result)),
                );
            }
        }
        self.queued += messages.len();
        Ok(messages)
    }
}

fn filter(replay: &Replay) -> ResultFilter<'_> {
    let Replay {
        id,
        since,
        ended_by,
        ..
    } = *replay;
    ResultFilter {
        id,
        status: Some(&replay.status),
        since,
        ended_by: Some(ended_by),
        ..ResultFilter::default()
    }
}

fn obstacle<'a>(replay: &Replay, result: &'a StoredResult) -> Option<&'a str> {
    let has_expired =
        expiry(replay, result).is_some_and(|expiry| expiry <= Utc::now().timestamp_micros());
    result
        .no_replay
        .as_deref()
        .or((result.is_replay && !replay.again)
            .then_some("from an earlier replay, which needs --again"))
        .or(has_expired.then_some("expired"))
}

/// In microseconds since 1970. Whoever asks for the expired results wants them sent all the same.
fn expiry(replay: &Replay, result: &StoredResult) -> Option<i64> {
    result
        .expires_ms
        .filter(|_| replay.status != Status::Expired.name())
        .map(|millis| millis.saturating_mul(1000))
}

fn message(replay: &Replay, result: StoredResult) -> Message {
    let (expires_at, windowed) = (expiry(replay, &result), !result.any_hour);
    let row = Row::new(
        [KeyPart::Text(result.key.into())].into_iter().collect(),
        result.payload,
    );
    let mut message = Message::new(Row {
        expires_at,
        windowed,
        ..row
    });
    message.replays = Some(
        Original {
            id: result.id,
            gateway: replay.is_in_doubt().then(|| result.gateway.into()),
        }
        .into(),
    );
    if !replay.was_turned_down() {
        message.id = result.id;
    }
    message
}
