//! Tracks which fire of a schedule is due. Of several that pile up, only the last is served.

use chrono::{DateTime, SecondsFormat, Utc};
use chrono_tz::Tz;

use crate::config::{Misfire, Schedule};
use crate::error::Result;
use crate::repository::{Lease, Parameter, schedule};

pub(crate) struct Fires {
    schedule: Schedule,
    zone: Tz,
    /// Every fire up to this time has been served or skipped.
    served: DateTime<Utc>,
    pub due: Option<DateTime<Utc>>,
}

impl Fires {
    /// Goes on from the last fire that was served. `misfire` says what becomes of a fire that was
    /// missed while no node was master.
    pub fn resume(lease: &Lease, schedule: &Schedule, zone: Tz, misfire: Misfire) -> Result<Self> {
        let now = Utc::now();
        let job = lease.job();
        let stored = schedule::served(lease)?;
        let missed = stored.and_then(|served| schedule.last_between(served, now, zone));
        if let Some(fire) = missed {
            let plan = if misfire == Misfire::Skip {
                "skipping it"
            } else {
                "running it now, once"
            };
            log::warn!(
                "{job}: missed the fire at {}; {plan}",
                fire.with_timezone(&zone)
            );
        }
        let skips_fire = missed.is_some() && misfire == Misfire::Skip;
        let served = match stored {
            Some(served) if !skips_fire => served,
            _ => {
                schedule::set_served(lease, now)?;
                now
            }
        };
        log::info!("{job}: fires next at {}", schedule.upcoming(now, zone));
        let mut fires = Self {
            schedule: schedule.clone(),
            zone,
            served,
            due: None,
        };
        fires.update_due();
        Ok(fires)
    }

    pub fn update_due(&mut self) {
        self.due = self
            .schedule
            .last_between(self.served, Utc::now(), self.zone);
    }

    /// Returns the fire that is due, and counts it as served.
    pub fn take_due(&mut self) -> Option<DateTime<Utc>> {
        self.served = self.due.take()?;
        Some(self.served)
    }
}

/// Returns the parameter that names a fire by its time, so that the fire has one instance however
/// many nodes see it.
pub(crate) fn parameter(fire: DateTime<Utc>) -> Result<Parameter> {
    Parameter::new(
        "scheduled_at",
        &fire.to_rfc3339_opts(SecondsFormat::Secs, true),
        "string",
    )
}
