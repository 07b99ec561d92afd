//! Whether a job is well.

use std::fmt;
use std::time::Duration;

use serde::{Serialize, Serializer};

use super::Admin;
use crate::config::{FlowSettings, JobSettings};
use crate::error::Result;
use crate::gateway::{GatewayStatus, HealthLevel};
use crate::job::lease;
use crate::repository::{
    CRASHED, Interrupted, NodeView, Overview, Pause, Repository, Streak, Throughput, overview,
    pause_among, throughput,
};

const LONGEST_WAIT_FOR_WORKER: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Serialize)]
pub(crate) struct JobStatus {
    pub job: String,
    pub is_relay: bool,
    pub paused: bool,
    /// Whether urgent rows go out during the pause.
    pub except_urgent: bool,
    /// Whether a pause can let them.
    pub has_urgent: bool,
    pub master: Option<String>,
    pub nodes: Vec<NodeView>,
    pub last_poll_ms_ago: Option<i64>,
    /// The rows that are due in the source, the queued ones included.
    pub backlog: Option<u64>,
    pub queued: i64,
    pub oldest_wait_ms: Option<i64>,
    pub sent_last_minute: i64,
    pub failed_last_minute: i64,
    pub gateways: Vec<GatewayStatus>,
    /// The last failure of an instance that is still open.
    pub failed_execution: Option<i64>,
    pub last_error: Option<String>,
    /// What a monitor should wake someone for.
    pub troubles: Vec<Trouble>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Trouble {
    Paused,
    NoMaster,
    NotPolling,
    /// A message has waited this long, and the relay is failing or getting nothing through.
    Stuck(Duration),
    /// A message has waited this long behind others.
    Late(Duration),
    /// Its messages end unsent, and none is accepted.
    Unsent(String),
    Unreachable(String),
    NoWorker,
    /// A job of steps was stopped in this execution, and has not been restarted.
    Stopped(i64),
    Failed(String),
    /// Rows still go out, but something in the source needs a person.
    Warning(String),
}

impl fmt::Display for Trouble {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let waited = |age| {
            format!(
                "a message has waited for over {}",
                humantime::format_duration(age)
            )
        };
        match self {
            Self::Paused => write!(out, "it is paused"),
            Self::NoMaster => write!(out, "no node is its master"),
            Self::NotPolling => write!(out, "its master is not polling"),
            Self::Stuck(age) => write!(out, "{}, and is stuck", waited(*age)),
            Self::Late(age) => write!(out, "{} behind others", waited(*age)),
            Self::Unreachable(cause) => write!(out, "{cause}"),
            Self::NoWorker => write!(out, "no worker takes its steps. Start `pitcher worker`"),
            Self::Stopped(id) => write!(
                out,
                "execution {id} was stopped. Run `pitcher restart-failed`, or `pitcher abandon {id}`"
            ),
            Self::Warning(text) | Self::Unsent(text) => write!(out, "{text}"),
            Self::Failed(cause) => write!(out, "it failed: {cause}"),
        }
    }
}

