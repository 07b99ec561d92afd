//! Decides when a relay's cycles start, and runs each on a thread of its own, so that they overlap.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use super::engine::{self, Ended};
use super::intake::{Found, Trigger};
use super::launch::Launch;
use super::pacing::{Admission, CYCLE, Pacing};
use super::restarts::{Policy, Restarts};
use super::summary::{self, Summary};
use crate::error::{Error, Result};
use crate::message::Message;
use crate::repository::{BatchStatus, Lease};
use crate::step::{self, Cycle, Order, Reader, Relay, Tally, Want};

/// The payloads of all running cycles together.
const MOST_BYTES: usize = 32 << 20;
const MOST_CYCLES: usize = 64;
const MOST_RESTARTS: usize = 8;
/// With this many rows that cannot be removed the fault is the table's, and nothing new is read.
const MOST_STUCK_ROWS: usize = 1000;
/// How long a daemon's restart goes on probing a gateway that is away.
pub(super) const LONG_ENDURANCE: Duration = Duration::from_secs(60);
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

/// One stream of new cycles: that of the usual rows, or that of the urgent ones.
struct Intake<'a> {
    trigger: Trigger,
    pacing: Pacing<'a>,
}

pub(super) struct Supervisor<'s, 'e> {
    scope: &'s Scope<'s, 'e>,
    relay: &'e Relay,
    lease: &'e Lease,
    reader: &'e Reader,
    reports: Sender<Report>,
    running: HashMap<i64, Running>,
    restarts: Restarts,
    /// The usual, and the urgent.
    intakes: [Intake<'e>; 2],
    /// A restart may find its row edited, and that row is read only once its key is free.
    second_pass: bool,
    restart_pacing: Pacing<'e>,
    order: Option<&'e Order>,
    stuck_rows: HashMap<i64, usize>,
    claimed: Option<Instant>,
    summary: Summary,
}

impl<'s, 'e> Supervisor<'s, 'e> {
    /// A cycle that fails is in the summary. An error means that this master cannot go on.
    pub fn run(relay: &Relay, lease: &Lease, goal: Goal<'_>) -> Result<Summary> {
        let (started, reader) = (Instant::now(), Reader::default());
        lease.node().note_poll();
        if relay.paused.load(Ordering::SeqCst) {
            log::warn!("{0}: it is paused, and sends nothing until `pitcher resume {0}`", lease.job());
        }
        let (policy, trigger, bell) = match goal {
            Goal::Drain => (Policy::Due, Trigger::Pass { through: None }, None),
            Goal::Restart => (Policy::All, Trigger::Done, None),
            Goal::Instance(launch) => (Policy::None, Trigger::Instance(launch), None),
            Goal::Serve(bell) => (Policy::Always, Trigger::standing(relay, lease)?, Some(bell)),
        };
        let polls = matches!(trigger, Trigger::Pass { .. } | Trigger::Poll { .. });
        let urgent =
            if polls && relay.source.has_urgent() { Trigger::Poll { at: started } } else { Trigger::Done };
        let restarts = Restarts::load(lease, policy, relay.settings.ordered.is_some())?;
        let order = relay.settings.ordered.as_ref().map(Order::new);
        if let Some(order) = &order {
            let open = lease.repository().open_instances(lease.job())?;
            open.iter()
                .filter(|open| !open.has_dispatched)
                .for_each(|open| order.expect(open.instance.id, open.has_read));
        }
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
                intakes: [
                    Intake { trigger, pacing: Pacing::new(relay, false) },
                    Intake { trigger: urgent, pacing: Pacing::new(relay, true) },
                ],
                restart_pacing: Pacing::new(relay, false),
                order: order.as_ref(),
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
                    self.intakes.iter_mut().for_each(|intake| intake.trigger.ring());
                }
            } else if (self.restart_pacing.all_failing() || self.relay.broker.is_some())
                && matches!(self.summary.error, Some(Error::Unavailable(_)))
            {
                // A one-shot command does not wait out an outage.
                break;
            }
            if self.relay.is_halted() {
                if bell.is_none() {
                    break;
                }
                stop.park(TICK * 20);
                continue;
            }
            if self.start_restart()? | self.start_new(true)? | self.start_new(false)? {
                continue;
            }
            if bell.is_none() && self.running.is_empty() && !self.restarts.is_due() {
                match (&self.intakes[0].trigger, std::mem::take(&mut self.second_pass)) {
                    (Trigger::Done, true) => {
                        self.intakes[0].trigger = Trigger::Pass { through: None };
                        self.intakes[1].trigger.ring();
                    }
                    (Trigger::Done, false) => break,
                    (_, second_pass) => self.second_pass = second_pass,
                }
                continue;
            }
            let now = Instant::now();
            let due = self
                .intakes
                .iter()
                .filter_map(|intake| intake.trigger.due_at(now))
                .chain(self.restarts.next_due())
                .min();
            let blocked = if self.restart_pacing.any_failing() { TICK * 10 } else { TICK };
            let rest = due
                .map(|due| due.checked_duration_since(now).filter(|rest| !rest.is_zero()).unwrap_or(blocked));
            stop.park(rest.unwrap_or(Duration::MAX).min(Duration::from_secs(1)));
        }
        Ok(())
    }

    fn start_restart(&mut self) -> Result<bool> {
        let restarting = self.running.values().filter(|running| running.is_restart).count();
        let mut is_admitted = || {
            self.restart_pacing.admit(restarting == 0).is_some_and(|admission| admission.not_for.is_empty())
        };
        let allowed = self.restarts.is_due() && restarting < MOST_RESTARTS && is_admitted();
        let Some(instance) = allowed.then(|| self.restarts.take_due(restarting > 0)).flatten() else {
            return Ok(false);
        };
        let id = instance.id;
        match Launch::restart(self.lease.repository(), instance) {
            Ok(launch) => {
                self.restart_pacing.started(None);
                self.start(launch, None)?;
            }
            Err(Error::AlreadyComplete(_)) => {
                log::error!(
                    "{}: another program ended instance {id}; the rows that it had read stay held",
                    self.lease.job()
                );
                self.order.inspect(|order| order.forget(id));
                self.lease.forget(id)?;
            }
            Err(refusal @ (Error::RunningElsewhere(_) | Error::Failed(_))) => {
                log::error!("{refusal}");
                self.summary.fail(refusal);
            }
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    fn start_new(&mut self, urgent: bool) -> Result<bool> {
        let (now, Intake { trigger, pacing }) = (Instant::now(), &mut self.intakes[usize::from(urgent)]);
        let is_due = trigger.due_at(now).is_some_and(|due| due <= now);
        let Some(Admission { room, not_for }) =
            is_due.then(|| pacing.admit(self.running.is_empty())).flatten()
        else {
            return Ok(false);
        };
        // Urgent cycles may use the last part of each limit.
        let (cycles, bytes) =
            if urgent { (MOST_CYCLES, MOST_BYTES) } else { (MOST_CYCLES - 8, MOST_BYTES - CYCLE.bytes) };
        let reader_id = if let Trigger::Instance(launch) = trigger { launch.instance.id } else { i64::MAX };
        let has_room = self.running.len() < cycles
            && self.order.is_none_or(|order| order.may_read(reader_id))
            && self.running.values().map(|running| running.bytes).sum::<usize>() + CYCLE.bytes <= bytes
            && !self.running.values().any(|running| running.takes_all)
            && self.stuck_rows.values().sum::<usize>() < MOST_STUCK_ROWS;
        let want = Want { room, urgent: Some(urgent), through: None, not_for: &not_for };
        let found = if has_room {
            trigger.look(self.relay, self.lease, self.reader, want)?
        } else {
            Found::QueueFull
        };
        if !matches!(found, Found::QueueFull) {
            self.lease.node().note_poll();
        }
        match found {
            Found::Work(launch, polled) => {
                pacing.started(polled.as_deref());
                self.start(launch, polled)?;
                Ok(true)
            }
            Found::QueueFull
                if self.running.is_empty() && !self.restarts.is_due() && !self.relay.patience.endless =>
            {
                self.summary.fail(Error::Failed(
                    "rows still wait behind failed cycles. Run restart-failed".to_owned(),
                ));
                (*trigger, self.second_pass) = (Trigger::Done, false);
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

    fn start(&mut self, launch: Launch, polled: Option<Vec<Message>>) -> Result<()> {
        self.claim()?;
        let (relay, lease, reader, id) = (self.relay, self.lease, self.reader, launch.instance.id);
        let is_restart = !launch.instance.is_new;
        let messages = polled.as_deref().unwrap_or_default();
        let (rows, bytes) = (messages.len(), messages.iter().map(|message| message.size()).sum());
        let urgent = messages.first().is_some_and(|message| message.row.urgent);
        self.running.insert(id, Running { bytes, is_restart, takes_all: polled.is_none() && !is_restart });
        let mut cycle = Cycle::new(relay, lease, reader, id);
        cycle.polled = polled;
        cycle.is_restart = is_restart;
        cycle.order = self.order;
        self.order.filter(|_| !is_restart).inspect(|order| order.expect(id, rows > 0));
        cycle.reservation = Some(relay.outlets.all[0].dispatcher.reserve(rows.max(1), urgent));
        if relay.patience.endless && is_restart && self.restart_pacing.any_failing() {
            cycle.endurance = LONG_ENDURANCE;
        }
        let (reports, supervisor) = (self.reports.clone(), thread::current());
        self.scope.spawn(move || {
            let execute = std::panic::AssertUnwindSafe(|| {
                engine::execute(lease, &launch, &step::relay_steps(relay), &mut cycle)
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
            && (self.restart_pacing.any_failing() || self.relay.broker.is_some());
        self.restarts.ended(self.lease, id, error.is_none(), outage)?;
        error.into_iter().for_each(|error| self.summary.fail(error));
        Ok(())
    }

    fn finish(mut self, result: Result<()>, serving: bool) -> Result<Summary> {
        match result {
            Err(error) if serving || self.summary.cycles.is_empty() => return Err(error),
            Err(error) => self.summary.fail(error),
            Ok(()) if self.relay.is_halted() => return Ok(self.summary),
            Ok(()) => {}
        }
        if let count @ 1.. = self.restarts.failed() {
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
