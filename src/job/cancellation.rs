//! `cancel` and `abandon`, as a relay's master carries them out.
//!
//! It starts while no cycle runs: with the queue, and then the urgent rows of the table. Urgent
//! messages flow again from there, while the other rows are cancelled a page at a time.

use std::collections::HashSet;

use super::engine::{self, Ended};
use super::launch::Launch;
use crate::error::Result;
use crate::message::{Key, Message};
use crate::repository::{BatchStatus, Lease, OpenInstance, Origin};
use crate::source::{Narrowing, Source};
use crate::step::{self, Cancel, Cycle, Order, Reader, Relay, Waiting};

pub(super) struct Cancellation<'a> {
    relay: &'a Relay,
    lease: &'a Lease,
    reader: &'a Reader,
    order: Option<&'a Order>,
    /// The pages that are left.
    rest: Option<Waiting>,
    /// Rows that have their outcome, and could not be removed.
    stuck: HashSet<Key>,
    pub ended: usize,
}

impl<'a> Cancellation<'a> {
    pub fn new(relay: &'a Relay, lease: &'a Lease, reader: &'a Reader, order: Option<&'a Order>) -> Self {
        Self { relay, lease, reader, order, rest: None, stuck: HashSet::new(), ended: 0 }
    }

    /// Cancels all that the instance of this execution has not sent, and closes it.
    pub fn abandon(&mut self, execution_id: i64) -> Result<()> {
        let open = self.lease.repository().open_instance_of(self.lease.job(), execution_id)?;
        let Ended { mut execution, error } = self.clear(&open, None)?;
        error.map_or(Ok(()), Err)?;
        execution.run.status = BatchStatus::Abandoned;
        self.lease.record(&open.instance, &mut execution, Default::default(), Default::default())
    }

    /// Deals with the queue and the urgent rows.
    pub fn begin(&mut self, condition: &str) -> Result<()> {
        let narrowed = self.relay.narrowed(&Narrowing::Where(condition))?;
        let (repository, last_key) = (self.lease.repository(), narrowed.source.last_key()?);
        for open in repository.open_instances(self.lease.job())? {
            let Ended { execution, error } = self.clear(&open, Some(&*narrowed.source))?;
            let was_cancelled = execution
                .steps
                .iter()
                .all(|step| step.name != "cancel" || step.run.status != BatchStatus::Failed);
            match error {
                Some(error) if !was_cancelled || self.relay.patience.stop.is_requested() => {
                    return Err(error);
                }
                Some(error) if !error.is_stop() => self.note_stuck(open.instance.id)?,
                _ => {}
            }
        }
        if last_key.is_some() {
            if narrowed.source.has_urgent() {
                Waiting::new(narrowed.clone(), Some(true), last_key.clone())
                    .try_for_each(|page| self.cancel(page?))?;
            }
            self.rest = Some(Waiting::new(narrowed, Some(false), last_key));
        }
        Ok(())
    }

    /// Cancels another page. False if there is none.
    pub fn go_on(&mut self) -> Result<bool> {
        self.rest
            .as_mut()
            .and_then(Iterator::next)
            .map_or(Ok(false), |page| self.cancel(page?).map(|()| true))
    }

    fn clear(&mut self, open: &OpenInstance, among: Option<&dyn Source>) -> Result<Ended> {
        let launch = Launch::restart(self.lease.repository(), open.instance.clone())?;
        let ended = self.execute(&launch, None, among, among.is_some() && !open.has_read)?;
        if let Some(order) = self.order {
            order.forget(open.instance.id);
            if ended.error.is_some() && !open.has_dispatched {
                order.expect(&open.instance, open.has_read);
            }
        }
        Ok(ended)
    }

    fn cancel(&mut self, mut page: Vec<Message>) -> Result<()> {
        page.retain(|message| !self.stuck.contains(&message.row.key));
        if page.is_empty() {
            return Ok(());
        }
        let ended = self.execute(&Launch::cycle(self.lease, Origin::Poll)?, Some(page), None, false)?;
        ended.error.map_or(Ok(()), |error| {
            self.reader.reload();
            Err(error)
        })
    }

    fn execute(
        &mut self,
        launch: &Launch,
        page: Option<Vec<Message>>,
        among: Option<&dyn Source>,
        has_unread: bool,
    ) -> Result<Ended> {
        let cancel = Cancel { among, has_unread, reason: "an operator cancelled it" };
        let mut cycle =
            Cycle::new(self.relay, self.lease, self.reader, launch.instance.id, launch.instance.origin);
        (cycle.is_restart, cycle.polled) = (page.is_none(), page);
        // An instance that was there before reads no further.
        let steps = &step::cancel_steps(&cancel)[usize::from(cycle.is_restart)..];
        let ended = engine::execute(self.lease, launch, steps, &mut cycle)?;
        self.ended += cycle.tally.outcomes.values().sum::<u64>() as usize;
        Ok(ended)
    }

    fn note_stuck(&mut self, instance_id: i64) -> Result<()> {
        for number in self.lease.repository().chunk_numbers(instance_id)? {
            let Some(chunk) = self.lease.repository().load_chunk(instance_id, number)? else { continue };
            self.stuck.extend(chunk.holders(false).map(|message| message.row.key.clone()));
        }
        Ok(())
    }
}
