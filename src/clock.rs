//! The time, as a value. Logic that takes it as an argument can be tested without waiting.

use std::ops::Add;
use std::time::{Duration, Instant, SystemTime};

/// One moment on both of the machine's clocks.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Now {
    /// This is for delays, which must not jump when the machine's time is set.
    pub instant: Instant,
    /// This is for times that are stored or come from a row, in microseconds since 1970.
    pub micros: i64,
}

impl Now {
    pub fn read() -> Self {
        Self {
            instant: Instant::now(),
            micros: micros_now(),
        }
    }

    /// Returns the instant of an earlier time that is given in microseconds since 1970.
    pub fn instant_of(self, micros: i64) -> Instant {
        let age = Duration::from_micros((self.micros - micros).max(0) as u64);
        self.instant.checked_sub(age).unwrap_or(self.instant)
    }
}

impl Add<Duration> for Now {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self {
            instant: self.instant + duration,
            micros: self.micros + duration.as_micros() as i64,
        }
    }
}

/// Returns the microseconds since 1970.
pub(crate) fn micros_now() -> i64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |elapsed| elapsed.as_micros() as i64)
}
