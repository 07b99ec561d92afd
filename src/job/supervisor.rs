//! Decides when a relay's cycles start, and runs each on a thread of its own.
//!
//! Cycles overlap: the next is read while the gateway still has about half a second of work. While
//! nothing gets through, a new one starts only to give the probes an untried message, and ever
//! more rarely, so that an outage does not fill the history.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use super::engine::{self, Ended};
use super::intake::{Found, Trigger};
use super::launch::Launch;
use super::restarts::{Policy, Restarts};
use super::summary::{self, Summary};
use crate::backoff::Backoff;
use crate::error::{Error, Result};
use crate::gateway::Demand;
use crate::message::Message;
use crate::repository::{BatchStatus, Lease};
use crate::step::{self, Cycle, Reader, Relay, Room, Tally};

const CYCLE: Room = Room { rows: 5000, bytes: 4 << 20 };
/// The payloads of all running cycles together.
const MOST_BYTES: usize = 32 << 20;
const MOST_CYCLES: usize = 64;
const MOST_RESTARTS: usize = 8;
/// With this many rows that cannot be removed the fault is the table's, and nothing new is read.
const MOST_STUCK_ROWS: usize = 1000;
const IN_OUTAGE: Backoff = Backoff { first: Duration::from_millis(200), most: Duration::from_secs(30) };
/// How long a daemon's restart goes on probing a gateway that is away.
const LONG_ENDURANCE: Duration = Duration::from_secs(60);
const CLAIM_INTERVAL: Duration = Duration::from_secs(3);
/// How often to look again while work is due and has to wait.
const TICK: Duration = Duration::from_millis(5);

pub(super) enum Goal<'a> {
    /// Restart what is due, and send the backlog.
    Drain,
    Restart,
    Instance(Box<Launch>),
    /// Go on until a stop. The flag is raised when there may be new work.
    Serve(&'a AtomicBool),
}

struct Running {
    bytes: usize,
    is_restart: bool,
    takes_all: bool,
}

/// An instance's id, and how its execution ended.
type Report = (i64, Result<Ended>, Tally);

/// Spaces out the cycles that start while the gateway has not shown that it works.
#[derive(Default)]
struct Caution {
    started: u32,
    next: Option<Instant>,
    last_pass: Option<Instant>,
}

impl Caution {
    fn allows(&mut self, demand: &Demand) -> bool {
        if demand.last_pass != self.last_pass {
            *self = Self { last_pass: demand.last_pass, ..Self::default() };
        }
        match demand.last_pass.is_some() && demand.failing_since.is_none() {
            true => demand.untried < demand.portion.min(CYCLE.rows),
            false => {
                self.started == 0
                    || demand.untried == 0 && self.next.is_none_or(|next| next <= Instant::now())
            }
        }
    }

    fn note_start(&mut self, demand: &Demand) {
        self.started += 1;
        self.next = demand.failing_since.map(|_| Instant::now() + IN_OUTAGE.after(self.started));
    }
}

pub(super) struct Supervisor<'s, 'e> {
    scope: &'s Scope<'s, 'e>,
    relay: &'e Relay,
    lease: &'e Lease,
    reader: &'e Reader,
    reports: Sender<Report>,
    running: HashMap<i64, Running>,
    restarts: Restarts,
    trigger: Trigger,
    /// A restart may find its row edited, and that row is read only once its key is free.
    second_pass: bool,
    restart_caution: Caution,
    read_caution: Caution,
    stuck_rows: HashMap<i64, usize>,
    claimed: Option<Instant>,
    summary: Summary,
}

impl<'s, 'e> Supervisor<'s, 'e> {
    /// A cycle that fails is in the summary. An error means that this master cannot go on.
    pub fn run(relay: &Relay, lease: &Lease, goal: Goal<'_>) -> Result<Summary> {
        let (started, reader) = (Instant::now(), Reader::default());
        let (policy, trigger, bell) = match goal {
            Goal::Drain => (Policy::Due, Trigger::Pass { through: None }, None),
            Goal::Restart => (Policy::All, Trigger::Done, None),
            Goal::Instance(launch) => (Policy::None, Trigger::Instance(launch), None),
            Goal::Serve(bell) => (Policy::Always, Trigger::standing(relay, lease)?, Some(bell)),
        };
        let restarts = Restarts::load(lease, policy)?;
        let mut summary = thread::scope(|scope| {
            let (reports, inbox) = mpsc::channel();
            let mut supervisor = Supervisor {
                scope,
                relay,
                lease,
                reader: &reader,
                reports,
                running: HashMap::new(),
                second_pass: policy == Policy::Due && restarts.is_due(),
                restarts,
                trigger,
                restart_caution: Caution::default(),
                read_caution: Caution::default(),
                stuck_rows: HashMap::new(),
                claimed: None,
                summary: Summary::new(lease.job()),
            };
            let mut result = supervisor.supervise(&inbox, bell);
            while !supervisor.running.is_empty() {
                result = result.and(supervisor.collect(inbox.recv().expect("a sender is kept")));
            }
            supervisor.finish(result, bell.is_some())
        })?;
        summary.seconds = started.elapsed().as_secs_f64();
        Ok(summary)
    }

