//! What a master does about the instructions that operators leave in the repository.

use std::sync::atomic::Ordering;

use uuid::Uuid;

use super::{Goal, REPLAY, Supervisor};
use crate::error::{Error, Result};
use crate::job::cancellation::Cancellation;
use crate::job::intake::Trigger;
use crate::job::replay::Replaying;
use crate::repository::{Action, Instruction, Origin};

/// The instructions that take a while, and are under way.
pub(super) struct Duties<'e> {
    cancellation: Option<(Uuid, Cancellation<'e>)>,
    replay: Option<Uuid>,
    /// The pause that the log has told of.
    pause: Option<Uuid>,
    is_daemon: bool,
    has_own_work: bool,
}

impl Duties<'_> {
    pub fn new(goal: &Goal<'_>) -> Self {
        let (is_daemon, has_own_work) = (matches!(goal, Goal::Serve(_)), !matches!(goal, Goal::Obey));
        Self { cancellation: None, replay: None, pause: None, is_daemon, has_own_work }
    }
}

impl Supervisor<'_, '_> {
    /// Does a little of what is open. Says whether there was anything that it could do.
    pub(super) fn obey(&mut self) -> Result<bool> {
        let open = self.relay.instructions.as_ref().map(|open| open.get().clone()).unwrap_or_default();
        self.announce_pause(&open);
        if let Some((id, mut cancellation)) = self.duties.cancellation.take() {
            self.lease.node().note_poll();
            match cancellation.go_on() {
                Ok(true) => self.duties.cancellation = Some((id, cancellation)),
                done => self.conclude_cancellation(id, done.map(|_| cancellation.ended))?,
            }
            return Ok(true);
        }
        for Instruction { id, action } in open {
            match action {
                Action::Cancel { .. } | Action::Abandon { .. } => {
                    return self.begin_cancellation(id, &action);
                }
                Action::Replay(replay) if self.duties.replay.is_none() => {
                    match Replaying::find(self.lease.repository(), self.lease.job(), &replay) {
                        Ok(found) => {
                            (self.duties.replay, self.intakes[REPLAY].trigger) =
                                (Some(id), Trigger::Replay(found.into()))
                        }
                        Err(error) => self.conclude(id, Err(error))?,
                    }
                }
                Action::Restart => {
                    let restarted = self.restarts.hurry();
                    self.conclude(id, Ok(restarted))?;
                }
                Action::Stop => {
                    let stopped = self.stop()?;
                    self.conclude(id, stopped)?;
                }
                _ => continue,
            }
            return Ok(true);
        }
        self.conclude_replay(false)
    }

    fn announce_pause(&mut self, open: &[Instruction]) {
        let (job, pause) =
            (self.lease.job(), open.iter().rfind(|open| matches!(open.action, Action::Pause { .. })));
        let id = pause.map(|pause| pause.id);
        if self.duties.has_own_work && std::mem::replace(&mut self.duties.pause, id) != id {
            match pause {
                Some(_) => log::warn!("{job}: paused until `pitcher resume {job}`"),
                None => log::info!("{job}: resumed"),
            }
        }
    }

    fn begin_cancellation(&mut self, id: Uuid, action: &Action) -> Result<bool> {
        self.relay.is_clearing.store(true, Ordering::SeqCst);
        if !self.running.is_empty() {
            return Ok(false);
        }
        self.claim()?;
        let mut cancellation = Cancellation::new(self.relay, self.lease, self.reader, self.order);
        let begun = match action {
            Action::Abandon { execution } => cancellation.abandon(*execution),
            Action::Cancel { condition } => cancellation.begin(condition),
            _ => Ok(()),
        };
        match begun {
            Ok(()) => self.duties.cancellation = Some((id, cancellation)),
            Err(error) => self.conclude(id, Err(error))?,
        }
        self.restarts.start_over(self.lease, |_| false)?;
        self.stuck_rows.clear();
        self.relay.is_clearing.store(false, Ordering::SeqCst);
        Ok(true)
    }

    fn conclude_cancellation(&mut self, id: Uuid, outcome: Result<usize>) -> Result<()> {
        self.conclude(id, outcome)?;
        self.restarts.start_over(self.lease, |id| self.running.contains_key(&id))
    }

    /// A replay is done once its last cycle has ended, or at once when it is `cut_short`.
    pub(super) fn conclude_replay(&mut self, cut_short: bool) -> Result<bool> {
        let (Some(id), Trigger::Replay(replaying)) = (self.duties.replay, &self.intakes[REPLAY].trigger)
        else {
            return Ok(false);
        };
        let is_running =
            self.running.values().any(|running| running.origin == Origin::Replay && !running.is_restart);
        if !cut_short && (is_running || !replaying.is_exhausted()) {
            return Ok(false);
        }
        self.conclude(id, Ok(replaying.queued))?;
        (self.duties.replay, self.intakes[REPLAY].trigger) = (None, Trigger::Done);
        Ok(true)
    }

    /// Ends a replay if there is one, and otherwise a one-shot run. Counts what it ended.
    fn stop(&mut self) -> Result<Result<usize>> {
        let job = self.lease.job();
        Ok(match (self.conclude_replay(true)?, &self.duties) {
            (true, _) => Ok(1),
            (_, Duties { is_daemon: true, .. }) => Err(Error::Usage(format!(
                "`serve` would go on with `{job}` at once. Use `pitcher pause {job}`"
            ))),
            (_, Duties { has_own_work: false, .. }) => Ok(0),
            _ => {
                self.relay.patience.stop.request();
                Ok(1)
            }
        })
    }

    /// An outage or a stop is no outcome: the instruction then stays open for the next try.
    fn conclude(&mut self, id: Uuid, outcome: Result<usize>) -> Result<()> {
        match outcome {
            Ok(_) | Err(Error::Usage(_) | Error::Failed(_) | Error::AlreadyComplete(_)) => {
                self.lease.repository().conclude(id, &outcome)?;
                self.relay.instructions.iter().try_for_each(|instructions| instructions.refresh())
            }
            Err(error) => Err(error),
        }
    }
}
