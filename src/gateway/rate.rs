//! A gateway's `rate`, which all nodes share.
//!
//! Time is divided into slots, one for each message. A process reserves a few slots ahead in the
//! repository, and a request starts only in a slot that its process has. The slots belong to no
//! job, so whoever has the next turn gets the next slot.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// If a sender wakes up to this much too late, the next request may start that much sooner. A
/// longer gap does not allow a burst.
const TIMER_SLACK: Duration = Duration::from_millis(5);
/// A slot that is unused for this long is dropped, since using it later could overlap the slots of
/// another node.
const SLOT_LIFETIME: Duration = Duration::from_millis(100);

pub(super) struct RateSlots {
    per_second: f64,
    reserved: VecDeque<SlotRun>,
    /// Whether a step is asking the repository for more.
    is_reserving: bool,
    /// No request starts before this, so that slots which are used late do not cause a burst.
    spaced_until: Instant,
}

/// Slots that follow each other with no gap.
struct SlotRun {
    first_at: Instant,
    count: usize,
}

impl RateSlots {
    pub fn new(per_second: f64, now: Instant) -> Self {
        Self {
            per_second,
            reserved: VecDeque::new(),
            is_reserving: false,
            spaced_until: now,
        }
    }

    /// Returns how long `count` slots last.
    fn length_of(&self, count: usize) -> Duration {
        Duration::from_secs_f64(count as f64 / self.per_second)
    }

    pub fn count(&self) -> usize {
        self.reserved.iter().map(|run| run.count).sum()
    }

    /// Returns when the next request may start, if there is a slot for it.
    pub fn next_at(&self) -> Option<Instant> {
        Some(self.reserved.front()?.first_at.max(self.spaced_until))
    }

    pub fn drop_expired(&mut self, now: Instant) {
        while let Some(run) = self.reserved.front()
            && now > run.first_at + SLOT_LIFETIME
        {
            let late_by = now - run.first_at - SLOT_LIFETIME;
            let expired = (late_by.as_secs_f64() * self.per_second) as usize + 1;
            self.remove(expired.min(run.count));
        }
    }

    /// Uses the slots of a request for `count` messages.
    pub fn take(&mut self, count: usize, now: Instant) {
        self.remove(count);
        if now > self.spaced_until + TIMER_SLACK {
            self.spaced_until = now;
        }
        self.spaced_until += self.length_of(count);
    }

    fn remove(&mut self, mut count: usize) {
        while count > 0
            && let Some(mut run) = self.reserved.pop_front()
        {
            let removed = count.min(run.count);
            count -= removed;
            run.count -= removed;
            run.first_at += self.length_of(removed);
            if run.count > 0 {
                self.reserved.push_front(run);
            }
        }
    }

    /// Returns how many slots the caller is to reserve, so that there are `wanted`. Unless that is
    /// zero, it must then call [`Self::finish_reserving`].
    pub fn start_reserving(&mut self, wanted: usize, batch: usize) -> usize {
        let count = self.count();
        // More are reserved only when half are used, so that one trip to the repository serves
        // several requests.
        let has_enough = count >= wanted.min(batch) && count * 2 >= wanted;
        if self.is_reserving || has_enough {
            return 0;
        }
        self.is_reserving = true;
        wanted - count
    }

    /// Adds `count` slots that begin at `first_at`, which is `None` if the reservation failed.
    pub fn finish_reserving(&mut self, count: usize, first_at: Option<Instant>) {
        self.is_reserving = false;
        if let Some(first_at) = first_at {
            self.reserved.push_back(SlotRun { first_at, count });
        }
    }
}
