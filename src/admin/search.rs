//! What became of a message, wherever it is now.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use chrono::{DateTime, Local, Utc};
use serde::Serialize;
use uuid::Uuid;

use super::Admin;
use crate::config::JobSettings;
use crate::error::Result;
use crate::message::{Key, Message, Status, time_of};
use crate::privacy::mask;
use crate::relay::{Relay, waiting_messages};
use crate::repository::{
    Overview, QueuedChunk, Repository, ResultFilter, chunk, overview, pause_among,
};
use crate::source::Narrowing;

const WAITING: &str = "WAITING";
const QUEUED: &str = "QUEUED";
/// For the few searches that no index serves.
const LONGEST_SEARCH: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub(crate) struct Search {
    /// Whom it is for; a phone number may be spelt in any way
    #[arg(long)]
    pub to: Option<String>,
    /// The key of its row
    #[arg(long)]
    pub key: Option<String>,
    /// Its message id
    #[arg(long)]
    pub id: Option<Uuid>,
    /// Only those with this status
    #[arg(long, ignore_case = true, value_parser = statuses())]
    pub status: Option<String>,
    /// Of the results, only those that ended within this time
    #[arg(long, value_parser = humantime::parse_duration)]
    pub since: Option<Duration>,
    /// How many to list from each of the source, the queue and the results
    #[arg(long, default_value_t = 20)]
    pub limit: usize,
}

fn statuses() -> Vec<&'static str> {
    [WAITING, QUEUED]
        .into_iter()
        .chain(Status::ALL.map(Status::name))
        .chain(["DELIVERED", "UNDELIVERED"])
        .collect()
}

/// The time that long ago, unless that is before all time.
pub(crate) fn ago(age: Duration) -> Option<DateTime<Utc>> {
    Utc::now()
        .checked_sub_signed(chrono::TimeDelta::from_std(age).ok()?)
        .filter(|time| time.timestamp() > 0)
}

/// It holds no whole recipient, and nothing that is redacted.
#[derive(Debug, Serialize)]
pub(crate) struct MessageView {
    pub job: String,
    pub key: String,
    pub message_id: Option<Uuid>,
    pub read_at: Option<DateTime<Local>>,
    pub to: Option<String>,
    pub status: String,
    /// What the gateway answered, or why it waits.
    pub detail: String,
    /// Whether it is a replay.
    pub is_replay: bool,
    /// Why it cannot be replayed.
    pub no_replay: Option<String>,
    /// The row as JSON, if the job says which column to mask. Only the dashboard shows it.
    #[serde(skip)]
    pub payload: Option<String>,
}

#[derive(Debug, Default)]
pub(crate) struct FoundMessages {
    pub views: Vec<MessageView>,
    /// Why there may be more than these.
    pub caveats: Vec<String>,
}

impl Admin {
    /// Searches one relay, or all.
    pub fn find_messages(&self, job: Option<&str>, search: &Search) -> Result<FoundMessages> {
        let config = self.config();
        let jobs = job.map_or_else(
            || Ok(config.relays.values().collect()),
            |job| config.relay(job).map(|job| vec![job]),
        )?;
        if let Some(job) = jobs
            .iter()
            .find(|job| search.to.is_some() && job.recipient.is_none())
        {
            return Err(job.location.error(
                "--to needs the column that holds the recipient. Set `recipient`, or name another job",
            ));
        }
        let (repository, mut found, mut caveats) = (self.repository()?, Vec::new(), Vec::new());
        for job in jobs {
            let finder = Finder {
                search,
                job,
                repository: &repository,
                to: search.to.as_deref().map(|to| job.privacy.canonical(to)),
                status: search.status.as_deref().map(str::to_uppercase),
                overview: overview::load(&repository, &job.name, &job.name)?,
            };
            let mut held = HashSet::new();
            let queued = finder.in_queue(&mut held)?;
            if finder.wants(WAITING) && search.id.is_none() {
                match self.with_relay(&job.name, |relay| finder.in_source(relay, &held)) {
                    Ok(waiting) => found.extend(waiting),
                    Err(error) => caveats.push(format!(
                        "{}: its source was not searched: {}",
                        job.name, error
                    )),
                }
            }
            // The results come last, so that a message on its way there is not missed.
            let deadline = Instant::now() + LONGEST_SEARCH;
            let stored = finder.in_results(deadline)?;
            if Instant::now() > deadline {
                caveats.push(format!(
                    "{}: its older results were not searched, since that took too long. Name a key or an id",
                    job.name
                ));
            }
            if !job.save_results {
                caveats.push(format!(
                    "{}: it keeps no result of a message that was sent",
                    job.name
                ));
            }
            let is_stored = |one: &MessageView| {
                !one.is_replay
                    && stored
                        .iter()
                        .any(|stored| stored.message_id == one.message_id)
            };
            found.extend(queued.into_iter().filter(|one| !is_stored(one)));
            found.extend(stored);
        }
        Ok(FoundMessages {
            views: found,
            caveats,
        })
    }
}

struct Finder<'a> {
    search: &'a Search,
    job: &'a JobSettings,
    repository: &'a Repository,
    to: Option<String>,
    status: Option<String>,
    overview: Overview,
}

