//! The time at which rows are removed, in the forms that `mark` and `on_result` use.

use chrono::NaiveDateTime;

/// A reading of the source's clock.
pub(crate) struct SourceTime {
    /// The value of `now`, such as `2025-01-15 09:30:00`.
    pub now: String,
    /// The value of `{{ month }}`, such as `202501`.
    pub month: String,
}

impl SourceTime {
    pub fn new(now: NaiveDateTime) -> Self {
        Self {
            now: now.format("%Y-%m-%d %H:%M:%S").to_string(),
            month: now.format("%Y%m").to_string(),
        }
    }
}
