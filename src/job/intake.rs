//! When a job takes on new rows: by polling, at the fires of a schedule, or in one pass.

use std::time::Instant;

use chrono::{DateTime, SecondsFormat, Utc};

use super::launch::Launch;
use crate::config::{Misfire, Schedule};
use crate::error::Result;
use crate::message::{Key, Message};
use crate::repository::{Lease, Origin, Parameter, Parameters};
use crate::step::{Reader, Relay, Want};

pub(super) enum Trigger {
    /// Nothing new is taken on.
    Done,
    /// Through the backlog, up to the last key that was waiting when the pass began.
    Pass {
        through: Option<Key>,
    },
    Poll {
        at: Instant,
    },
    Schedule {
        schedule: Box<Schedule>,
        served: DateTime<Utc>,
        due: Option<DateTime<Utc>>,
    },
    Instance(Box<Launch>),
}

pub(super) enum Found {
    /// An instance to run, with its messages if a poll found them.
    Work(Launch, Option<Vec<Message>>),
    Nothing,
    QueueFull,
}

impl Trigger {
    /// A daemon's trigger. It deals with a fire that was missed while no node was master.
    pub fn standing(relay: &Relay, lease: &Lease) -> Result<Self> {
        let settings = &relay.settings;
        let Some(schedule) = &settings.schedule else { return Ok(Self::Poll { at: Instant::now() }) };
        let (now, zone, job) = (Utc::now(), settings.timezone.get(), lease.job());
        let stored = lease.schedule_served()?;
        let missed = stored.and_then(|served| schedule.last_between(served, now, zone));
        let served = match (missed, settings.misfire) {
            (Some(fire), Misfire::Once) => {
                log::warn!("{job}: missed the fire at {}; running it now, once", fire.with_timezone(&zone));
                stored
            }
            (Some(fire), Misfire::Skip) => {
                log::warn!("{job}: missed the fire at {}; skipping it", fire.with_timezone(&zone));
                None
            }
            (None, _) => stored,
        };
        if served.is_none() {
            lease.set_schedule_served(now)?;
        }
        let next = std::iter::successors(Some(now), |time| schedule.next_after(*time, zone)).skip(1).take(3);
        let next: Vec<_> = next.map(|fire| fire.with_timezone(&zone).to_string()).collect();
        log::info!("{job}: fires next at {}", next.join(", "));
        let mut trigger =
            Self::Schedule { schedule: schedule.clone().into(), served: served.unwrap_or(now), due: None };
        trigger.ring(relay);
        Ok(trigger)
    }

    /// Rows may have arrived, or a fire's time has come. Fires that pile up become one.
    pub fn ring(&mut self, relay: &Relay) {
        match self {
            Self::Poll { at } => *at = Instant::now(),
            Self::Schedule { schedule, served, due } => {
                *due = schedule.last_between(*served, Utc::now(), relay.settings.timezone.get());
            }
            _ => {}
        }
    }

    /// When it next wants to look for work, if it knows.
    pub fn due_at(&self, now: Instant) -> Option<Instant> {
        match self {
            Self::Done | Self::Schedule { due: None, .. } => None,
            Self::Poll { at } => Some(*at),
            _ => Some(now),
        }
    }

    pub fn look(&mut self, relay: &Relay, lease: &Lease, reader: &Reader, want: Want<'_>) -> Result<Found> {
        let poll = match self {
            Self::Done => return Ok(Found::Nothing),
            Self::Instance(_) => {
                let Self::Instance(launch) = std::mem::replace(self, Self::Done) else { unreachable!() };
                return Ok(Found::Work(*launch, None));
            }
            Self::Schedule { served, due, .. } => {
                let Some(fire) = due.take() else { return Ok(Found::Nothing) };
                *served = fire;
                return launch_fire(lease, fire);
            }
            Self::Poll { at } => {
                let started = Instant::now();
                let Some(poll) = reader.poll(relay, lease, want)? else { return Ok(Found::QueueFull) };
                *at = if poll.more { started } else { started + relay.settings.poll_interval };
                poll
            }
            Self::Pass { through } => {
                if through.is_none() {
                    *through = relay.source.last_key()?;
                }
                let Some(poll) = reader.poll(relay, lease, Want { through: through.as_ref(), ..want })?
                else {
                    return Ok(Found::QueueFull);
                };
                if !poll.more {
                    *self = Self::Done;
                }
                poll
            }
        };
        Ok(match poll.messages.is_empty() {
            true => Found::Nothing,
            false => Found::Work(Launch::cycle(lease)?, Some(poll.messages)),
        })
    }
}

/// A fire is keyed by its time, so it has one instance however many nodes see it.
fn launch_fire(lease: &Lease, fire: DateTime<Utc>) -> Result<Found> {
    let time = fire.to_rfc3339_opts(SecondsFormat::Secs, true);
    let parameters = Parameters::new([Parameter::new("scheduled_at", &time, "string")?])?;
    if lease.repository().find_instance(lease.job(), &parameters)?.is_some() {
        lease.set_schedule_served(fire)?;
        return Ok(Found::Nothing);
    }
    Ok(Found::Work(Launch { fire: Some(fire), ..Launch::named(lease, parameters, Origin::Schedule)? }, None))
}
