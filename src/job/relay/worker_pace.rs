//! Sizes the cycles of a job whose messages are sent by workers.
//!
//! The master cannot see how fast the workers' gateways are, and it hands over one cycle at a time.
//! With small cycles, the time that each hand-over takes would bound the job's rate.

use std::time::Duration;

/// A cycle should be about this much work, as it is without workers.
const WANTED: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct WorkerPace {
    portion: usize,
}

impl WorkerPace {
    /// Notes a cycle that completed. The next is at most twice as large, since a quick small cycle
    /// does not show that a large one would be as quick.
    pub fn note(&mut self, sent: usize, took: Duration) {
        let at_this_pace = sent as f64 * WANTED.div_duration_f64(took.max(WANTED / 2));
        self.portion = if took > WANTED {
            at_this_pace as usize
        } else {
            // A cycle that was quick because few rows were waiting is no reason to shrink.
            self.portion.max(at_this_pace as usize)
        };
    }

    /// Returns how many messages the workers have shown that they send in half a second.
    pub fn portion(&self) -> usize {
        self.portion
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quick_cycles_double_and_a_slow_one_shrinks_the_next() {
        let mut pace = WorkerPace::default();
        for (sent, millis, portion) in [
            (64, 10, 128),
            (128, 0, 256),
            (1, 10, 256),
            (256, 400, 320),
            (320, 4000, 40),
        ] {
            pace.note(sent, Duration::from_millis(millis));
            assert_eq!(pace.portion(), portion);
        }
    }
}