impl Finder<'_> {
    fn wants(&self, status: &str) -> bool {
        self.status.as_ref().is_none_or(|wanted| wanted == status)
    }

    /// Why a message that has no outcome waits.
    fn hold_up(&self, message: &Message) -> String {
        let overview = &self.overview;
        if pause_among(&overview.open_commands).is_some() {
            return "the job is paused".to_owned();
        }
        if message.row.windowed && self.job.is_outside_window() {
            return "the sending window is closed".to_owned();
        }
        match (
            overview
                .streaks
                .iter()
                .find(|streak| streak.engages_brake()),
            &overview.failure,
        ) {
            (Some(streak), _) => streak.to_string(),
            (_, Some(failure)) => failure.cause.clone(),
            _ if overview.nodes.is_empty() => "no node is running the job".to_owned(),
            _ => "its turn has not come".to_owned(),
        }
    }

    /// Also gathers the keys of the rows that are queued.
    fn in_queue(&self, held: &mut HashSet<Key>) -> Result<Vec<MessageView>> {
        let mut found = Vec::new();
        for QueuedChunk {
            instance_id,
            number,
            ..
        } in chunk::all_queued(self.repository, &self.job.name)?
        {
            let Some(chunk) = chunk::load(self.repository, instance_id, number)? else {
                continue;
            };
            held.extend(
                chunk
                    .unsettled_rows()
                    .map(|message| message.row.key.clone()),
            );
            let unrecorded = chunk
                .messages
                .iter()
                .zip(&chunk.progress)
                .filter(|(_, progress)| !progress.recorded);
            let views = unrecorded.filter_map(|(message, progress)| {
                let (status, detail) = match (&progress.outcome, &progress.last_response) {
                    (Some(outcome), _) => (outcome.status.name(), outcome.response.to_string()),
                    (_, Some(response)) => (
                        QUEUED,
                        format!("{}; it was told: {response}", self.hold_up(message)),
                    ),
                    _ => (QUEUED, self.hold_up(message)),
                };
                let view = self.sight(
                    Some(message.id),
                    message.row.key.to_string(),
                    message.payload(),
                    status,
                    &detail,
                )?;
                Some(MessageView {
                    is_replay: message.replay_of().is_some(),
                    ..view
                })
            });
            found.extend(views.take(self.search.limit - found.len()));
        }
        Ok(found)
    }

    fn in_source(&self, relay: &Relay, held: &HashSet<Key>) -> Result<Vec<MessageView>> {
        let recipient = self
            .job
            .recipient
            .as_ref()
            .zip(self.to.as_deref())
            .map(|(column, to)| (column.name(), to));
        let searched = match self.job.source {
            Some(_) => relay.narrowed(&Narrowing::Search {
                key: self.search.key.as_deref(),
                recipient,
            })?,
            None => relay.clone(),
        };
        let sight = |message: Message| {
            let view = self.sight(
                None,
                message.row.key.to_string(),
                message.payload(),
                WAITING,
                &self.hold_up(&message),
            );
            Some((view.filter(|_| !held.contains(&message.row.key))?, message))
        };
        let found =
            waiting_messages(&searched).filter_map(|message| message.map(sight).transpose());
        let (mut found, messages): (Vec<_>, Vec<_>) =
            found.take(self.search.limit).collect::<Result<_>>()?;
        if !messages.is_empty() {
            for (view, is_due) in found
                .iter_mut()
                .zip(relay.source.still_there(&Vec::from_iter(&messages))?)
            {
                if !is_due {
                    "its `send_at` has not come, or it does not match `where`"
                        .clone_into(&mut view.detail);
                }
            }
        }
        Ok(found)
    }

    fn in_results(&self, deadline: Instant) -> Result<Vec<MessageView>> {
        let mut found = Vec::new();
        let filter = ResultFilter {
            id: self.search.id,
            key: self.search.key.as_deref(),
            status: self.status.as_deref(),
            recipient: self.to.as_deref(),
            since: self.search.since.and_then(ago),
            deadline: Some(deadline),
            ..ResultFilter::default()
        };
        crate::repository::search::each_result(
            self.repository,
            &self.job.name,
            &filter,
            |result| {
                let detail = [result.response, result.receipt].join(" ");
                let view = self.sight(
                    Some(result.id),
                    result.key,
                    &result.payload,
                    &result.status,
                    detail.trim(),
                );
                found.extend(view.map(|view| MessageView {
                    is_replay: result.is_replay,
                    no_replay: result.no_replay,
                    ..view
                }));
                if found.len() < self.search.limit {
                    ControlFlow::Continue(())
                } else {
                    ControlFlow::Break(())
                }
            },
        )?;
        found.truncate(self.search.limit);
        Ok(found)
    }

    /// `None` unless the search is for this message.
    fn sight(
        &self,
        id: Option<Uuid>,
        key: String,
        payload: &str,
        status: &str,
        detail: &str,
    ) -> Option<MessageView> {
        let (search, job) = (self.search, self.job);
        if !self.wants(status)
            || search.id.is_some_and(|wanted| Some(wanted) != id)
            || search.key.as_ref().is_some_and(|wanted| *wanted != key)
        {
            return None;
        }
        let to = job.privacy.recipient_of(payload);
        if self.to.is_some() && to.as_deref().map(|to| job.privacy.canonical(to)) != self.to {
            return None;
        }
        // `redact` may be newer than the result.
        let censor = job.privacy.censor_for(payload);
        Some(MessageView {
            job: job.name.clone(),
            key: censor.clean(&key),
            message_id: id,
            read_at: id.and_then(time_of).map(Into::into),
            status: status.to_owned(),
            detail: censor.clean(detail),
            is_replay: false,
            no_replay: None,
            payload: to
                .is_some()
                .then(|| censor.clean(&job.privacy.redacted(payload))),
            to: to.as_deref().map(mask),
        })
    }
}
