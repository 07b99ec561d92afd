//! `worker`: takes tickets from the broker, and does their work.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::thread::Scope;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::app::Pitcher;
use crate::backoff::Backoff;
use crate::broker;
use crate::broker::Broker;
use crate::error::{Error, Result};
use crate::gateway::Reservation;
use crate::job::relay::source_change;
use crate::job::{CYCLE, FlowRun, LONG_STALL_TIMEOUT, MOST_STEPS, execute, lease};
use crate::relay::{Cycle, Order, Reader, Relay};
use crate::repository::{
    Acquire, Lease, Node, Repository, Ticket, TicketKind, instance, preflight, ticket,
};
use crate::step::{CycleStep, Dispatch};
use crate::stop::OutagePolicy;

const MOST_CHUNKS: usize = 32;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// While tickets keep coming, one that is unclaimed is probably just further back in the queue.
const LOST_WHILE_BUSY: Duration = Duration::from_secs(10);

pub(crate) struct Worker<'a> {
    pitcher: &'a Pitcher,
    outage_policy: OutagePolicy,
    repository: Repository,
    broker: Arc<dyn Broker>,
    relays: Mutex<HashMap<String, Arc<Relay>>>,
    /// How many steps, and how many chunks, are being worked on.
    busy: [AtomicUsize; 2],
}

impl<'a> Worker<'a> {
    pub fn run(pitcher: &'a Pitcher) -> Result<()> {
        let missing = || Error::Usage("a worker needs a [broker] in the config".to_owned());
        pitcher.has_broker().then_some(()).ok_or_else(missing)?;
        let outage_policy = OutagePolicy {
            stop: pitcher.stop.clone(),
            waits_forever: true,
        };
        let repository = Repository::open(&pitcher.config.repository, &outage_policy)?;
        preflight::check_writable(&repository)?;
        let broker = pitcher.broker(&repository)?.ok_or_else(missing)?;
        let worker = Self {
            pitcher,
            outage_policy,
            repository,
            broker,
            relays: Mutex::default(),
            busy: Default::default(),
        };
        // A wrong config must be seen now, and not at the first ticket. It ends a worker that has no other job.
        let relays = pitcher
            .config
            .jobs
            .values()
            .filter(|job| job.queue == crate::config::Queue::Broker);
        let errors: Vec<Error> = relays
            .clone()
            .filter_map(|job| worker.relay(&job.name).err())
            .collect();
        if let Some(error) = errors
            .first()
            .filter(|_| errors.len() == relays.count() && pitcher.config.flows.is_empty())
        {
            return Err(error.clone());
        }
        errors.iter().for_each(|error| log::error!("{error}"));
        thread::scope(|scope| {
            for kind in 0..TicketKind::ALL.len() {
                let worker = &worker;
                // If one of the two panics, the worker ends and does not go on with half its work.
                scope.spawn(move || {
                    let _stop = pitcher.stop.on_drop();
                    worker.keep_taking(scope, kind);
                });
            }
        });
        Ok(())
    }