impl Serialize for Trouble {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

impl JobStatus {
    /// The troubles that show a relay that cannot get on, although nobody asked it to stop.
    pub fn faults(&self) -> impl Iterator<Item = &Trouble> {
        let is_fault = |trouble: &&Trouble| {
            matches!(
                trouble,
                Trouble::NoMaster
                    | Trouble::NotPolling
                    | Trouble::Stuck(_)
                    | Trouble::Unsent(_)
                    | Trouble::Unreachable(_)
            )
        };
        self.troubles
            .iter()
            .filter(is_fault)
            .filter(|_| self.is_relay)
    }
}

impl Admin {
    /// `max_age` is how long a message may wait and how late a poll may be, if not the job's `stuck_after`.
    pub fn status(&self, job: &str, max_age: Option<Duration>) -> Result<JobStatus> {
        let repository = self.repository()?;
        let overview = overview::load(&repository, job, &lease::of_schedule(job))?;
        let spans = throughput::load(&repository, job, 2000, 30)?;
        let last_minute = Throughput {
            sent: spans.iter().map(|span| span.sent).sum(),
            failed: spans.iter().map(|span| span.failed).sum(),
        };
        let master = overview.nodes.iter().find(|node| node.role == "master");
        let pause = pause_among(&overview.open_commands);
        let relay = self.config().relays.get(job);
        let mut status = JobStatus {
            job: job.to_owned(),
            is_relay: relay.is_some(),
            paused: pause.is_some(),
            except_urgent: pause == Some(Pause::ExceptUrgent),
            has_urgent: relay.is_some_and(JobSettings::polls_for_urgent),
            master: master.map(|node| node.name.clone()),
            last_poll_ms_ago: master
                .filter(|_| relay.is_some_and(|relay| relay.schedule.is_none()))
                .map(|node| node.polled_ms_ago),
            nodes: overview
                .nodes
                .chunk_by(|a, b| (&a.role, &a.name) == (&b.role, &b.name))
                .map(|same| same[0].clone())
                .collect(),
            backlog: None,
            queued: overview.queued,
            oldest_wait_ms: overview.oldest_queued_ms,
            sent_last_minute: last_minute.sent,
            failed_last_minute: last_minute.failed,
            gateways: gateways(&overview),
            failed_execution: overview
                .failure
                .as_ref()
                .map(|failure| failure.execution_id),
            last_error: overview.failure.map(|failure| failure.cause),
            troubles: Vec::new(),
        };
        if let Some(settings) = relay {
            let max_age = max_age.unwrap_or(settings.stuck_after);
            self.judge_relay(&mut status, settings, &repository, max_age);
            status.troubles.extend(
                master
                    .and_then(|node| node.stranded.clone())
                    .map(Trouble::Warning),
            );
            judge_streaks(&mut status, &overview.streaks, max_age);
            status.troubles.extend(mostly_unsent(last_minute, &spans));
        } else if let Some(flow) = self.config().flows.get(job) {
            judge_flow(
                &mut status,
                flow,
                &repository,
                max_age.unwrap_or(LONGEST_WAIT_FOR_WORKER),
            )?;
        }
        Ok(status)
    }

    /// What keeps a relay from getting on.
    pub fn health(&self, job: &str) -> Vec<Trouble> {
        match self.status(job, None) {
            Ok(status) => status.faults().cloned().collect(),
            Err(error) => vec![Trouble::Unreachable(error.to_string())],
        }
    }

    /// How many rows are waiting, and how long the oldest has.
    pub fn backlog(&self, job: &str) -> Result<(u64, Option<Duration>)> {
        self.with_relay(job, |relay| {
            Ok((relay.source.count()?, relay.source.oldest_wait()?))
        })
    }

    /// What a person should mend in a relay's source before it does harm.
    pub fn source_warnings(&self, job: &str) -> Result<Vec<String>> {
        self.with_relay(job, |relay| relay.source.warnings())
    }

