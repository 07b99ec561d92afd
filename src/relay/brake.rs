//! The brake, which keeps a mistake in the config or at a gateway from emptying the table.
//!
//! For each route, it counts the messages in a row that end unsent. Once that [`Streak`] is long
//! enough the brake engages, and the job only makes trials: it tries a few of that route's messages
//! at a time, and those that fail stay where they are. The first message that is accepted releases
//! the brake.
//!
//! The master's cycles count in memory, and the master stores the streaks for the next run. A
//! worker starts each chunk from what is stored.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::Mutex;

use crate::error::Result;
use crate::message::{Key, Outcome, Status};
use crate::queue::Progress;
use crate::repository::{Lease, Streak, streak};

/// A trial has this many messages where one that fails can be tried again.
const TRIAL_SIZE: usize = 100;

pub(crate) struct Brake {
    job: String,
    /// The name of each route's gateway.
    gateways: Vec<String>,
    /// The streak of each route.
    streaks: Mutex<Vec<Option<Streak>>>,
    /// With no streak, an accepted message needs neither the lock nor its route.
    has_streak: AtomicBool,
    /// What the repository has.
    stored: Mutex<Vec<Streak>>,
}

impl Brake {
    pub(super) fn load(lease: &Lease, gateways: Vec<String>) -> Result<Self> {
        let stored = streak::load(lease.repository(), lease.job())?;
        let streaks: Vec<_> = gateways
            .iter()
            .map(|name| {
                stored
                    .iter()
                    .find(|streak| streak.gateway == *name)
                    .cloned()
            })
            .collect();
        Ok(Self {
            job: lease.job().to_owned(),
            gateways,
            has_streak: AtomicBool::new(streaks.iter().any(Option::is_some)),
            streaks: Mutex::new(streaks),
            stored: Mutex::new(stored),
        })
    }

    /// Stores the streaks if they have changed, and drops those that an operator has released.
    pub fn store(&self, lease: &Lease) -> Result<()> {
        let mut stored = self.stored.lock();
        let is_long = |streak: &Streak| streak.unsent >= Streak::SUSPICIOUS;
        if stored.iter().any(is_long) && streak::load(lease.repository(), &self.job)?.is_empty() {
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

    pub fn is_engaged_for(&self, route: usize) -> bool {
        self.has_streak()
            && self.streaks.lock()[route]
                .as_ref()
                .is_some_and(Streak::engages_brake)
    }

    pub fn engaged_routes(&self) -> Vec<usize> {
        (0..self.gateways.len())
            .filter(|route| self.is_engaged_for(*route))
            .collect()
    }

    /// Returns whether the brake is engaged for any route.
    pub fn is_engaged(&self) -> bool {
        !self.engaged_routes().is_empty()
    }

    /// Returns why the brake is engaged, if it is.
    pub fn reason(&self) -> Option<String> {
        let streak = self.streaks().into_iter().find(Streak::engages_brake)?;
        Some(streak.to_string())
    }

    /// Returns how many messages a trial has. It has only one where a message that fails has to
    /// end: because it may have arrived, or because it would block those behind it in the order.
    pub fn trial_size(&self, is_ordered: bool) -> usize {
        let may_arrive = |streak: &Streak| streak.engages_brake() && streak.last_may_have_arrived;
        if is_ordered || self.streaks().iter().any(may_arrive) {
            1
        } else {
            TRIAL_SIZE
        }
    }

    /// Returns the key after which the next trial goes on through the table.
    pub fn trial_cursor(&self) -> Option<Key> {
        self.streaks()
            .into_iter()
            .find_map(|streak| streak.trial_cursor)
    }

    pub fn set_trial_cursor(&self, cursor: Option<&Key>) {
        self.change(|streaks| {
            for streak in streaks.iter_mut().flatten() {
                streak.trial_cursor = cursor.cloned();
            }
        });
    }

    pub(super) fn note_accepted(&self, route: usize) {
        let ended = self.change(|streaks| streaks[route].take());
        if ended.is_some_and(|streak| streak.engages_brake()) {
            log::info!(
                "{}: gateway {} accepted a message, so the brake is released",
                self.job,
                self.gateways[route]
            );
        }
    }

    pub(super) fn note_unsent(
        &self,
        route: usize,
        progress: &Progress,
        outcome: &Outcome,
        can_replay: bool,
    ) {
        let is_unknown = outcome.status == Status::Unknown;
        self.change(|streaks| {
            let streak = streaks[route].get_or_insert_with(|| Streak {
                gateway: self.gateways[route].clone(),
                unsent: 0,
                unsafe_to_replay: 0,
                since: Instant::now(),
                last_at: Instant::now(),
                last_status: outcome.status,
                last_reason: String::new(),
                last_may_have_arrived: false,
                trial_cursor: None,
            });
            let was_engaged = streak.engages_brake();
            streak.unsent += 1;
            if is_unknown || !can_replay {
                streak.unsafe_to_replay += 1;
            }
            // A message that made no request does not show that trials have become safe.
            if outcome.attempts > 0 || !streak.last_may_have_arrived {
                streak.last_at = Instant::now();
                streak.last_status = outcome.status;
                streak.last_may_have_arrived = is_unknown || progress.rejected_by_rule;
                streak.last_reason = outcome.reason().to_owned();
                if progress.rejected_by_rule {
                    streak.last_reason += ", by a `success` or `reject` rule";
                }
            }
            if streak.engages_brake() && !was_engaged {
                log::error!("{}: {streak}", self.job);
            } else if streak.unsent == Streak::SUSPICIOUS {
                log::warn!("{}: {streak}", self.job);
            }
        });
    }

    fn change<T>(&self, change: impl FnOnce(&mut [Option<Streak>]) -> T) -> T {
        let mut streaks = self.streaks.lock();
        let result = change(&mut streaks);
        let has_streak = streaks.iter().any(Option::is_some);
        self.has_streak.store(has_streak, Ordering::Relaxed);
        result
    }
}
