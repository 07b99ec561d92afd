//! What a master does about the instructions that operators leave in the repository.

use std::sync::atomic::Ordering;

use uuid::Uuid;

use super::cancellation::Cancellation;
use super::master::{Master, REPLAY, RunMode};
use super::replay::ReplayBacklog;
use super::trigger::Trigger;
use crate::error::{Error, Result};
use crate::repository::{
    OpenCommand, OperatorCommand, Origin, Pause, audit, instance, pause_among,
};

/// The instructions that take a while and are under way, and what kind of master has them.
#[derive(Default)]
pub(crate) struct Duties<'e> {
    cancellation: Option<(Uuid, Cancellation<'e>)>,
    replay: Option<Uuid>,
    pause: Option<Pause>,
    is_daemon: bool,
    pub has_own_work: bool,
    pub is_for_one_instance: bool,
}

impl Duties<'_> {
    pub fn new(goal: &RunMode<'_>) -> Self {
        Self {
            is_daemon: matches!(goal, RunMode::Serve(_)),
            has_own_work: !matches!(goal, RunMode::Obey),
            is_for_one_instance: matches!(goal, RunMode::Instance(_)),
            ..Self::default()
        }
    }

    pub fn is_paused(&self) -> bool {
        self.pause.is_some()
    }
}

