//! What a person should mend in a table, although rows still go out.

use chrono::{Datelike, TimeDelta};

use super::Table;
use super::statement::SourceTime;
use crate::db::Connection;
use crate::error::{Error, Result};

impl Table {
    /// Each check asks the database only if the job has the setting that it is about.
    pub(super) fn find_warnings(&self, connection: &mut Connection) -> Result<Vec<String>> {
        let mut warnings = self.overlaps(connection)?;
        warnings.extend(self.hidden_by_policy(connection)?);
        warnings.extend(self.missing_months(connection)?);
        warnings.extend(self.unreadable_created_at(connection)?);
        Ok(warnings)
    }

    /// Tries each statement that has `{{ month }}` for this month, and in its last week for the next.
    fn missing_months(&self, connection: &mut Connection) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        if self.on_result.is_empty() {
            return Ok(warnings);
        }
        let now = self.clock.now(connection)?;
        let next_week = now + TimeDelta::weeks(1);
        let (this_month, next_month) = (SourceTime::new(now), SourceTime::new(next_week));
        for statement in &self.on_result {
            let Some(name) = statement.monthly_name(&this_month) else {
                continue;
            };
            let mut failure_in = |month: &SourceTime| match statement.explain(connection, month) {
                Err(Error::Failed(cause)) => Ok(Some(cause)),
                other => other.map(|()| None),
            };
            match failure_in(&this_month)? {
                // Other kinds of statement may fail only because they cannot be explained.
                Some(cause) if statement.is_plain_write => warnings.push(format!(
                    "`on_result` cannot use this month's `{name}`, so rows that are sent stay held: {cause}. Create it"
                )),
                None if next_week.month() != now.month() => {
                    if let Some((name, cause)) = statement.monthly_name(&next_month).zip(failure_in(&next_month)?) {
                        warnings.push(format!(
                            "`on_result` cannot use next month's `{name}` yet: {cause}. Create it before the month ends"
                        ));
                    }
                }
                _ => {}
            }
        }
        Ok(warnings)
    }

    /// `created_at` does not decide whether a row is sent, but an unreadable one hides how late the row is.
    fn unreadable_created_at(&self, connection: &mut Connection) -> Result<Option<String>> {
        let Some(is_unreadable) = self
            .times
            .created_at
            .as_ref()
            .and_then(|time| time.is_unreadable())
        else {
            return Ok(None);
        };
        let is_found = self.any_row(
            connection,
            self.waiting().push(" AND ").push(&is_unreadable),
        )?;
        Ok(is_found.then(|| {
            "a waiting row's `created_at` is not a time such as 2025-01-15 09:30:00, so its wait is not known. \
             Mend the value, or the setting"
                .to_owned()
        }))
    }
}
