//! Spaces polls out when they would keep the application's database busy.

use std::time::{Duration, Instant};

use crate::relay::Relay;

/// A costly poll is followed by a rest that is this many times as long.
const REST_FACTOR: u32 = 4;
/// A poll that is quicker than this is never spaced out. Its time may be mostly round trips on the
/// network, which cost the database nothing.
const LEAST_COSTLY: Duration = Duration::from_millis(50);
const LONGEST_REST: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct PollCost {
    /// The time that this pass through the table has spent on polls that did not fill a cycle.
    this_pass: Duration,
    last_pass: Duration,
    spacing: Option<PollSpacing>,
    has_advised: bool,
}

struct PollSpacing {
    cost: Duration,
    rest: Duration,
    until: Instant,
}

impl PollCost {
    /// Counts a poll's time, unless it filled its cycle: that is useful work, however long it
    /// takes.
    pub fn add(&mut self, took: Duration, is_full: bool) {
        if !is_full {
            self.this_pass += took;
        }
    }

    pub fn end_pass(&mut self, interval: Duration, now: Instant) {
        // One slow pass may have met an outage or a lock, so only two in a row cause a rest.
        let cost = self.this_pass.min(self.last_pass);
        self.last_pass = std::mem::take(&mut self.this_pass);
        let rest = LONGEST_REST.min(cost * REST_FACTOR);
        self.spacing = (cost >= LEAST_COSTLY && cost + rest > interval).then(|| PollSpacing {
            cost,
            rest,
            until: now + rest,
        });
    }

    /// Returns `wanted`, or the end of the rest if that is later.
    pub fn next_allowed_at(&self, wanted: Instant) -> Instant {
        self.spacing
            .as_ref()
            .map_or(wanted, |spacing| wanted.max(spacing.until))
    }

    pub fn advise_once(&mut self, relay: &Relay) {
        let Some(PollSpacing { cost, rest, .. }) = &self.spacing else {
            return;
        };
        if std::mem::replace(&mut self.has_advised, true) {
            return;
        }
        let advice = match relay.source.index_advice().unwrap_or_default().as_slice() {
            [] => "Look at the plan of its `where`, or remove the rows that it no longer needs"
                .to_owned(),
            statements => format!("This would help: {}", statements.join("; ")),
        };
        log::warn!(
            "{}: a poll takes {cost:.0?}, so pitcher rests for {rest:.1?} after each to spare the \
             database. {advice}",
            relay.settings.name
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the rest in milliseconds after passes that took these times.
    fn rest_after(passes_ms: &[u64], interval_ms: u64) -> u128 {
        let now = Instant::now();
        let mut cost = PollCost::default();
        for took in passes_ms {
            cost.add(Duration::from_secs(9), true);
            cost.add(Duration::from_millis(*took), false);
            cost.end_pass(Duration::from_millis(interval_ms), now);
        }
        (cost.next_allowed_at(now) - now).as_millis()
    }

    #[test]
    fn only_polls_that_keep_taking_much_of_their_interval_are_spaced_out() {
        assert_eq!(rest_after(&[300, 300], 100), 1200);
        assert_eq!(rest_after(&[300, 300], 5000), 0);
        assert_eq!(rest_after(&[20, 20], 10), 0);
        assert_eq!(rest_after(&[1, 16_000], 100), 0);
        assert_eq!(rest_after(&[300, 300, 1], 100), 0);
    }
}