impl<'e> Master<'_, 'e> {
    /// Does a little of what is open. Says whether there was anything that it could do.
    pub(crate) fn obey(&mut self) -> Result<bool> {
        let mut open = self
            .relay
            .instructions
            .as_ref()
            .map(|open| open.get().clone())
            .unwrap_or_default();
        self.note_pause(pause_among(&open));
        if let Some((id, mut cancellation)) = self.duties.cancellation.take() {
            match cancellation.go_on() {
                Ok(true) => self.duties.cancellation = Some((id, cancellation)),
                done => self.conclude_cancel(id, cancellation, done.err())?,
            }
            return Ok(true);
        }
        // What sends comes after what could keep it from sending.
        open.sort_by_key(|open| {
            matches!(
                open.command,
                OperatorCommand::Replay(_) | OperatorCommand::Restart
            )
        });
        for OpenCommand {
            id,
            command: action,
        } in &open
        {
            match action {
                OperatorCommand::Cancel { condition } => {
                    return self
                        .in_quiet(|this, cancellation| this.cancel(*id, condition, cancellation));
                }
                OperatorCommand::Abandon { execution } => {
                    return self.in_quiet(|this, cancellation| {
                        this.abandon(*id, *execution, cancellation)
                    });
                }
                OperatorCommand::Stop => return self.stop(*id, &open),
                OperatorCommand::Replay(replay) if self.duties.replay.is_none() => {
                    match ReplayBacklog::find(self.lease.repository(), &self.relay.settings, replay)
                    {
                        Ok(found) => {
                            (self.duties.replay, self.intakes[REPLAY].trigger) =
                                (Some(*id), Trigger::Replay(found.into()))
                        }
                        Err(error) => self.conclude(*id, Err(error))?,
                    }
                }
                OperatorCommand::Restart => {
                    let restarted = self.restarts.hurry();
                    self.conclude(*id, Ok(restarted))?;
                }
                _ => continue,
            }
            return Ok(true);
        }
        self.conclude_replay(false)
    }

    fn note_pause(&mut self, pause: Option<Pause>) {
        if std::mem::replace(&mut self.duties.pause, pause) != pause && self.duties.has_own_work {
            match (self.lease.job(), pause) {
                (job, Some(_)) => log::warn!("{job}: paused until `pitcher resume {job}`"),
                (job, None) => log::info!("{job}: resumed"),
            }
        }
    }

    /// Halts every cycle, and does `work` once none runs.
    fn in_quiet(
        &mut self,
        work: impl FnOnce(&mut Self, Cancellation<'e>) -> Result<()>,
    ) -> Result<bool> {
        self.relay.is_clearing.store(true, Ordering::SeqCst);
        if !self.running.is_empty() {
            return Ok(false);
        }
        self.claim()?;
        work(
            self,
            Cancellation::new(self.relay, self.lease, self.reader, self.order),
        )?;
        self.restarts.start_over(self.lease, |_| false)?;
        self.stuck_rows.clear();
        self.relay.is_clearing.store(false, Ordering::SeqCst);
        Ok(true)
    }

    fn cancel(
        &mut self,
        id: Uuid,
        condition: &str,
        mut cancellation: Cancellation<'e>,
    ) -> Result<()> {
        match cancellation.begin(condition) {
            Ok(()) => self.duties.cancellation = Some((id, cancellation)),
            Err(error) => self.conclude_cancel(id, cancellation, Some(error))?,
        }
        Ok(())
    }

    /// A cancel that fails halfway pauses the job, or the rest would go out.
    fn conclude_cancel(
        &mut self,
        id: Uuid,
        cancellation: Cancellation<'_>,
        error: Option<Error>,
    ) -> Result<()> {
        let (job, ended) = (self.lease.job(), cancellation.ended);
        let outcome = match (error, &cancellation.leftover) {
            (Some(error), _) if !self.is_final(&error) => Err(error),
            (Some(error), _) => {
                let pause = OperatorCommand::Pause {
                    except_urgent: cancellation.is_past_urgent(),
                };
                audit::open(self.lease.repository(), job, &pause, "a cancel that failed")?;
                Err(Error::Failed(format!(
                    "{ended} message(s) are cancelled and the others are not, so `{job}` is paused: {error}"
                )))
            }
            (None, Some(cause)) => Err(Error::Failed(format!(
                "all {ended} message(s) are cancelled, but: {cause}"
            ))),
            (None, None) => Ok(ended),
        };
        self.conclude(id, outcome)?;
        self.restarts
            .start_over(self.lease, |id| self.running.contains_key(&id))
    }

    fn abandon(
        &mut self,
        id: Uuid,
        execution: i64,
        mut cancellation: Cancellation<'_>,
    ) -> Result<()> {
        let open =
            instance::open_of_execution(self.lease.repository(), self.lease.job(), execution);
        let abandoned = open.and_then(|open| cancellation.abandon(&open));
        self.conclude(id, abandoned.map(|()| cancellation.ended))
    }

    /// A replay is done once its last cycle has ended, or at once when it is `cut_short`.
    pub(crate) fn conclude_replay(&mut self, cut_short: bool) -> Result<bool> {
        let (Some(id), Trigger::Replay(replaying)) =
            (self.duties.replay, &self.intakes[REPLAY].trigger)
        else {
            return Ok(false);
        };
        let is_running = self
            .running
            .values()
            .any(|running| running.origin == Origin::Replay && !running.is_restart);
        if !cut_short && (is_running || !replaying.is_exhausted()) {
            return Ok(false);
        }
        self.conclude(id, Ok(replaying.queued))?;
        (self.duties.replay, self.intakes[REPLAY].trigger) = (None, Trigger::Done);
        Ok(true)
    }

    /// Ends the replays if there are any, and otherwise a one-shot run.
    fn stop(&mut self, id: Uuid, open: &[OpenCommand]) -> Result<bool> {
        let job = self.lease.job();
        let replays: Vec<_> = open
            .iter()
            .filter(|open| matches!(open.command, OperatorCommand::Replay(_)))
            .collect();
        let mut cycles = instance::all_open(self.lease.repository(), job)?;
        cycles.retain(|open| open.instance.origin == Origin::Replay);
        if !replays.is_empty()
            || !cycles.is_empty()
            || self.relay.is_clearing.load(Ordering::SeqCst)
        {
            return self.in_quiet(|this, mut cancellation| {
                this.conclude_replay(true)?;
                replays
                    .iter()
                    .try_for_each(|replay| this.conclude(replay.id, Ok(0)))?;
                this.conclude(
                    id,
                    cycles
                        .iter()
                        .try_for_each(|open| cancellation.abandon(open))
                        .map(|()| 1),
                )
            });
        }
        let Duties {
            is_daemon,
            has_own_work,
            ..
        } = self.duties;
        if is_daemon {
            self.conclude(
                id,
                Err(Error::Usage(format!(
                    "`serve` would go on with `{job}` at once. Use `pitcher pause {job}`"
                ))),
            )?;
        } else {
            self.conclude(id, Ok(has_own_work.into()))?;
            if has_own_work {
                self.relay.outage_policy.stop.request();
            }
        }
        Ok(true)
    }

    /// An outage, a stop or a takeover is no outcome: the instruction then stays open for the next try.
    fn is_final(&self, error: &Error) -> bool {
        !error.is_stop()
            && !matches!(error, Error::Unavailable(_) | Error::LeaseLapsed)
            && self.lease.check().is_ok()
    }

    fn conclude(&mut self, id: Uuid, outcome: Result<usize>) -> Result<()> {
        match outcome {
            Err(error) if !self.is_final(&error) => Err(error),
            outcome => {
                audit::close(self.lease.repository(), id, &outcome)?;
                self.relay
                    .instructions
                    .iter()
                    .try_for_each(|instructions| instructions.refresh())
            }
        }
    }
}
