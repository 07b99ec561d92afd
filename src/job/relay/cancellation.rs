//! `cancel` and `abandon`, as a relay's master carries them out.
//!
//! It starts while no cycle runs: with the queue, and then the urgent rows of the table. Urgent
//! messages flow again from there, while the other rows are cancelled a page at a time.

use std::collections::HashSet;

use crate::error::{Error, Result};
use crate::job::execute;
use crate::job::execute::Executed;
use crate::job::launch::Launch;
use crate::message::{Key, Message};
use crate::relay::{Cycle, Order, Reader, Relay, Waiting};
use crate::repository::{BatchStatus, Lease, OpenInstance, Origin, chunk, instance, record};
use crate::source::{Narrowing, Source};
use crate::step;
use crate::step::{Cancel, CycleStep, MOST_STUCK_ROWS};

pub(crate) struct Cancellation<'a> {
    relay: &'a Relay,
    lease: &'a Lease,
    reader: &'a Reader,
    order: Option<&'a Order>,
    /// The pages that are left, once the queue and the urgent rows are done.
    rest: Option<Waiting>,
    /// The rows of cycles that could not be settled. Each has its outcome, and is not read again.
    held: HashSet<Key>,
    /// Why some of the rows that it cancelled are among those.
    pub leftover: Option<Error>,
    pub ended: usize,
}

impl<'a> Cancellation<'a> {
    pub fn new(
        relay: &'a Relay,
        lease: &'a Lease,
        reader: &'a Reader,
        order: Option<&'a Order>,
    ) -> Self {
        Self {
            relay,
            lease,
            reader,
            order,
            rest: None,
            held: HashSet::new(),
            leftover: None,
            ended: 0,
        }
    }

    /// Cancels all that an instance has not sent, and closes it.
    pub fn abandon(&mut self, open: &OpenInstance) -> Result<()> {
        let Executed {
            mut execution,
            error,
        } = self.clear(open, None)?;
        error.map_or(Ok(()), Err)?;
        execution.run.status = BatchStatus::Abandoned;
        record::execution(
            self.lease,
            &open.instance,
            &mut execution,
            Default::default(),
            Default::default(),
        )
    }

    /// Deals with the queue and the urgent rows.
    pub fn begin(&mut self, condition: &str) -> Result<()> {
        let narrowed = self.relay.narrowed(&Narrowing::Where(condition))?;
        let Some(last_key) = narrowed.source.last_key()? else {
            return Ok(());
        };
        for open in instance::all_open(self.lease.repository(), self.lease.job())? {
            let ended = self.clear(&open, Some(&*narrowed.source))?;
            self.get_over(ended)?;
        }
        if narrowed.source.has_urgent() {
            Waiting::new(narrowed.clone(), Some(true), Some(last_key.clone()))
                .try_for_each(|page| self.cancel(page?))?;
        }
        self.rest = Some(Waiting::new(narrowed, Some(false), Some(last_key)));
        Ok(())
    }

    pub fn is_past_urgent(&self) -> bool {
        self.rest.is_some()
    }

    /// Cancels another page. False if there is none.
    pub fn go_on(&mut self) -> Result<bool> {
        self.rest
            .as_mut()
            .and_then(Iterator::next)
            .map_or(Ok(false), |page| self.cancel(page?).map(|()| true))
    }

    fn clear(&mut self, open: &OpenInstance, among: Option<&dyn Source>) -> Result<Executed> {
        let launch = Launch::restart(self.lease.repository(), open.instance.clone())?;
        let cancel = Cancel {
            among,
            has_unread: among.is_some() && !open.has_read,
        };
        let mut cycle = Cycle::new(
            self.relay,
            self.lease,
            self.reader,
            open.instance.id,
            open.instance.origin,
        );
        cycle.is_restart = true;
        let [_read, steps @ ..] = step::cancel_steps(&cancel);
        let ended = self.execute(&launch, &steps, cycle)?;
        if let Some(order) = self.order {
            order.forget(open.instance.id);
            if ended.error.is_some() && !open.has_dispatched {
                order.expect(&open.instance, open.has_read);
            }
        }
        Ok(ended)
    }

    fn cancel(&mut self, mut page: Vec<Message>) -> Result<()> {
        page.retain(|message| !self.held.contains(&message.row.key));
        if page.is_empty() {
            return Ok(());
        }
        // The job's reader never held these keys, and would only pile them up.
        let (launch, reader) = (Launch::cycle(self.lease, Origin::Poll)?, Reader::default());
        let mut cycle = Cycle::new(
            self.relay,
            self.lease,
            &reader,
            launch.instance.id,
            Origin::Poll,
        );
        cycle.polled = Some(page);
        let ended = self.execute(
            &launch,
            &step::cancel_steps(&Cancel {
                among: None,
                has_unread: false,
            }),
            cycle,
        )?;
        if ended.error.is_some() {
            self.reader.reload();
            self.leftover = ended.error.clone();
        }
        self.get_over(ended)?;
        self.leftover
            .clone()
            .filter(|_| self.held.len() >= MOST_STUCK_ROWS)
            .map_or(Ok(()), Err)
    }

    fn execute<'c>(
        &mut self,
        launch: &Launch,
        steps: &[&dyn CycleStep<Cycle<'c>>],
        mut cycle: Cycle<'c>,
    ) -> Result<Executed> {
        let ended = execute::execute(self.lease, launch, steps, &mut cycle)?;
        self.ended += cycle.counts.outcomes.values().sum::<u64>() as usize;
        Ok(ended)
    }

    /// Rows that cannot be removed do not keep the others from being cancelled.
    fn get_over(&mut self, Executed { execution, error }: Executed) -> Result<()> {
        let has_cancelled = execution
            .steps
            .iter()
            .all(|step| step.name != "cancel" || step.run.status != BatchStatus::Failed);
        match error {
            Some(error) if !has_cancelled || self.relay.outage_policy.stop.is_requested() => {
                Err(error)
            }
            None | Some(Error::Stopped) => Ok(()),
            Some(_) => {
                let (repository, id) = (self.lease.repository(), execution.instance_id);
                for number in chunk::numbers(repository, id)? {
                    let Some(chunk) = chunk::load(repository, id, number)? else {
                        continue;
                    };
                    let ended = chunk.rows().filter(|row| {
                        chunk.progress[row.start].outcome.is_some()
                            && !chunk.progress[row.start].removed
                    });
                    self.held
                        .extend(ended.map(|row| chunk.messages[row.start].row.key.clone()));
                }
                Ok(())
            }
        }
    }
}
