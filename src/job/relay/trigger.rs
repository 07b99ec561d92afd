//! When a master takes on new messages, and which.

use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};

use super::backpressure::Capacity;
use super::cycles::{CyclePlan, NewWork};
use super::mode::RunMode;
use super::poller::Poller;
use super::replay::ReplayBacklog;
use crate::error::Result;
use crate::job::fires;
use crate::job::fires::Fires;
use crate::job::launch::Launch;
use crate::message::{Key, Priority};
use crate::relay::{ReadLimit, RelayContext};
use crate::repository::{Origin, Parameters, instance, schedule};

pub(super) enum Trigger {
    /// Nothing new is taken on.
    Done,
    /// A one-shot command goes through the backlog once, up to the last key that was waiting when
    /// it began.
    Pass {
        poller: Box<Poller>,
        through: Option<Key>,
        /// Whether another pass follows, for rows whose keys were held during this one.
        again: bool,
    },
    /// The next pass begins once no cycle is running, so that as few keys as possible are held.
    BetweenPasses,
    Poll(Box<Poller>),
    Schedule(Box<Fires>),
    Instance(Parameters),
    Replay(Box<ReplayBacklog>),
}

impl Trigger {
    /// Returns the trigger for the rows that are not urgent.
    pub fn of_mode(mode: &RunMode, context: &RelayContext<'_>) -> Result<Self> {
        let settings = &context.relay.settings;
        Ok(match (mode, &settings.schedule) {
            (RunMode::Serve, None) => Self::poll(Priority::Normal, settings.poll_interval),
            (RunMode::Serve, Some(schedule)) => {
                let zone = settings.timezone.get();
                let fires = Fires::resume(context.lease, schedule, zone, settings.misfire)?;
                Self::Schedule(Box::new(fires))
            }
            (RunMode::Drain | RunMode::Sample { .. }, _) => Self::first_pass(),
            (RunMode::Instance(parameters), _) => Self::Instance(parameters.clone()),
            (RunMode::RestartFailed | RunMode::CommandsOnly, _) => Self::Done,
        })
    }

    pub fn poll(priority: Priority, interval: Duration) -> Self {
        Self::Poll(Box::new(Poller::new(priority, Some(interval))))
    }

    pub fn first_pass() -> Self {
        Self::Pass {
            poller: Box::new(Poller::new(Priority::Normal, None)),
            through: None,
            again: false,
        }
    }

    pub fn polls(&self) -> bool {
        matches!(self, Self::Pass { .. } | Self::Poll(_))
    }

    /// Has a one-shot command go through the table once more. A daemon does so anyway.
    pub fn add_pass(&mut self) {
        match self {
            Self::Pass { again, .. } => *again = true,
            Self::Done => *self = Self::BetweenPasses,
            _ => {}
        }
    }

    /// Notes that rows may have arrived, or that the time of a fire has come.
    pub fn wake(&mut self) {
        match self {
            Self::Poll(poller) => poller.wake(),
            Self::Schedule(fires) => fires.update_due(),
            _ => {}
        }
    }

    /// Returns when to look for work next, if that is known.
    pub fn due_at(&self, now: Instant) -> Option<Instant> {
        match self {
            Self::Poll(poller) | Self::Pass { poller, .. } => poller.due_at(now),
            Self::Instance(_) => Some(now),
            Self::Schedule(fires) if fires.due.is_some() => Some(now),
            Self::Replay(backlog) if !backlog.is_exhausted() => Some(now),
            Self::Schedule(_) | Self::Replay(_) | Self::BetweenPasses | Self::Done => None,
        }
    }

    pub fn look(&mut self, context: &RelayContext<'_>, capacity: &Capacity) -> Result<NewWork> {
        let RelayContext { relay, lease, .. } = *context;
        match self {
            Self::Done | Self::BetweenPasses => Ok(NewWork::Nothing),
            Self::Instance(parameters) => {
                let launch = Launch::named(lease, parameters.clone(), Origin::User)?;
                *self = Self::Done;
                Ok(Some(CyclePlan::of_launch(launch)).into())
            }
            Self::Schedule(fires) => match fires.take_due() {
                Some(fire) => Ok(plan_fire(context, fire)?.into()),
                None => Ok(NewWork::Nothing),
            },
            Self::Replay(backlog) => {
                let routes = Vec::from_iter(0..relay.router.routes.len());
                let limit = ReadLimit::CYCLE.with_rows(capacity.rows_for(&routes));
                let messages = backlog.take(&relay.settings, lease, limit)?;
                Ok(CyclePlan::of_messages(context, Origin::Replay, messages)?.into())
            }
            Self::Poll(poller) => poller.poll(context, capacity, None),
            Self::Pass {
                poller,
                through,
                again,
            } => {
                if through.is_none() {
                    *through = relay.source.last_key()?;
                }
                let work = poller.poll(context, capacity, through.as_ref())?;
                if poller.due_at(Instant::now()).is_none() {
                    *self = if *again {
                        Self::BetweenPasses
                    } else {
                        Self::Done
                    };
                }
                Ok(work)
            }
        }
    }
}

/// A fire whose instance exists has been served, perhaps by an earlier master.
fn plan_fire(context: &RelayContext<'_>, fire: DateTime<Utc>) -> Result<Option<CyclePlan>> {
    let lease = context.lease;
    let parameters = Parameters::new([fires::parameter(fire)?])?;
    if instance::find(lease.repository(), lease.job(), &parameters)?.is_some() {
        schedule::set_served(lease, fire)?;
        return Ok(None);
    }
    Ok(Some(CyclePlan::of_launch(Launch {
        fire: Some(fire),
        ..Launch::named(lease, parameters, Origin::Schedule)?
    })))
}