    fn judge_relay(
        &self,
        status: &mut JobStatus,
        settings: &JobSettings,
        repository: &Repository,
        max_age: Duration,
    ) {
        let is_over = |millis: Option<i64>, limit: Duration| {
            millis.is_some_and(|millis| millis as f64 > limit.as_secs_f64() * 1000.0)
        };
        if let Some(open_for) = settings.since_window_opened() {
            status.oldest_wait_ms = status
                .oldest_wait_ms
                .map(|waited| waited.min(open_for.as_millis() as i64));
        }
        let is_moving = status.gateways.iter().any(|gateway| {
            gateway
                .last_pass_ms_ago
                .is_some_and(|ago| u128::from(ago) < max_age.as_millis())
        });
        let is_stuck =
            is_over(status.oldest_wait_ms, max_age) && (status.last_error.is_some() || !is_moving);
        let backlog = self.backlog(&status.job);
        if let Ok((rows, oldest)) = backlog {
            status.backlog = Some(rows);
            status.oldest_wait_ms = status
                .oldest_wait_ms
                .max(oldest.map(|age| age.as_millis() as i64));
        }
        // The ages leave out the rows that wait for the window, but a source of one's own knows of no window.
        let should_send =
            !status.paused && (settings.window_for.is_some() || !settings.is_outside_window());
        let poll_limit = max_age.saturating_add(settings.poll_interval + repository.heartbeat());
        // Between the fires of a schedule, rows are meant to wait.
        let is_late = is_over(status.oldest_wait_ms, max_age)
            && (settings.schedule.is_none() || status.queued > 0);
        // A pause or a window may let some rows through, and the age of the others says nothing about those.
        let is_cut_off = status.queued > 0
            && (!status.paused || status.except_urgent)
            && status
                .gateways
                .iter()
                .any(|gateway| is_over(Some(gateway.failing_ms as i64), max_age));
        status.troubles = Vec::from_iter(
            [
                status.paused.then_some(Trouble::Paused),
                status.master.is_none().then_some(Trouble::NoMaster),
                (should_send && is_late || is_cut_off).then_some(if is_stuck || is_cut_off {
                    Trouble::Stuck(max_age)
                } else {
                    Trouble::Late(max_age)
                }),
                (!status.paused && !is_moving && is_over(status.last_poll_ms_ago, poll_limit))
                    .then_some(Trouble::NotPolling),
                backlog
                    .err()
                    .map(|error| Trouble::Unreachable(error.to_string())),
            ]
            .into_iter()
            .flatten(),
        );
        // A source that is away is among the troubles already.
        if status.backlog.is_some() {
            match self.source_warnings(&status.job) {
                Ok(warnings) => status
                    .troubles
                    .extend(warnings.into_iter().map(Trouble::Warning)),
                Err(error) => status
                    .troubles
                    .push(Trouble::Unreachable(error.to_string())),
            }
        }
    }
}

/// A gateway that only rejects works, as far as its sender can tell. This says otherwise.
fn judge_streaks(status: &mut JobStatus, streaks: &[Streak], max_age: Duration) {
    let is_trouble = |streak: &&Streak| {
        streak.engages_brake()
            || streak.unsent >= Streak::SUSPICIOUS && streak.since.elapsed() >= max_age
    };
    for streak in streaks.iter().filter(is_trouble) {
        status
            .troubles
            .insert(0, Trouble::Unsent(streak.to_string()));
        for gateway in status
            .gateways
            .iter_mut()
            .filter(|gateway| gateway.name == streak.gateway && gateway.failure.is_none())
        {
            gateway.state = HealthLevel::Failing;
            gateway.failure = Some(streak.last_reason.clone());
        }
    }
}

/// The brake misses a gateway that accepts a message now and then, and this does not. `spans` are
/// the parts of the last minute, so that the trouble ends as soon as most messages are sent again.
fn mostly_unsent(last_minute: Throughput, spans: &[Throughput]) -> Option<Trouble> {
    let Throughput { sent, failed } = last_minute;
    let latest = spans.iter().rfind(|span| **span != Throughput::default())?;
    // With only a few sent, the failures are one streak that has just ended, and not a mixture.
    let is_mixed = sent >= 5 && failed >= Streak::SUSPICIOUS as i64;
    (is_mixed && failed > sent * 2 && latest.failed > latest.sent).then(|| {
        Trouble::Warning(format!(
            "most of its messages end unsent: {failed} of {} in the last minute. See `pitcher messages`",
            sent + failed
        ))
    })
}

fn judge_flow(
    status: &mut JobStatus,
    flow: &FlowSettings,
    repository: &Repository,
    max_age: Duration,
) -> Result<()> {
    for interrupted in overview::interrupted(repository, &flow.name)? {
        match interrupted {
            Interrupted::Crashed(id) => {
                (status.failed_execution, status.last_error) =
                    (Some(id), Some(format!("it crashed: {CRASHED}")))
            }
            Interrupted::Stopped(id) => status.troubles.push(Trouble::Stopped(id)),
        }
    }
    status
        .troubles
        .extend(status.last_error.clone().map(Trouble::Failed));
    status
        .troubles
        .extend((flow.schedule.is_some() && status.master.is_none()).then_some(Trouble::NoMaster));
    status.troubles.extend(
        overview::lacks_worker(repository, &flow.name, max_age)?.then_some(Trouble::NoWorker),
    );
    Ok(())
}

/// What the nodes say of each gateway. Where workers disagree, the worse word stands.
fn gateways(overview: &Overview) -> Vec<GatewayStatus> {
    let reports = overview
        .nodes
        .iter()
        .filter_map(|node| serde_json::from_str::<Vec<GatewayStatus>>(&node.gateways).ok());
    let mut all: Vec<GatewayStatus> = reports.flatten().collect();
    all.sort_by_key(|gateway| (gateway.name.clone(), gateway.state));
    all.dedup_by(|a, b| a.name == b.name);
    all
}
