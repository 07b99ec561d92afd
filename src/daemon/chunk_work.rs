//! What a worker does with the ticket of a relay's chunk.

use std::thread;
use std::time::Duration;

use crate::error::{Error, Result};
use crate::gateway::{GatewayLoad, Reservation};
use crate::job::relay::source_change;
use crate::job::{Resources, execution, lease};
use crate::message::Priority;
use crate::relay::{Control, Cycle, ReadLimit, Relay, RelayContext};
use crate::repository;
use crate::repository::{Acquire, Lease, Node, Repository, Ticket, instance, ticket};
use crate::step::{CycleStep, DispatchStep};

/// A worker that waits for its turn with a gateway looks this often.
const TURN_INTERVAL: Duration = Duration::from_millis(20);

/// A relay whose chunks this worker sends.
pub(super) struct WorkerRelay {
    relay: Relay,
    control: Control,
    repository: Repository,
}

impl WorkerRelay {
    pub fn open(resources: &Resources, job: &str) -> Result<Self> {
        let relay = resources.relay(job)?;
        let repository = resources.repository()?;
        source_change::check(&relay.settings, &repository)?;
        Ok(Self {
            relay,
            control: Control::new(&repository, job, resources.stop(), || ())?,
            repository,
        })
    }

    fn load(&self) -> GatewayLoad {
        self.relay.router.own().dispatcher.load(Priority::Normal)
    }

    /// A busy worker leaves the next chunk to an idle one. A gateway that is away does not count as
    /// busy, since it would keep the worker from the chunks of other jobs.
    pub fn has_room(&self) -> bool {
        let load = self.load();
        load.is_failing || load.untried <= load.portion.min(ReadLimit::CYCLE.rows) / 2
    }

    /// Keeps the worker from taking another ticket before this one's messages count in the load.
    pub fn reserve(&self) -> Reservation {
        let dispatcher = &self.relay.router.own().dispatcher;
        dispatcher.reserve(ReadLimit::CYCLE.rows, Priority::Normal)
    }

    pub fn work_on(&self, ticket: Ticket, reservation: Reservation) -> Result<()> {
        let Ticket::Chunk {
            instance_id,
            number,
        } = ticket
        else {
            return Ok(());
        };
        let Some(lease) = ticket::claim(&self.repository, ticket, &self.relay.settings.name)?
        else {
            return Ok(());
        };
        lease::hold(&lease, |lease| {
            let context = RelayContext::open(&self.relay, lease, &self.control)?;
            let origin = instance::origin(&self.repository, instance_id)?;
            let mut cycle = Cycle::new(&context, instance_id, origin);
            cycle.limit_to_chunk(number);
            cycle.reservation = Some(reservation);
            if self.load().is_failing {
                cycle.expect_outage();
            }
            match self.dispatch_in_turn(&mut cycle, &self.gateways_with_rate()) {
                Ok(()) => ticket::end(lease, ticket, ""),
                Err(
                    cause @ (Error::Unavailable(_) | Error::Failed(_) | Error::OutsideWindow(_)),
                ) => ticket::end(lease, ticket, &cause.to_string()),
                // The ticket stays open for another worker.
                Err(error) => Err(error),
            }
        })
    }

    /// All workers take these in the same order, so that none waits for another in a circle.
    fn gateways_with_rate(&self) -> Vec<&str> {
        let routes = self.relay.router.routes.iter();
        let mut names: Vec<_> = routes
            .filter(|route| route.settings().rate.is_some())
            .map(|route| route.name())
            .collect();
        names.sort_unstable();
        names
    }

    /// Holds a lease for each of `gateways` while it sends. Workers take turns in this way, so that
    /// a `rate` holds for all of them together.
    fn dispatch_in_turn(&self, cycle: &mut Cycle<'_>, gateways: &[&str]) -> Result<()> {
        if let Some((gateway, others)) = gateways.split_first() {
            let turn = self.await_turn(gateway, cycle.context.lease)?;
            return lease::hold(&turn, |_| self.dispatch_in_turn(cycle, others));
        }
        let result = DispatchStep.run(cycle, &mut execution::new_step(&[], "dispatch", 0));
        // The next worker does not know when this one last sent.
        let routes = self.relay.router.routes.iter();
        let rest = routes.map(|route| route.dispatcher.rate_delay()).max();
        thread::sleep(rest.unwrap_or_default());
        result
    }

    fn await_turn(&self, gateway: &str, chunk_lease: &Lease) -> Result<Lease> {
        let name = format!("@gateway-{gateway}");
        let node = Node::this_process();
        let job = chunk_lease.job();
        loop {
            if let Acquire::Won(turn) =
                repository::lease::acquire(&self.repository, &name, job, &node)?
            {
                return Ok(turn);
            }
            if !self.relay.outage_policy.stop.sleep(TURN_INTERVAL) {
                return Err(Error::Stopped);
            }
            chunk_lease.check()?;
        }
    }
}
