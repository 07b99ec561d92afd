//! Which fire of a schedule is due. Fires that pile up become one.

use chrono::{DateTime, SecondsFormat, Utc};
use chrono_tz::Tz;

use crate::config::{Misfire, Schedule};
use crate::error::Result;
use crate::repository::{Lease, Parameter, schedule};

pub(crate) struct Fires {
    schedule: Schedule,
    zone: Tz,
    served: DateTime<Utc>,
    pub due: Option<DateTime<Utc>>,
}

impl Fires {
    /// Deals with a fire that was missed while no node was master.
    pub fn resume(lease: &Lease, schedule: &Schedule, zone: Tz, misfire: Misfire) -> Result<Self> {
        let (now, job, stored) = (Utc::now(), lease.job(), schedule::served(lease)?);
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
        let served = stored.filter(|_| missed.is_none() || misfire == Misfire::Once);
        if served.is_none() {
            schedule::set_served(lease, now)?;
        }
        log::info!("{job}: fires next at {}", schedule.upcoming(now, zone));
        let mut fires = Self {
            schedule: schedule.clone(),
            zone,
            served: served.unwrap_or(now),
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

    pub fn take_due(&mut self) -> Option<DateTime<Utc>> {
        self.served = self.due.take()?;
        Some(self.served)
    }
}

/// A fire is keyed by its time, so it has one instance however many nodes see it.
pub(crate) fn parameter(fire: DateTime<Utc>) -> Result<Parameter> {
    Parameter::new(
        "scheduled_at",
        &fire.to_rfc3339_opts(SecondsFormat::Secs, true),
        "string",
    )
}
