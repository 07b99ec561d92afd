//! Carries out the commands that operators leave for a relay's master in the repository.
//!
//! A command stays open until it is done, so the next master goes on with it after a crash.

use uuid::Uuid;

use super::cancellation::Cancellation;
use super::cycles::{CyclePlan, RunningCycles};
use super::execute::Executed;
use super::mode::RunMode;
use super::replay::{ReplayBacklog, is_replaying};
use super::restarts::Restarts;
use super::trigger::Trigger;
use crate::error::{Error, Result};
use crate::relay::RelayContext;
use crate::repository::{
    OpenCommand, OperatorCommand, Origin, Pause, audit, instance, pause_among,
};

/// What came of one look at the commands.
pub(super) enum CommandProgress {
    /// There is nothing to do, or nothing until a cycle ends.
    Waiting,
    /// Something was done, and there may be more.
    Moved,
    Start(Box<CyclePlan>),
}

pub(super) struct CommandRunner<'a> {
    context: &'a RelayContext<'a>,
    mode: &'a RunMode,
    cancelling: Option<(OpenCommand, Cancellation)>,
    /// The command whose messages the replay trigger has.
    replaying: Option<Uuid>,
    pause: Option<Pause>,
}

impl<'a> CommandRunner<'a> {
    pub fn new(context: &'a RelayContext<'a>, mode: &'a RunMode) -> Self {
        Self {
            context,
            mode,
            cancelling: None,
            replaying: None,
            pause: None,
        }
    }

    pub fn is_paused(&self) -> bool {
        self.pause.is_some()
    }

    /// Does the next part of the oldest open command.
    pub fn advance(
        &mut self,
        cycles: &RunningCycles<'_, '_>,
        restarts: &mut Restarts<'_>,
        replay_trigger: &mut Trigger,
    ) -> Result<CommandProgress> {
        let mut all_open = self.context.control.open_commands();
        self.note_pause(pause_among(&all_open));
        if self.cancelling.is_some() {
            return self.advance_cancellation(cycles);
        }
        // A cancel, an abandon or a stop goes first, since it may keep a replay or restart from
        // sending.
        all_open.sort_by_key(|open| {
            matches!(
                open.command,
                OperatorCommand::Replay(_) | OperatorCommand::Restart
            )
        });
        for open in &all_open {
            match &open.command {
                OperatorCommand::Stop if !self.stop_is_for_replays()? => {
                    self.stop_run(open.id)?;
                }
                OperatorCommand::Cancel { .. }
                | OperatorCommand::Abandon { .. }
                | OperatorCommand::Stop => {
                    self.context.control.set_suspended(true);
                    if !cycles.is_empty() {
                        return Ok(CommandProgress::Waiting);
                    }
                    if open.command == OperatorCommand::Stop {
                        self.drop_replays(&all_open, replay_trigger)?;
                    }
                    match self.plan_cancellation(&open.command) {
                        Ok(cancellation) => self.cancelling = Some((open.clone(), cancellation)),
                        Err(error) => {
                            self.close_cancellation(open, &Cancellation::default(), Some(error))?;
                        }
                    }
                }
                OperatorCommand::Replay(replay) if self.replaying.is_none() => {
                    let repository = self.context.lease.repository();
                    match ReplayBacklog::find(repository, &self.context.relay.settings, replay) {
                        Ok(backlog) => {
                            self.replaying = Some(open.id);
                            *replay_trigger = Trigger::Replay(Box::new(backlog));
                        }
                        Err(error) => self.close(open.id, Err(error))?,
                    }
                }
                OperatorCommand::Restart => self.close(open.id, Ok(restarts.make_all_due()))?,
                _ => continue,
            }
            return Ok(CommandProgress::Moved);
        }
        if self.close_replay_if_done(cycles, replay_trigger)? {
            return Ok(CommandProgress::Moved);
        }
        Ok(CommandProgress::Waiting)
    }

    pub fn note_cancel_ended(&mut self, executed: Executed) -> Result<()> {
        match &mut self.cancelling {
            Some((_, cancellation)) => cancellation.note_ended(self.context, executed),
            None => Ok(()),
        }
    }

    fn note_pause(&mut self, pause: Option<Pause>) {
        if pause != self.pause && self.mode.has_own_work() {
            let job = self.context.lease.job();
            match pause {
                Some(_) => log::warn!("{job}: paused until `pitcher resume {job}`"),
                None => log::info!("{job}: resumed"),
            }
        }
        self.pause = pause;
    }

    fn plan_cancellation(&self, command: &OperatorCommand) -> Result<Cancellation> {
        let lease = self.context.lease;
        match command {
            OperatorCommand::Cancel { condition } => {
                Cancellation::of_condition(self.context, condition)
            }
            OperatorCommand::Abandon { execution } => {
                let open =
                    instance::open_of_execution(lease.repository(), lease.job(), *execution)?;
                Ok(Cancellation::abandon(vec![open]))
            }
            // A stop abandons the cycles of the replays.
            _ => {
                let mut open = instance::all_open(lease.repository(), lease.job())?;
                open.retain(|open| open.instance.origin == Origin::Replay);
                Ok(Cancellation::abandon(open))
            }
        }
    }

