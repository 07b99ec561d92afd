//! Plans the cycles that carry out a `cancel` or an `abandon`, one after another.
//!
//! A cancel goes through the open instances, and then through the table's urgent rows. No other
//! cycle runs until then. After that urgent messages flow again, while the other rows are cancelled
//! a page at a time.

use std::collections::VecDeque;

use super::cycles::CyclePlan;
use super::execute::{Executed, Purpose};
use crate::error::{Error, Result};
use crate::job::launch::Launch;
use crate::message::{Key, Priority};
use crate::relay::{ReadLimit, ReadRequest, Relay, RelayContext};
use crate::repository::{
    BatchStatus, Instance, OpenInstance, Origin, Retry, Writes, instance, record,
};
use crate::source::Narrowing;
use crate::step::CancelStep;

#[derive(Default)]
pub(super) struct Cancellation {
    /// The open instances that have not had their cycle yet.
    instances: VecDeque<OpenInstance>,
    /// An abandon has none: it cancels all that its instances have, and nothing in the table.
    matching: Option<MatchingRows>,
    /// The instance of the cycle that is running.
    current: Option<Instance>,
    /// The number of messages that the command has ended.
    pub cancelled: usize,
    /// Why some of their rows could not be removed.
    pub removal_error: Option<Error>,
    /// Why the rest cannot be cancelled.
    failure: Option<Error>,
}

/// The rows of the table that a cancel is for, and how far it has come.
struct MatchingRows {
    relay: Relay,
    /// Rows that are inserted later are not cancelled.
    last_key: Key,
    /// The rows that are read next. It is `None` when all have been.
    priority: Option<Priority>,
    after: Option<Key>,
}

impl Cancellation {
    /// Cancels all that these instances have not sent, and closes them.
    pub fn abandon(instances: Vec<OpenInstance>) -> Self {
        Self {
            instances: instances.into(),
            ..Self::default()
        }
    }

    /// Cancels the messages and rows for which the SQL `condition` holds.
    pub fn of_condition(context: &RelayContext<'_>, condition: &str) -> Result<Self> {
        let relay = context.relay.narrowed(&Narrowing::Where(condition))?;
        let Some(last_key) = relay.source.last_key()? else {
            return Ok(Self::default());
        };
        let first = if relay.source.has_urgent() {
            Priority::Urgent
        } else {
            Priority::Normal
        };
        let open = instance::all_open(context.lease.repository(), context.lease.job())?;
        Ok(Self {
            matching: Some(MatchingRows {
                relay,
                last_key,
                priority: Some(first),
                after: None,
            }),
            ..Self::abandon(open)
        })
    }

    /// Returns whether urgent messages may flow again. Ask this only between its cycles.
    pub fn is_past_urgent(&self) -> bool {
        let is_past = |rows: &MatchingRows| rows.priority != Some(Priority::Urgent);
        self.instances.is_empty() && self.matching.as_ref().is_some_and(is_past)
    }

    /// Returns `None` when all is cancelled.
    pub fn next_cycle(
        &mut self,
        context: &RelayContext<'_>,
        has_too_many_stuck_rows: bool,
    ) -> Result<Option<CyclePlan>> {
        if let Some(failure) = self.failure.take() {
            return Err(failure);
        }
        if let Some(open) = self.instances.front() {
            let cancel = CancelStep {
                matching: self.matching.as_ref().map(|rows| rows.relay.source.clone()),
                has_unread: self.matching.is_some() && !open.has_read,
            };
            let launch = Launch::restart(context.lease.repository(), open.instance.clone())?;
            self.current = Some(open.instance.clone());
            return Ok(Some(CyclePlan {
                purpose: Purpose::Cancel(cancel),
                ..CyclePlan::of_launch(launch)
            }));
        }
        if has_too_many_stuck_rows && let Some(error) = &self.removal_error {
            return Err(error.clone());
        }
        match &mut self.matching {
            Some(rows) => rows.next_cycle(context),
            None => Ok(None),
        }
    }

    /// An error means that the master cannot go on.
    pub fn note_ended(&mut self, context: &RelayContext<'_>, executed: Executed) -> Result<()> {
        let Executed {
            mut execution,
            error,
        } = executed;
        let error = error.map(Error::without_waiting_for_locks);
        context.reader.lock().set_cancelling(0);
        let step = execution.steps.iter().find(|step| step.name == "cancel");
        self.cancelled += step.map_or(0, |step| step.counters.read);
        let earlier_instance = self.current.take();
        let has_cancelled = step.is_none_or(|step| step.run.status != BatchStatus::Failed);
        if let Some(error) = &error
            && (self.matching.is_none() || !has_cancelled)
        {
            self.failure = Some(error.clone());
            return Ok(());
        }
        match earlier_instance {
            // Rows that cannot be removed do not keep the others from being cancelled.
            None => self.removal_error = error.or(self.removal_error.take()),
            Some(instance) => {
                self.instances.pop_front();
                if self.matching.is_none() {
                    execution.run.status = BatchStatus::Abandoned;
                    let (retry, writes) = (Retry::default(), Writes::default());
                    record::execution(context.lease, &instance, &mut execution, retry, writes)?;
                }
            }
        }
        Ok(())
    }
}

impl MatchingRows {
    fn next_cycle(&mut self, context: &RelayContext<'_>) -> Result<Option<CyclePlan>> {
        let mut reader = context.reader.lock();
        while let Some(priority) = self.priority {
            if self.after.is_none() {
                reader.load_keys_of_ended_rows(context.lease)?;
            }
            let request = ReadRequest {
                through: Some(&self.last_key),
                ignores_window: true,
                ..ReadRequest::new(ReadLimit::CYCLE, Some(priority))
            };
            let page = reader.read(&self.relay, self.after.take(), request)?;
            reader.set_cancelling(page.messages.len());
            self.after = page.more_after;
            if self.after.is_none() {
                self.priority = (priority == Priority::Urgent).then_some(Priority::Normal);
            }
            if let Some(plan) = CyclePlan::of_messages(context, Origin::Poll, page.messages)? {
                let cancel = CancelStep {
                    matching: None,
                    has_unread: false,
                };
                return Ok(Some(CyclePlan {
                    purpose: Purpose::Cancel(cancel),
                    ..plan
                }));
            }
        }
        Ok(None)
    }
}
