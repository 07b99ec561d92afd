//! Waiting for a lease. One thread looks at all the leases that this process waits for.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::election::{self, Acquire};
use crate::error::{Error, Result};
use crate::repository::Repository;
use crate::repository::node::{self, Beat, Node};
use crate::roster::RosterMember;
use crate::stop::{Stop, StopSubscription};

/// A node that wants a lease looks at it this often.
pub(crate) const LOOK_INTERVAL: Duration = Duration::from_millis(200);

/// What the `standby` thread reports to a job that waits for a lease.
pub(crate) enum Sighting {
    /// The node with this name has the lease. This is reported once, and again only after a change.
    Held(String),
    Free,
    Failed(Error),
    Stopped,
}

/// This process's wait for one lease.
pub(crate) struct Standby {
    candidate: Arc<Candidate>,
    sightings: Receiver<Sighting>,
    stop: Stop,
    _stop_wakes: StopSubscription,
}

struct Candidate {
    repository: Repository,
    name: String,
    node: Node,
    sightings: SyncSender<Sighting>,
    /// This is locked during a heartbeat, so that none follows the winning or leaving of the lease.
    state: Mutex<CandidateState>,
}

struct CandidateState {
    is_waiting: bool,
    told_holder: Option<String>,
    beat_at: Instant,
}

impl Standby {
    pub fn begin(repository: &Repository, name: &str, stop: &Stop) -> Result<Self> {
        let (sender, sightings) = mpsc::sync_channel(1);
        let candidate = Arc::new(Candidate {
            repository: repository.for_new_borrower(),
            name: name.to_owned(),
            node: Node::this_process(),
            sightings: sender.clone(),
            state: Mutex::new(CandidateState {
                is_waiting: true,
                told_holder: None,
                beat_at: Instant::now(),
            }),
        });
        // The first look is made at once, so that a free lease is taken without delay.
        look_for_all(std::slice::from_ref(&candidate));
        repository.rosters.enrol(&candidate)?;
        Ok(Self {
            candidate,
            sightings,
            stop: stop.clone(),
            _stop_wakes: stop.subscribe(move || _ = sender.try_send(Sighting::Stopped)),
        })
    }

    /// Blocks until the `standby` thread reports something, or a stop is requested.
    pub fn next_sighting(&self) -> Sighting {
        if self.stop.is_requested() {
            return Sighting::Stopped;
        }
        self.sightings.recv().unwrap_or(Sighting::Stopped)
    }

    pub fn acquire(&self, job: &str) -> Result<Acquire> {
        let candidate = &self.candidate;
        let mut state = candidate.state.lock();
        let acquired =
            election::acquire(&candidate.repository, &candidate.name, job, &candidate.node)?;
        state.is_waiting = matches!(acquired, Acquire::Held(_));
        Ok(acquired)
    }

    /// Removes this node from the live ones. A row that stays behind expires by itself.
    pub fn leave(self) {
        let candidate = &self.candidate;
        candidate.state.lock().is_waiting = false;
        let _ = (candidate.repository.db)
            .run_once(|connection| candidate.node.leave(connection, &candidate.name));
    }
}

impl RosterMember for Candidate {
    const THREAD_NAME: &'static str = "standby";

    fn interval(&self) -> Duration {
        LOOK_INTERVAL
    }

    fn serve_all(candidates: &[Arc<Self>]) -> Duration {
        look_for_all(candidates)
    }
}

/// Tells each candidate who has its lease, and sends the heartbeats of those that must go on
/// waiting.
fn look_for_all(candidates: &[Arc<Candidate>]) -> Duration {
    let repository = &candidates[0].repository;
    let names: Vec<&str> = candidates.iter().map(|one| one.name.as_str()).collect();
    let holders = repository
        .db
        .run_once(|connection| election::holders(connection, &names));
    let mut waiting = Vec::new();
    for candidate in candidates {
        // A candidate whose state is locked is taking its lease or leaving, so it is skipped.
        let Some(mut state) = candidate.state.try_lock().filter(|state| state.is_waiting) else {
            continue;
        };
        let holder = holders.as_ref().map(|holders| {
            let holder = holders.get(&candidate.name);
            holder.filter(|holder| holder.node_id != candidate.node.id)
        });
        let sighting = match holder {
            Ok(Some(holder)) => {
                if state.told_holder.as_ref() != Some(&holder.name) {
                    let held = Sighting::Held(holder.name.clone());
                    let is_told = candidate.sightings.try_send(held).is_ok();
                    state.told_holder = is_told.then(|| holder.name.clone());
                }
                waiting.push((candidate, state));
                continue;
            }
            Ok(None) => Sighting::Free,
            Err(error) => Sighting::Failed(error.clone()),
        };
        state.told_holder = None;
        // If the last sighting is still unread, this one is dropped. The next round sends another.
        let _ = candidate.sightings.try_send(sighting);
    }
    let now = Instant::now();
    if waiting.iter().any(|(_, state)| state.beat_at <= now) {
        let beats = Vec::from_iter(waiting.iter().map(|(candidate, _)| Beat {
            node: &candidate.node,
            lease_name: &candidate.name,
            role: "standby",
        }));
        let beaten = repository.db.run_once(|connection| {
            // The deadline is short, because a heartbeat that hangs delays the next look at the
            // leases, and so any takeover.
            connection.shorten_deadline(repository.lease / 3);
            connection.transaction(repository.lease, |connection| {
                node::beat_all(connection, &beats, repository.lease)
            })
        });
        if beaten.is_ok() {
            for (_, state) in &mut waiting {
                state.beat_at = now + repository.heartbeat();
            }
        }
    }
    LOOK_INTERVAL
}
