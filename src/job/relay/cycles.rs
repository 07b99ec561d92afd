//! The cycles that a master has running. Every cycle starts here, whatever it is for.

use std::collections::HashMap;
use std::sync::mpsc::Sender;
use std::thread;
use std::thread::Scope;

use super::execute;
use super::execute::{CycleReport, Purpose};
use super::inbox::MasterEvent;
use crate::error::Result;
use crate::job::launch::Launch;
use crate::message::{Message, Priority};
use crate::relay::{Cycle, ReadLimit, RelayContext};
use crate::repository::Origin;
use crate::step::MOST_STUCK_ROWS;

const MOST_CYCLES: usize = 64;
/// This many of those are only for urgent rows.
const KEPT_FOR_URGENT: usize = 8;
/// This is for the payloads of all running cycles together.
const MOST_BYTES: usize = 32 << 20;

/// A cycle that is to start.
pub(super) struct CyclePlan {
    pub launch: Launch,
    /// With `None`, the cycle has its messages in the queue already, or reads the whole table.
    pub messages: Option<Vec<Message>>,
    pub purpose: Purpose,
}

impl CyclePlan {
    /// Plans a new or earlier instance that finds its messages by itself.
    pub fn of_launch(launch: Launch) -> Self {
        Self {
            launch,
            messages: None,
            purpose: Purpose::Send,
        }
    }

    /// Plans a new instance for `messages`, unless there are none.
    pub fn of_messages(
        context: &RelayContext<'_>,
        origin: Origin,
        messages: Vec<Message>,
    ) -> Result<Option<Self>> {
        if messages.is_empty() {
            return Ok(None);
        }
        match Launch::cycle(context.lease, origin) {
            Ok(launch) => Ok(Some(Self {
                messages: Some(messages),
                ..Self::of_launch(launch)
            })),
            Err(error) => {
                // No cycle will ever settle these rows.
                context.held_keys.release(&messages);
                Err(error)
            }
        }
    }
}

/// What came of a look for new messages.
pub(super) enum NewWork {
    Cycle(Box<CyclePlan>),
    Nothing,
    QueueFull,
}

impl From<Option<CyclePlan>> for NewWork {
    fn from(plan: Option<CyclePlan>) -> Self {
        plan.map_or(Self::Nothing, |plan| Self::Cycle(Box::new(plan)))
    }
}

pub(super) struct RunningCycle {
    pub origin: Origin,
    pub is_restart: bool,
    pub is_cancel: bool,
    reads_whole_table: bool,
    bytes: usize,
}

pub(super) struct RunningCycles<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    context: &'env RelayContext<'env>,
    events: Sender<MasterEvent>,
    by_instance: HashMap<i64, RunningCycle>,
    /// For each instance whose last execution could not remove some rows, this has how many.
    stuck_rows: HashMap<i64, usize>,
}

impl<'scope, 'env> RunningCycles<'scope, 'env> {
    pub fn new(
        scope: &'scope Scope<'scope, 'env>,
        context: &'env RelayContext<'env>,
        events: Sender<MasterEvent>,
    ) -> Self {
        Self {
            scope,
            context,
            events,
            by_instance: HashMap::new(),
            stuck_rows: HashMap::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_instance.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &RunningCycle> {
        self.by_instance.values()
    }

    pub fn has_too_many_stuck_rows(&self) -> bool {
        self.stuck_rows.values().sum::<usize>() >= MOST_STUCK_ROWS
    }

    /// Returns whether new rows may be read. Urgent ones may use the last part of each limit.
    pub fn has_room(&self, priority: Priority) -> bool {
        let cycle_bytes = ReadLimit::CYCLE.bytes;
        let (most_cycles, most_bytes) = match priority {
            Priority::Urgent => (MOST_CYCLES, MOST_BYTES),
            Priority::Normal => (MOST_CYCLES - KEPT_FOR_URGENT, MOST_BYTES - cycle_bytes),
        };
        let bytes: usize = self.iter().map(|cycle| cycle.bytes).sum();
        self.by_instance.len() < most_cycles
            && bytes + cycle_bytes <= most_bytes
            && !self.iter().any(|cycle| cycle.reads_whole_table)
            && !self.has_too_many_stuck_rows()
    }

    /// The cycle's thread sends [`MasterEvent::CycleEnded`] when it is done.
    pub fn start(&mut self, plan: CyclePlan) -> Result<()> {
        let CyclePlan {
            launch,
            messages,
            purpose,
        } = plan;
        let relay = self.context.relay;
        let instance = launch.instance.clone();
        let running = RunningCycle {
            origin: instance.origin,
            is_restart: !instance.is_new,
            is_cancel: matches!(purpose, Purpose::Cancel(_)),
            reads_whole_table: instance.is_new && messages.is_none(),
            bytes: messages.iter().flatten().map(Message::size).sum(),
        };
        if instance.is_new
            && let Some(order) = &self.context.order
        {
            order.register(instance.id, instance.origin, messages.is_some());
        }

        let mut cycle = Cycle::new(self.context, instance.id, instance.origin);
        cycle.is_restart = running.is_restart;
        if !running.is_cancel {
            cycle.reservations = relay.reserve(messages.as_deref(), cycle.priority());
        }
        if running.is_restart && relay.outage_policy.waits_forever && relay.router.is_any_failing()
        {
            cycle.expect_outage();
        }
        cycle.polled = messages;

        let events = self.events.clone();
        thread::Builder::new()
            .name("cycle".to_owned())
            .spawn_scoped(self.scope, move || {
                let report = execute::run_cycle(cycle, &launch, &purpose);
                events
                    .send(MasterEvent::CycleEnded(Box::new(report)))
                    .expect("the inbox outlives every cycle");
            })?;
        self.by_instance.insert(instance.id, running);
        Ok(())
    }

    pub fn note_ended(&mut self, report: &CycleReport) -> RunningCycle {
        match report.counts.stuck {
            0 => self.stuck_rows.remove(&report.instance_id),
            rows => self.stuck_rows.insert(report.instance_id, rows),
        };
        self.by_instance
            .remove(&report.instance_id)
            .expect("each cycle reports once")
    }
}
