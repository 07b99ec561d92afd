//! Decides when a relay's cycles start, and runs each on a thread of its own, so that they overlap.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::sync::mpsc::Sender;
use std::thread;
use std::thread::Scope;
use std::time::{Duration, Instant};

use super::backpressure::{Admission, Backpressure, CYCLE};
use super::commands::Duties;
use super::restarts::{RestartPolicy, Restarts};
use super::source_change;
use super::trials::Trials;
use super::trigger::{Found, Trigger};
use crate::error::{Error, Result};
use crate::job::execute::Executed;
use crate::job::launch::Launch;
use crate::job::summary::Summary;
use crate::job::{execute, summary};
use crate::message::Message;
use crate::relay::{Cycle, CycleCounts, Order, ReadLimit, ReadRequest, Reader, Relay};
use crate::repository::{BatchStatus, Lease, OperatorCommand, Origin, audit, instance, schedule};
use crate::step;
use crate::step::MOST_STUCK_ROWS;

/// The payloads of all running cycles together.
const MOST_BYTES: usize = 32 << 20;
const MOST_CYCLES: usize = 64;
const MOST_RESTARTS: usize = 8;
/// How long a daemon's restart goes on probing a gateway that is away.
pub(crate) const LONG_STALL_TIMEOUT: Duration = Duration::from_secs(60);
const CLAIM_INTERVAL: Duration = Duration::from_secs(3);
/// How often to look again while work is due and has to wait.
const TICK: Duration = Duration::from_millis(5);

pub(crate) enum RunMode<'a> {
    /// Restart what is due, and send the backlog.
    Drain,
    /// Send no more than so many rows, and restart nothing.
    Sample(usize),
    /// Only carry out what operators have asked for.
    Obey,
    Restart,
    Instance(Box<Launch>),
    /// Go on until a stop. The flag is raised when there may be new work.
    Serve(&'a AtomicBool),
}

pub(super) struct Running {
    pub(crate) bytes: usize,
    pub(crate) origin: Origin,
    pub(crate) is_restart: bool,
    pub(crate) takes_all: bool,
}

/// An instance's id, and how its execution ended.
type Report = (i64, Result<Executed>, CycleCounts);

pub(crate) const USUAL: usize = 0;
const URGENT: usize = 1;
pub(crate) const REPLAY: usize = 2;

/// One stream of new cycles.
pub(super) struct Intake<'a> {
    pub(crate) trigger: Trigger,
    pub(crate) pacing: Backpressure<'a>,
}