    fn advance_cancellation(&mut self, cycles: &RunningCycles<'_, '_>) -> Result<CommandProgress> {
        if cycles.iter().any(|cycle| cycle.is_cancel) {
            return Ok(CommandProgress::Waiting);
        }
        let Some((open, mut cancellation)) = self.cancelling.take() else {
            return Ok(CommandProgress::Waiting);
        };
        if cancellation.is_past_urgent() {
            self.context.control.set_suspended(false);
        }
        match cancellation.next_cycle(self.context, cycles.has_too_many_stuck_rows()) {
            Ok(Some(plan)) => {
                self.cancelling = Some((open, cancellation));
                return Ok(CommandProgress::Start(Box::new(plan)));
            }
            Ok(None) => self.close_cancellation(&open, &cancellation, None)?,
            Err(error) => self.close_cancellation(&open, &cancellation, Some(error))?,
        }
        Ok(CommandProgress::Moved)
    }

    fn close_cancellation(
        &mut self,
        open: &OpenCommand,
        cancellation: &Cancellation,
        failure: Option<Error>,
    ) -> Result<()> {
        let RelayContext { lease, control, .. } = *self.context;
        let (job, count) = (lease.job(), cancellation.cancelled);
        let is_cancel = matches!(open.command, OperatorCommand::Cancel { .. });
        let outcome = match (failure, &cancellation.removal_error) {
            // A cancel that fails halfway pauses the job, or the rest would go out.
            (Some(error), _) if is_cancel && self.is_final(&error) => {
                let pause = OperatorCommand::Pause {
                    except_urgent: !control.is_suspended(),
                };
                audit::open(lease.repository(), job, &pause, "a cancel that failed")?;
                Err(Error::Failed(format!(
                    "{count} message(s) are cancelled and the others are not, so `{job}` is \
                     paused: {error}"
                )))
            }
            (Some(error), _) => Err(error),
            (None, Some(cause)) => Err(Error::Failed(format!(
                "all {count} message(s) are cancelled, but: {cause}"
            ))),
            (None, None) if open.command == OperatorCommand::Stop => Ok(1),
            (None, None) => Ok(count),
        };
        self.close(open.id, outcome)?;
        control.set_suspended(false);
        Ok(())
    }

    /// A replay is done once its last cycle has ended. Returns whether one was closed.
    pub fn close_replay_if_done(
        &mut self,
        cycles: &RunningCycles<'_, '_>,
        replay_trigger: &mut Trigger,
    ) -> Result<bool> {
        let is_running = cycles
            .iter()
            .any(|cycle| cycle.origin == Origin::Replay && !cycle.is_restart);
        let is_exhausted =
            matches!(replay_trigger, Trigger::Replay(backlog) if backlog.is_exhausted());
        if is_running || !is_exhausted {
            return Ok(false);
        }
        self.close_replay(replay_trigger)?;
        Ok(true)
    }

    fn close_replay(&mut self, replay_trigger: &mut Trigger) -> Result<()> {
        if let (Some(id), Trigger::Replay(backlog)) = (self.replaying.take(), &replay_trigger) {
            self.close(id, Ok(backlog.queued))?;
        }
        *replay_trigger = Trigger::Done;
        Ok(())
    }

    /// Closes the replay that is under way, and those that have not begun.
    fn drop_replays(
        &mut self,
        all_open: &[OpenCommand],
        replay_trigger: &mut Trigger,
    ) -> Result<()> {
        let under_way = self.replaying;
        self.close_replay(replay_trigger)?;
        for open in all_open {
            if matches!(open.command, OperatorCommand::Replay(_)) && Some(open.id) != under_way {
                self.close(open.id, Ok(0))?;
            }
        }
        Ok(())
    }

    /// `pitcher stop` ends the replays if there are any, and otherwise a one-shot run.
    fn stop_is_for_replays(&self) -> Result<bool> {
        // Sending is suspended only if an earlier call chose to stop the replays. That choice
        // stands, even if they have ended by themselves since.
        if self.context.control.is_suspended() {
            return Ok(true);
        }
        let lease = self.context.lease;
        is_replaying(lease.repository(), lease.job())
    }

    fn stop_run(&mut self, id: Uuid) -> Result<()> {
        let job = self.context.lease.job();
        match self.mode {
            RunMode::Serve => {
                let advice =
                    format!("`serve` would go on with `{job}` at once. Use `pitcher pause {job}`");
                self.close(id, Err(Error::Usage(advice)))
            }
            RunMode::CommandsOnly => self.close(id, Ok(0)),
            _ => {
                self.close(id, Ok(1))?;
                self.context.relay.outage_policy.stop.request();
                Ok(())
            }
        }
    }

    /// An outage, a stop or a takeover is not the command's fault, so it stays open for another
    /// try.
    fn is_final(&self, error: &Error) -> bool {
        !error.is_stop()
            && !matches!(error, Error::Unavailable(_) | Error::LeaseLapsed)
            && self.context.lease.check().is_ok()
    }

    fn close(&self, id: Uuid, outcome: Result<usize>) -> Result<()> {
        match outcome {
            Err(error) if !self.is_final(&error) => Err(error),
            outcome => {
                audit::close(self.context.lease.repository(), id, &outcome)?;
                self.context.control.refresh()
            }
        }
    }
}
