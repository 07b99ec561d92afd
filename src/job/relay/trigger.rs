//! When a job takes on new rows: by polling, at the fires of a schedule, in one pass, or from its results.

use std::time::Instant;

use chrono::{DateTime, Utc};

use super::replay::ReplayBacklog;
use crate::error::Result;
use crate::job::fires;
use crate::job::fires::Fires;
use crate::job::launch::Launch;
use crate::message::{Key, Message};
use crate::relay::{ReadRequest, Reader, Relay};
use crate::repository::{Lease, Origin, Parameters, instance, schedule};

pub(crate) enum Trigger {
    /// Nothing new is taken on.
    Done,
    /// Through the backlog, up to the last key that was waiting when the pass began.
    Pass {
        through: Option<Key>,
    },
    Poll {
        at: Instant,
    },
    Schedule(Box<Fires>),
    Instance(Box<Launch>),
    Replay(Box<ReplayBacklog>),
}

pub(crate) enum Found {
    /// An instance to run, with its messages if a poll found them.
    Work(Launch, Option<Vec<Message>>),
    Nothing,
    QueueFull,
}

impl Trigger {
    /// A daemon's trigger.
    pub fn standing(relay: &Relay, lease: &Lease) -> Result<Self> {
        let settings = &relay.settings;
        let Some(schedule) = &settings.schedule else {
            return Ok(Self::Poll { at: Instant::now() });
        };
        Ok(Self::Schedule(
            Fires::resume(lease, schedule, settings.timezone.get(), settings.misfire)?.into(),
        ))
    }

    /// Rows may have arrived, or a fire's time has come.
    pub fn ring(&mut self) {
        match self {
            Self::Poll { at } => *at = Instant::now(),
            Self::Schedule(fires) => fires.look_at_the_clock(),
            _ => {}
        }
    }

    /// When it next wants to look for work, if it knows.
    pub fn due_at(&self, now: Instant) -> Option<Instant> {
        match self {
            Self::Done => None,
            Self::Schedule(fires) => fires.due.map(|_| now),
            Self::Poll { at } => Some(*at),
            Self::Replay(replaying) if replaying.is_exhausted() => None,
            _ => Some(now),
        }
    }

    pub fn look(
        &mut self,
        relay: &Relay,
        lease: &Lease,
        reader: &Reader,
        want: ReadRequest<'_>,
    ) -> Result<Found> {
        let poll = match self {
            Self::Done => return Ok(Found::Nothing),
            Self::Instance(_) => {
                let Self::Instance(launch) = std::mem::replace(self, Self::Done) else {
                    unreachable!()
                };
                // A cancel may have run it since.
                let launch = if launch.instance.is_new {
                    *launch
                } else {
                    Launch::named(lease, launch.parameters, launch.instance.origin)?
                };
                return Ok(Found::Work(launch, None));
            }
            Self::Schedule(fires) => {
                return fires
                    .take_due()
                    .map_or(Ok(Found::Nothing), |fire| launch_fire(lease, fire));
            }
            Self::Replay(replaying) => {
                return cycle(
                    lease,
                    Origin::Replay,
                    replaying.take(&relay.settings, lease, want.room)?,
                );
            }
            Self::Poll { at } => {
                let started = Instant::now();
                let Some(poll) = reader.poll(relay, lease, want)? else {
                    return Ok(Found::QueueFull);
                };
                *at = if poll.more {
                    started
                } else {
                    started + relay.settings.poll_interval
                };
                poll
            }
            Self::Pass { through } => {
                if through.is_none() {
                    *through = relay.source.last_key()?;
                }
                let Some(poll) = reader.poll(
                    relay,
                    lease,
                    ReadRequest {
                        through: through.as_ref(),
                        ..want
                    },
                )?
                else {
                    return Ok(Found::QueueFull);
                };
                if !poll.more {
                    *self = Self::Done;
                }
                poll
            }
        };
        cycle(
            lease,
            if want.urgent == Some(true) {
                Origin::Urgent
            } else {
                Origin::Poll
            },
            poll.messages,
        )
    }
}

fn cycle(lease: &Lease, origin: Origin, messages: Vec<Message>) -> Result<Found> {
    Ok(if messages.is_empty() {
        Found::Nothing
    } else {
        Found::Work(Launch::cycle(lease, origin)?, Some(messages))
    })
}

fn launch_fire(lease: &Lease, fire: DateTime<Utc>) -> Result<Found> {
    let parameters = Parameters::new([fires::parameter(fire)?])?;
    if instance::find(lease.repository(), lease.job(), &parameters)?.is_some() {
        schedule::set_served(lease, fire)?;
        return Ok(Found::Nothing);
    }
    Ok(Found::Work(
        Launch {
            fire: Some(fire),
            ..Launch::named(lease, parameters, Origin::Schedule)?
        },
        None,
    ))
}
