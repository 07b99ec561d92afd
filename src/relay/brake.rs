//! The brake, which keeps a mistake in the config or at a gateway from emptying the table.
//!
//! It counts the messages in a row that end unsent, for each gateway that a job's messages go to first. Once
//! that [`Streak`] is long enough, the brake holds: the job tries only a few of that gateway's messages at a
//! time, and those that fail stay where they are. The first message that is accepted releases it.
//!
//! The master's cycles count in memory, and the master stores the streaks for the next run. A worker starts
//! each chunk from what is stored.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::Mutex;

use crate::error::Result;
use crate::message::{Key, Outcome, Status};
use crate::repository::{Lease, Streak, streak};

/// How many messages a trial has, where a failed one is not lost.
const TRIAL_SIZE: usize = 100;

pub(crate) struct Brake {
    job: String,
    /// The names of the job's outlets. Everything here is indexed as they are.
    gateways: Vec<String>,
    streaks: Mutex<Vec<Option<Streak>>>,
    /// Whether there is any streak. It spares each accepted message the lock, and finding its outlet.
    has_streak: AtomicBool,
    /// What the repository has.
    stored: Mutex<Vec<Streak>>,
}

impl Brake {
    /// A brake with no streak, for a job with these outlets.
    pub fn new(job: &str, gateways: Vec<String>) -> Self {
        let streaks = Mutex::new(vec![None; gateways.len()]);
        Self {
            job: job.to_owned(),
            gateways,
            streaks,
            has_streak: AtomicBool::new(false),
            stored: Mutex::default(),
        }
    }

    /// Goes on from the streaks that are stored.
    pub fn load(&self, lease: &Lease) -> Result<()> {
        let stored = streak::load(lease.repository(), &self.job)?;
        self.change(|streaks| {
            for (streak, gateway) in streaks.iter_mut().zip(&self.gateways) {
                *streak = stored
                    .iter()
                    .find(|streak| streak.gateway == *gateway)
                    .cloned();
            }
        });
        *self.stored.lock() = stored;
        Ok(())
    }

    /// Stores the streaks if they have changed, and drops those that an operator has released.
    pub fn store(&self, lease: &Lease) -> Result<()> {
        let mut stored = self.stored.lock();
        if stored
            .iter()
            .any(|streak| streak.unsent >= Streak::SUSPICIOUS)
            && streak::load(lease.repository(), &self.job)?.is_empty()
        {
            log::info!("{}: an operator released the brake", self.job);
            self.change(|streaks| streaks.fill(None));
            stored.clear();
        }
        let streaks = self.streaks();
        if streaks != *stored {
            streak::store(lease, &streaks)?;
            *stored = streaks;
        }
        Ok(())
    }

    pub fn has_streak(&self) -> bool {
        self.has_streak.load(Ordering::Relaxed)
    }

    pub fn streaks(&self) -> Vec<Streak> {
        self.streaks.lock().iter().flatten().cloned().collect()
    }

    pub fn holds(&self, outlet: usize) -> bool {
        self.has_streak()
            && self.streaks.lock()[outlet]
                .as_ref()
                .is_some_and(Streak::engages_brake)
    }

    /// The outlets for which it holds.
    pub fn holding(&self) -> Vec<usize> {
        (0..self.gateways.len())
            .filter(|outlet| self.holds(*outlet))
            .collect()
    }

    /// Why it holds, if it does for any outlet.
    pub fn reason(&self) -> Option<String> {
        self.streaks()
            .iter()
            .find(|streak| streak.engages_brake())
            .map(Streak::to_string)
    }

    /// Whether the last message to fail was left in doubt. A trial then costs each message that it tries.
    pub fn is_for_doubt(&self) -> bool {
        self.streaks()
            .iter()
            .any(|streak| streak.engages_brake() && streak.last_status == Status::Unknown)
    }

    /// How many messages to try at a time while it holds. In order, a message that fails has to end, or none
    /// behind it could be tried.
    pub fn trial_size(&self, is_ordered: bool) -> usize {
        if is_ordered || self.is_for_doubt() {
            1
        } else {
            TRIAL_SIZE
        }
    }

    pub fn trial_cursor(&self) -> Option<Key> {
        self.streaks()
            .into_iter()
            .find_map(|streak| streak.trial_cursor)
    }

    pub fn set_trial_cursor(&self, cursor: Option<&Key>) {
        self.change(|streaks| {
            streaks
                .iter_mut()
                .flatten()
                .for_each(|streak| streak.trial_cursor = cursor.cloned())
        });
    }

    pub(crate) fn note_accepted(&self, outlet: usize) {
        if self
            .change(|streaks| streaks[outlet].take())
            .is_some_and(|streak| streak.engages_brake())
        {
            log::info!(
                "{}: gateway {} accepted a message, so the brake is released",
                self.job,
                self.gateways[outlet]
            );
        }
    }

    pub(crate) fn note_unsent(&self, outlet: usize, outcome: &Outcome, can_replay: bool) {
        self.change(|streaks| {
            let streak = streaks[outlet].get_or_insert_with(|| Streak {
                gateway: self.gateways[outlet].clone(),
                unsent: 0,
                unsafe_to_replay: 0,
                since: Instant::now(),
                last_at: Instant::now(),
                last_status: outcome.status,
                last_reason: String::new(),
                last_may_have_arrived: false,
                trial_cursor: None,
            });
            let held = streak.engages_brake();
            streak.unsent += 1;
            streak.unsafe_to_replay +=
                usize::from(!can_replay || outcome.status == Status::Unknown);
            // A message that made no request does not show that the gateway's replies can be judged again.
            if outcome.attempts > 0 || streak.last_status != Status::Unknown {
                streak.last_at = Instant::now();
                streak.last_status = outcome.status;
                outcome.reason().clone_into(&mut streak.last_reason);
            }
            if streak.engages_brake() && !held {
                log::error!("{}: {streak}", self.job);
            } else if streak.unsent == Streak::SUSPICIOUS {
                log::warn!("{}: {streak}", self.job);
            }
        });
    }

    fn change<T>(&self, change: impl FnOnce(&mut [Option<Streak>]) -> T) -> T {
        let mut streaks = self.streaks.lock();
        let result = change(&mut streaks);
        self.has_streak
            .store(streaks.iter().any(Option::is_some), Ordering::Relaxed);
        result
    }
}