    fn keep_taking<'s>(&'s self, scope: &'s Scope<'s, '_>, kind: usize) {
        let mut failures = 0;
        while let Err(error) = self.take(scope, kind, &mut failures) {
            failures += 1;
            // The first failure is usually a connection that died, and the second kind has the same.
            if failures == 2 && kind == 0 {
                log::warn!("{error}; waiting for it");
            }
            if !self
                .outage_policy
                .stop
                .sleep(Backoff::PROBE.after(failures))
            {
                break;
            }
        }
    }

    fn take<'s>(&'s self, scope: &'s Scope<'s, '_>, kind: usize, failures: &mut u32) -> Result<()> {
        let (name, stop) = (TicketKind::ALL[kind].name(), &self.outage_policy.stop);
        let mut subscription = self.broker.subscribe(name)?;
        log::info!(
            "taking {name}s{}",
            self.pitcher
                .config
                .broker
                .as_ref()
                .map(|broker| format!(" from {broker:?}"))
                .unwrap_or_default()
        );
        let mut swept = Instant::now();
        while !stop.is_requested() {
            if !self.has_room(kind) {
                stop.sleep(Duration::from_millis(2));
                continue;
            }
            let delivered = subscription.next(SWEEP_INTERVAL / 2)?;
            *failures = 0;
            if swept.elapsed() >= SWEEP_INTERVAL {
                let age = if delivered.is_some() {
                    LOST_WHILE_BUSY
                } else {
                    SWEEP_INTERVAL
                };
                // If the repository is away, the next sweep will do.
                broker::offer(
                    &*self.broker,
                    ticket::unclaimed(&self.repository, name, age).unwrap_or_default(),
                );
                swept = Instant::now();
            }
            if let Some(ticket) = delivered.as_deref().and_then(Ticket::parse)
                && let Err(error) = self.begin(scope, kind, ticket)
            {
                log::error!("{ticket}: {error}");
            }
        }
        Ok(())
    }

    fn has_room(&self, kind: usize) -> bool {
        let is_hungry = |relay: &Arc<Relay>| {
            let demand = relay.outlets.all[0].dispatcher.demand(false);
            demand.untried <= demand.portion.min(CYCLE.rows) / 2 || demand.failing_since.is_some()
        };
        self.busy[kind].load(Ordering::SeqCst) < [MOST_STEPS, MOST_CHUNKS][kind]
            && (kind == 0 || self.relays.lock().values().all(is_hungry))
    }

    fn begin<'s>(&'s self, scope: &'s Scope<'s, '_>, kind: usize, ticket: Ticket) -> Result<()> {
        let Some(job) = ticket::job_of(&self.repository, ticket)? else {
            return Ok(());
        };
        let relay = (kind == 1).then(|| self.relay(&job)).transpose()?;
        let reservation = relay
            .as_ref()
            .map(|relay| relay.outlets.all[0].dispatcher.reserve(CYCLE.rows, false));
        self.busy[kind].fetch_add(1, Ordering::SeqCst);
        scope.spawn(move || {
            // A step that only waits for another job must not keep that job's steps from running.
            let counted = AtomicBool::new(true);
            let uncount = || {
                _ = self.busy[kind].fetch_sub(
                    counted.swap(false, Ordering::SeqCst).into(),
                    Ordering::SeqCst,
                )
            };
            let result = match (relay, self.pitcher.config.flows.get(&job)) {
                (Some(relay), _) => self.dispatch(&relay, ticket, reservation),
                (_, Some(flow)) => FlowRun::new(self.pitcher, flow, &self.repository)
                    .and_then(|run| run.work_on(ticket, uncount)),
                _ => Err(Error::Usage(format!(
                    "this worker's config has no job `{job}`"
                ))),
            };
            uncount();
            if let Some(error) = result.err().filter(|error| !error.is_stop()) {
                log::error!("{job} {ticket}: {error}");
            }
        });
        Ok(())
    }

    fn relay(&self, job: &str) -> Result<Arc<Relay>> {
        if let Some(known) = self.relays.lock().get(job) {
            return Ok(known.clone());
        }
        let mut relay = self
            .pitcher
            .relay(self.pitcher.config.job(job)?, &self.outage_policy)?;
        source_change::check(&relay.settings, &self.repository)?;
        self.pitcher.attach(&mut relay, &self.repository)?;
        let relay = Arc::new(relay);
        self.relays.lock().insert(job.to_owned(), relay.clone());
        Ok(relay)
    }

    fn dispatch(
        &self,
        relay: &Relay,
        ticket: Ticket,
        reservation: Option<Reservation>,
    ) -> Result<()> {
        let Ticket::Chunk {
            instance_id,
            number,
        } = ticket
        else {
            return Ok(());
        };
        let Some(lease) = ticket::claim(&self.repository, ticket, &relay.settings.name)? else {
            return Ok(());
        };
        lease::hold(&lease, |lease| {
            let relay = &relay.with_stored_brake(lease)?;
            let (reader, order) = (
                Reader::default(),
                relay.settings.ordered.as_ref().map(Order::new),
            );
            relay.report_to(lease.node());
            let mut cycle = Cycle::new(
                relay,
                lease,
                &reader,
                instance_id,
                instance::origin(&self.repository, instance_id)?,
            );
            cycle.only(number);
            (cycle.order, cycle.reservation) = (order.as_ref(), reservation);
            if relay.outlets.all[0]
                .dispatcher
                .demand(false)
                .failing_since
                .is_some()
            {
                cycle.stall_timeout = LONG_STALL_TIMEOUT;
            }
            let mut rated: Vec<&str> = relay
                .outlets
                .all
                .iter()
                .filter(|outlet| outlet.dispatcher.settings().rate.is_some())
                .map(|outlet| outlet.name())
                .collect();
            rated.sort_unstable();
            let mut send = || {
                let result = Dispatch.run(&mut cycle, &mut execute::new_step(&[], "dispatch", 0));
                // The next worker does not know when this one last sent.
                let rest = relay
                    .outlets
                    .all
                    .iter()
                    .map(|outlet| outlet.dispatcher.until_next_slot())
                    .max();
                thread::sleep(rest.unwrap_or_default());
                result
            };
            match self.alone_on(&rated, lease, &mut send) {
                Ok(()) => ticket::end(lease, ticket, ""),
                Err(
                    cause @ (Error::Unavailable(_) | Error::Failed(_) | Error::OutsideWindow(_)),
                ) => ticket::end(lease, ticket, &cause.to_string()),
                // The ticket stays open for another worker.
                Err(error) => Err(error),
            }
        })
    }

    /// A `rate` holds across workers because they take turns with its gateway.
    fn alone_on(
        &self,
        gateways: &[&str],
        chunk: &Lease,
        work: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        let Some((gateway, others)) = gateways.split_first() else {
            return work();
        };
        let (name, node) = (format!("@gateway-{gateway}"), Node::this_process());
        loop {
            match crate::repository::lease::acquire(&self.repository, &name, chunk.job(), &node)? {
                Acquire::Won(turn) => {
                    return lease::hold(&turn, |_| self.alone_on(others, chunk, work));
                }
                Acquire::Held(_) if self.outage_policy.stop.sleep(Duration::from_millis(20)) => {
                    chunk.check()?
                }
                Acquire::Held(_) => return Err(Error::Stopped),
            }
        }
    }
}