pub(crate) struct Master<'s, 'e> {
    pub(crate) scope: &'s Scope<'s, 'e>,
    pub(crate) relay: &'e Relay,
    pub(crate) lease: &'e Lease,
    pub(crate) reader: &'e Reader,
    pub(crate) reports: Sender<Report>,
    pub(crate) running: HashMap<i64, Running>,
    pub(crate) restarts: Restarts,
    pub(crate) intakes: [Intake<'e>; 3],
    /// How many more messages it may take on.
    pub(crate) allowance: usize,
    pub(crate) duties: Duties<'e>,
    /// A restart may find its row edited, and that row is read only once its key is free.
    pub(crate) second_pass: bool,
    /// Whether it picks rows to try while the brake holds. Otherwise its rows are picked for it.
    pub(crate) tries_rows: bool,
    pub(crate) trials: Trials,
    pub(crate) restart_pacing: Backpressure<'e>,
    pub(crate) order: Option<&'e Order>,
    pub(crate) stuck_rows: HashMap<i64, usize>,
    pub(crate) claimed: Option<Instant>,
    pub(crate) summary: Summary,
}

impl<'s, 'e> Master<'s, 'e> {
    /// A cycle that fails is in the summary. An error means that this master cannot go on.
    pub fn run(relay: &Relay, lease: &Lease, goal: RunMode<'_>) -> Result<Summary> {
        let (started, reader) = (Instant::now(), Reader::default());
        // `abandon` is the way on where the old settings can no longer work.
        if !matches!(goal, RunMode::Obey) || !only_abandons(lease)? {
            source_change::adopt(&relay.settings, lease)?;
        }
        let relay = &relay.with_stored_brake(lease)?;
        lease.node().note_poll();
        relay.report_to(lease.node());
        // The last master may have carried some out since they were read.
        relay
            .instructions
            .iter()
            .try_for_each(|instructions| instructions.refresh())?;
        let allowance = if let RunMode::Sample(rows) = goal {
            rows
        } else {
            usize::MAX
        };
        let duties = Duties::new(&goal);
        let (policy, trigger, bell) = match goal {
            RunMode::Drain => (RestartPolicy::Due, Trigger::Pass { through: None }, None),
            RunMode::Sample(_) => (RestartPolicy::None, Trigger::Pass { through: None }, None),
            RunMode::Obey => (RestartPolicy::None, Trigger::Done, None),
            RunMode::Restart => (RestartPolicy::All, Trigger::Done, None),
            RunMode::Instance(launch) => (RestartPolicy::None, Trigger::Instance(launch), None),
            RunMode::Serve(bell) => (
                RestartPolicy::Always,
                Trigger::standing(relay, lease)?,
                Some(bell),
            ),
        };
        let polls = matches!(trigger, Trigger::Pass { .. } | Trigger::Poll { .. });
        let urgent = if polls && relay.source.has_urgent() {
            Trigger::Poll { at: started }
        } else {
            Trigger::Done
        };
        let restarts = Restarts::load(lease, policy, relay.settings.ordered.is_some())?;
        let order = relay.settings.ordered.as_ref().map(Order::new);
        if let Some(order) = &order {
            let open = instance::all_open(lease.repository(), lease.job())?;
            open.iter()
                .filter(|open| !open.has_dispatched)
                .for_each(|open| order.expect(&open.instance, open.has_read));
        }
        let mut summary = thread::scope(|scope| {
            let (reports, inbox) = mpsc::channel();
            let mut supervisor = Master {
                scope,
                relay,
                lease,
                reader: &reader,
                reports,
                running: HashMap::new(),
                second_pass: policy == RestartPolicy::Due && restarts.is_due(),
                restarts,
                intakes: [(trigger, false), (urgent, true), (Trigger::Done, false)].map(
                    |(trigger, urgent)| Intake {
                        trigger,
                        pacing: Backpressure::new(relay, urgent),
                    },
                ),
                allowance,
                tries_rows: polls && allowance == usize::MAX,
                trials: Trials::default(),
                duties,
                restart_pacing: Backpressure::new(relay, false),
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

    fn supervise(
        &mut self,
        inbox: &mpsc::Receiver<Report>,
        bell: Option<&AtomicBool>,
    ) -> Result<()> {
        let stop = &self.relay.outage_policy.stop;
        while !stop.is_requested() {
            inbox
                .try_iter()
                .try_for_each(|report| self.collect(report))?;
            self.lease.check()?;
            if let Some(bell) = bell {
                self.claim()?;
                if bell.swap(false, Ordering::SeqCst) {
                    self.intakes
                        .iter_mut()
                        .for_each(|intake| intake.trigger.ring());
                }
            } else if (self.restart_pacing.all_failing() || self.relay.broker.is_some())
                && matches!(self.summary.error, Some(Error::Unavailable(_)))
            {
                // A one-shot command does not wait out an outage.
                break;
            }
            self.follow_brake()?;
            let obeyed = self.obey()?;
            let goes = [USUAL, URGENT, REPLAY]
                .map(|intake| self.allowance > 0 && !self.relay.is_halted(intake == URGENT));
            self.restarts.only_urgent = !goes[USUAL];
            if !goes[USUAL] || self.is_braked() {
                // It is told not to poll, and is not late.
                self.lease.node().note_poll();
            }
            let mut started = goes[URGENT] && self.start_restart()?;
            started |= goes[URGENT] && self.start_trial()?;
            for intake in [URGENT, USUAL, REPLAY]
                .into_iter()
                .filter(|intake| goes[*intake])
            {
                started |= self.start_new(intake)?;
            }
            if obeyed || started {
                continue;
            }
            if bell.is_none()
                && self.running.is_empty()
                && !(goes[URGENT] && self.restarts.is_due())
            {
                if !goes[USUAL] || !self.has_more_to_read() {
                    break;
                }
                continue;
            }
            stop.park(self.rest(goes));
        }
        Ok(())
    }

    /// For a one-shot command that has nothing running.
    fn has_more_to_read(&mut self) -> bool {
        if matches!(self.intakes[USUAL].trigger, Trigger::Done)
            && std::mem::take(&mut self.second_pass)
        {
            self.intakes[USUAL].trigger = Trigger::Pass { through: None };
            self.intakes[URGENT].trigger.ring();
        }
        let is_replaying = matches!(&self.intakes[REPLAY].trigger, Trigger::Replay(replaying) if replaying.has_due(&self.relay.settings));
        is_replaying || !matches!(self.intakes[USUAL].trigger, Trigger::Done) && !self.is_braked()
    }

    /// How long it may sleep, while the intakes that `goes` says are not halted.
    fn rest(&self, goes: [bool; 3]) -> Duration {
        let now = Instant::now();
        let intakes = self.intakes.iter().zip(goes).filter(|(_, goes)| *goes);
        let restart = self.restarts.next_due().filter(|_| goes[URGENT]);
        let due = intakes
            .filter_map(|(intake, _)| intake.trigger.due_at(now))
            .chain(restart)
            .min();
        let blocked = if self.restart_pacing.any_failing()
            || self.relay.settings.is_outside_window()
            || self.is_braked()
        {
            TICK * 10
        } else {
            TICK
        };
        let rest = due.map(|due| {
            due.checked_duration_since(now)
                .filter(|rest| !rest.is_zero())
                .unwrap_or(blocked)
        });
        rest.unwrap_or(Duration::MAX).min(Duration::from_secs(1))
    }

    fn start_restart(&mut self) -> Result<bool> {
        let restarting = self
            .running
            .values()
            .filter(|running| running.is_restart)
            .count();
        let mut is_admitted = || {
            self.restart_pacing
                .admit(restarting == 0)
                .is_some_and(|admission| admission.not_for.is_empty())
        };
        let allowed = self.restarts.is_due() && restarting < MOST_RESTARTS && is_admitted();
        let Some(instance) = allowed
            .then(|| self.restarts.take_due(restarting > 0))
            .flatten()
        else {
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
                instance::forget(self.lease, id)?;
            }
            Err(refusal @ (Error::RunningElsewhere(_) | Error::Failed(_))) => {
                log::error!("{refusal}");
                self.summary.fail(refusal);
            }
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    fn start_new(&mut self, intake: usize) -> Result<bool> {
        let urgent = intake == URGENT;
        if intake != REPLAY && self.is_braked() {
            return Ok(false);
        }
        let (now, Intake { trigger, pacing }) = (Instant::now(), &mut self.intakes[intake]);
        let is_due = trigger.due_at(now).is_some_and(|due| due <= now);
        let Some(Admission { room, mut not_for }) = is_due
            .then(|| pacing.admit(self.running.is_empty()))
            .flatten()
        else {
            return Ok(false);
        };
        // Urgent cycles may use the last part of each limit.
        let (cycles, bytes) = if urgent {
            (MOST_CYCLES, MOST_BYTES)
        } else {
            (MOST_CYCLES - 8, MOST_BYTES - CYCLE.bytes)
        };
        let reader_id = if let Trigger::Instance(launch) = trigger {
            launch.instance.id
        } else {
            i64::MAX
        };
        let has_room = self.allowance > 0
            && self.running.len() < cycles
            && self.order.is_none_or(|order| order.may_read(reader_id))
            && self
                .running
                .values()
                .map(|running| running.bytes)
                .sum::<usize>()
                + CYCLE.bytes
                <= bytes
            && !self.running.values().any(|running| running.takes_all)
            && self.stuck_rows.values().sum::<usize>() < MOST_STUCK_ROWS;
        let room = ReadLimit {
            rows: room.rows.min(self.allowance),
            ..room
        };
        if self.tries_rows {
            not_for.extend(self.relay.brake.holding());
        }
        let want = ReadRequest {
            room,
            urgent: Some(urgent),
            through: None,
            not_for: &not_for,
            from_end: false,
        };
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
                self.allowance = self
                    .allowance
                    .saturating_sub(polled.as_ref().map_or(0, Vec::len));
                self.start(launch, polled)?;
                Ok(true)
            }
            Found::QueueFull
                if self.running.is_empty()
                    && self.allowance > 0
                    && !self.restarts.is_due()
                    && !self.relay.outage_policy.waits_forever =>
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

    pub(super) fn claim(&mut self) -> Result<()> {
        if self.claimed.is_none_or(|at| at.elapsed() > CLAIM_INTERVAL) {
            self.relay.source.claim(&self.lease.owner())?;
            self.claimed = Some(Instant::now());
        }
        Ok(())
    }

    pub(super) fn start(&mut self, launch: Launch, polled: Option<Vec<Message>>) -> Result<()> {
        self.claim()?;
        let (relay, lease, reader, id) = (self.relay, self.lease, self.reader, launch.instance.id);
        let is_restart = !launch.instance.is_new;
        let messages = polled.as_deref().unwrap_or_default();
        let (rows, bytes) = (
            messages.len(),
            messages.iter().map(|message| message.size()).sum(),
        );
        let origin = launch.instance.origin;
        self.running.insert(
            id,
            Running {
                bytes,
                origin,
                is_restart,
                takes_all: polled.is_none() && !is_restart,
            },
        );
        let mut cycle = Cycle::new(relay, lease, reader, id, origin);
        cycle.polled = polled;
        cycle.is_restart = is_restart;
        cycle.order = self.order;
        self.order
            .filter(|_| !is_restart)
            .inspect(|order| order.expect(&launch.instance, rows > 0));
        cycle.reservation = Some(
            relay.outlets.all[0]
                .dispatcher
                .reserve(rows.max(1), origin == Origin::Urgent),
        );
        if relay.outage_policy.waits_forever && is_restart && self.restart_pacing.any_failing() {
            cycle.stall_timeout = LONG_STALL_TIMEOUT;
        }
        let (reports, supervisor) = (self.reports.clone(), thread::current());
        self.scope.spawn(move || {
            let execute = std::panic::AssertUnwindSafe(|| {
                execute::execute(lease, &launch, &step::relay_steps(relay), &mut cycle)
            });
            let ended = std::panic::catch_unwind(execute)
                .unwrap_or_else(|_| Err(Error::Failed("a step panicked".to_owned())));
            let ended = ended.and_then(|ended| {
                launch
                    .fire
                    .map_or(Ok(()), |fire| schedule::set_served(lease, fire))
                    .map(|()| ended)
            });
            let counts = std::mem::take(&mut cycle.counts);
            drop(cycle);
            reports
                .send((id, ended, counts))
                .expect("the supervisor waits for every cycle");
            supervisor.unpark();
        });
        Ok(())
    }

    fn collect(&mut self, (id, ended, counts): Report) -> Result<()> {
        self.running.remove(&id);
        let Executed { execution, error } = ended?;
        let (status, run) = (execution.run.status, &execution.run);
        let took = run
            .end_time
            .zip(run.start_time)
            .and_then(|(end, start)| (end - start).to_std().ok());
        log::log!(
            if status == BatchStatus::Failed {
                log::Level::Warn
            } else {
                log::Level::Info
            },
            "{} {} {} (execution {}): {} in {:.0?}{}",
            execution.job,
            execution.parameters,
            status.name(),
            execution.id,
            summary::outcomes(&counts.outcomes, counts.unsent + counts.returned),
            took.unwrap_or_default(),
            error
                .as_ref()
                .map(|error| format!("; {error}"))
                .unwrap_or_default(),
        );
        self.summary.add(status, &counts);
        self.stuck_rows.insert(id, counts.stuck);
        self.stuck_rows.retain(|_, rows| *rows > 0);
        let outage = matches!(error, Some(Error::Unavailable(_)))
            && (self.restart_pacing.any_failing() || self.relay.broker.is_some());
        self.restarts
            .ended(self.lease, id, error.is_none(), outage)?;
        error.into_iter().for_each(|error| self.summary.fail(error));
        Ok(())
    }

    fn finish(mut self, result: Result<()>, serving: bool) -> Result<Summary> {
        self.relay.is_clearing.store(false, Ordering::SeqCst);
        let result = result.and_then(|()| self.relay.brake.store(self.lease));
        let result = result.and_then(|()| self.conclude_replay(false).map(drop));
        match result {
            Err(error) if serving || self.summary.cycles.is_empty() => return Err(error),
            Err(error) => self.summary.fail(error),
            Ok(()) if self.relay.is_halted(false) => {
                self.summary.paused = self.duties.is_paused();
                if self.summary.paused
                    && self.duties.is_for_one_instance
                    && !self.summary.cycles.contains_key(&BatchStatus::Completed)
                {
                    self.summary.fail(Error::Failed("the job is paused, so this instance is not complete. Run it again after `pitcher resume`".to_owned()));
                }
                return Ok(self.summary);
            }
            Ok(()) => {}
        }
        if let Some(reason) = self
            .relay
            .brake
            .reason()
            .filter(|_| self.duties.has_own_work)
        {
            self.summary.fail(Error::Failed(reason));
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

fn only_abandons(lease: &Lease) -> Result<bool> {
    let open = audit::open_commands(lease.repository(), lease.job())?;
    Ok(open.iter().all(|open| {
        matches!(
            open.command,
            OperatorCommand::Abandon { .. } | OperatorCommand::Pause { .. }
        )
    }))
}