    fn supervise(&mut self, inbox: &mpsc::Receiver<Report>, bell: Option<&AtomicBool>) -> Result<()> {
        let stop = &self.relay.patience.stop;
        while !stop.is_requested() {
            inbox.try_iter().try_for_each(|report| self.collect(report))?;
            self.lease.check()?;
            if let Some(bell) = bell {
                self.claim()?;
                if bell.swap(false, Ordering::SeqCst) {
                    self.trigger.ring(self.relay);
                }
            }
            let demand = self.relay.dispatcher.demand();
            if bell.is_none() && self.is_outage(&demand) {
                break;
            }
            if self.start_restart(&demand)? | self.start_new(&demand)? {
                continue;
            }
            let now = Instant::now();
            let due = [self.trigger.due_at(now), self.restarts.next_due()].into_iter().flatten().min();
            if bell.is_none() && self.running.is_empty() && !self.restarts.is_due() {
                match (&self.trigger, std::mem::take(&mut self.second_pass)) {
                    (Trigger::Done, true) => self.trigger = Trigger::Pass { through: None },
                    (Trigger::Done, false) => break,
                    _ => {}
                }
                continue;
            }
            let blocked = if demand.failing_since.is_some() { TICK * 10 } else { TICK };
            let rest = due
                .map(|due| due.checked_duration_since(now).filter(|rest| !rest.is_zero()).unwrap_or(blocked));
            stop.park(rest.unwrap_or(Duration::MAX).min(Duration::from_secs(1)));
        }
        Ok(())
    }

    /// Whether a one-shot command has met an outage, which it does not wait out.
    fn is_outage(&self, demand: &Demand) -> bool {
        demand.failing_since.is_some() && matches!(self.summary.error, Some(Error::Unavailable(_)))
    }

