//! How long to wait after repeated failures.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

/// A wait that doubles from `first` up to `most`. Jitter then stretches each wait by up to as much
/// again.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Backoff {
    pub first: Duration,
    pub most: Duration,
}

impl Backoff {
    /// This suits a server that may be back at any moment. It never waits more than four seconds.
    pub const PROBE: Self = Self {
        first: Duration::from_millis(50),
        most: Duration::from_secs(2),
    };

    /// Returns the wait after this many failures in a row, counted from one.
    pub fn after(self, failures: u32) -> Duration {
        ExponentialBuilder::new()
            .with_min_delay(self.first)
            .with_max_delay(self.most)
            .with_jitter()
            .without_max_times()
            .build()
            .nth(failures.clamp(1, 32) as usize - 1)
            .unwrap_or(self.most)
    }
}