    fn start_restart(&mut self, demand: &Demand) -> Result<bool> {
        let restarting = self.running.values().filter(|running| running.is_restart).count();
        let allowed = self.restart_caution.allows(demand) && restarting < MOST_RESTARTS || restarting == 0;
        let Some(instance) = allowed.then(|| self.restarts.take_due(restarting > 0)).flatten() else {
            return Ok(false);
        };
        let id = instance.id;
        match Launch::restart(self.lease.repository(), instance) {
            Ok(launch) => {
                self.restart_caution.note_start(demand);
                self.start(launch, None, demand)?;
            }
            Err(Error::AlreadyComplete(_)) => self.lease.forget(id)?,
            Err(refusal @ (Error::RunningElsewhere(_) | Error::Failed(_))) => {
                log::error!("{refusal}");
                self.summary.fail(refusal);
            }
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    fn start_new(&mut self, demand: &Demand) -> Result<bool> {
        let now = Instant::now();
        if self.trigger.due_at(now).is_none_or(|due| due > now) {
            return Ok(false);
        }
        let bytes: usize = self.running.values().map(|running| running.bytes).sum();
        let has_room = self.running.len() < MOST_CYCLES
            && bytes + CYCLE.bytes <= MOST_BYTES
            && !self.running.values().any(|running| running.takes_all)
            && self.stuck_rows.values().sum::<usize>() < MOST_STUCK_ROWS;
        if !self.read_caution.allows(demand) && !self.running.is_empty() {
            return Ok(false);
        }
        let rows = demand.portion.min(CYCLE.rows).min(self.relay.settings.max_queue_size.div_ceil(4));
        let found = match has_room {
            true => self.trigger.look(self.relay, self.lease, self.reader, Room { rows, ..CYCLE })?,
            false => Found::QueueFull,
        };
        match found {
            Found::Work(launch, polled) => {
                self.read_caution.note_start(demand);
                self.start(launch, polled, demand)?;
                Ok(true)
            }
            Found::QueueFull
                if self.running.is_empty() && !self.restarts.is_due() && !self.relay.patience.endless =>
            {
                self.summary
                    .fail(Error::Failed("rows still wait, because failed cycles fill the queue".to_owned()));
                (self.trigger, self.second_pass) = (Trigger::Done, false);
                Ok(false)
            }
            Found::QueueFull | Found::Nothing => Ok(false),
        }
    }

    fn claim(&mut self) -> Result<()> {
        if self.claimed.is_none_or(|at| at.elapsed() > CLAIM_INTERVAL) {
            self.relay.source.claim(&self.lease.owner())?;
            self.claimed = Some(Instant::now());
        }
        Ok(())
    }

    fn start(&mut self, launch: Launch, polled: Option<Vec<Message>>, demand: &Demand) -> Result<()> {
        self.claim()?;
        let (relay, lease, reader, id) = (self.relay, self.lease, self.reader, launch.instance.id);
        let is_restart = !launch.instance.is_new;
        let messages = polled.as_deref().unwrap_or_default();
        let (rows, bytes) = (messages.len(), messages.iter().map(|message| message.row.payload.len()).sum());
        self.running.insert(id, Running { bytes, is_restart, takes_all: polled.is_none() && !is_restart });
        let mut cycle = Cycle::new(relay, lease, reader, id);
        cycle.polled = polled;
        cycle.is_restart = is_restart;
        cycle.reservation = Some(relay.dispatcher.reserve(rows.max(1)));
        if relay.patience.endless && is_restart && demand.failing_since.is_some() {
            cycle.endurance = LONG_ENDURANCE;
        }
        let (reports, supervisor) = (self.reports.clone(), thread::current());
        self.scope.spawn(move || {
            let execute = std::panic::AssertUnwindSafe(|| {
                engine::execute(lease, &launch, &step::relay_steps(), &mut cycle)
            });
            let ended = std::panic::catch_unwind(execute)
                .unwrap_or_else(|_| Err(Error::Failed("a step panicked".to_owned())));
            let ended = ended.and_then(|ended| {
                launch.fire.map_or(Ok(()), |fire| lease.set_schedule_served(fire)).map(|()| ended)
            });
            let tally = std::mem::take(&mut cycle.tally);
            drop(cycle);
            reports.send((id, ended, tally)).expect("the supervisor waits for every cycle");
            supervisor.unpark();
        });
        Ok(())
    }

    fn collect(&mut self, (id, ended, tally): Report) -> Result<()> {
        self.running.remove(&id);
        let Ended { execution, error } = ended?;
        let (status, run) = (execution.run.status, &execution.run);
        let took = run.end_time.zip(run.start_time).and_then(|(end, start)| (end - start).to_std().ok());
        log::log!(
            if status == BatchStatus::Failed { log::Level::Warn } else { log::Level::Info },
            "{} {} {} (execution {}): {} in {:.0?}{}",
            execution.job,
            execution.parameters,
            status.name(),
            execution.id,
            summary::outcomes(&tally.outcomes, tally.unsent),
            took.unwrap_or_default(),
            error.as_ref().map(|error| format!("; {error}")).unwrap_or_default(),
        );
        self.summary.add(status, &tally);
        self.stuck_rows.insert(id, tally.stuck);
        self.stuck_rows.retain(|_, rows| *rows > 0);
        let outage = matches!(error, Some(Error::Unavailable(_)))
            && self.relay.dispatcher.demand().failing_since.is_some();
        self.restarts.ended(self.lease, id, error.is_none(), outage)?;
        error.into_iter().for_each(|error| self.summary.fail(error));
        Ok(())
    }

    fn finish(mut self, result: Result<()>, serving: bool) -> Result<Summary> {
        match result {
            Err(error) if serving || self.summary.cycles.is_empty() => return Err(error),
            Err(error) => self.summary.fail(error),
            Ok(()) if self.relay.patience.stop.is_requested() => return Ok(self.summary),
            Ok(()) => {}
        }
        if self.restarts.len() > 0 {
            let count = self.restarts.len();
            self.summary.fail(Error::Failed(format!(
                "{count} failed cycle(s) are not due yet. restart-failed runs them now"
            )));
        }
        if let Some(cause) = self.reader.stranded() {
            self.summary.fail(Error::Failed(cause));
        }
        Ok(self.summary)
    }
}
