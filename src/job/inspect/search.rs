//! What became of a message, wherever it is now.

use std::collections::HashSet;
use std::time::Duration;

use chrono::{DateTime, Local, Utc};
use serde::Serialize;
use uuid::Uuid;

use crate::config::JobSettings;
use crate::error::Result;
use crate::job::Pitcher;
use crate::logs::{mask_in_key, mask_recipient};
use crate::message::Message;
use crate::repository::{Repository, ResultFilter};
use crate::step::Waiting;
use crate::template::{Variables, e164};

const WAITING: &str = "WAITING";
const QUEUED: &str = "QUEUED";

#[derive(Debug, clap::Args)]
pub(crate) struct Search {
    /// Whom it is for; a phone number may be spelt in any way
    #[arg(long)]
    to: Option<String>,
    /// The key of its row
    #[arg(long)]
    key: Option<String>,
    /// Its message id
    #[arg(long)]
    id: Option<Uuid>,
    /// Only those with this status
    #[arg(long, ignore_case = true, value_parser = [WAITING, QUEUED, "SENT", "REJECTED", "FAILED", "EXPIRED", "CANCELLED", "UNKNOWN"])]
    status: Option<String>,
    /// How far back to look in the results
    #[arg(long, default_value = "24h", value_parser = humantime::parse_duration)]
    since: Duration,
    /// How many to list from each of the source, the queue and the results
    #[arg(long, default_value_t = 20)]
    limit: usize,
}

/// It holds no message text, and no whole recipient.
#[derive(Debug, Serialize)]
pub(crate) struct Sighting {
    pub job: String,
    pub key: String,
    pub message_id: Option<Uuid>,
    pub read_at: Option<DateTime<Local>>,
    pub to: Option<String>,
    pub status: String,
    /// What the gateway answered, or why it waits.
    pub detail: String,
}

impl Search {
    pub fn needs_recipient(&self) -> bool {
        self.to.is_some()
    }

    fn wants(&self, status: &str) -> bool {
        self.status.as_ref().is_none_or(|wanted| wanted.eq_ignore_ascii_case(status))
    }
}

struct Finder<'a> {
    search: &'a Search,
    job: &'a JobSettings,
    repository: &'a Repository,
    recipient: Variables,
    /// Why a message that has no outcome waits.
    hold_up: String,
}

impl Pitcher {
    /// Looks in the direction that rows travel, so that one on its way is not missed.
    pub(crate) fn find_messages(
        &self,
        repository: &Repository,
        job: &JobSettings,
        search: &Search,
    ) -> Result<Vec<Sighting>> {
        let overview = repository.overview(&job.name, &job.name)?;
        let hold_up = match overview.last_error {
            _ if overview.paused => "the job is paused".to_owned(),
            _ if matches!(job.window_now(), Some(Err(_))) => "the sending window is closed".to_owned(),
            Some(error) => error,
            None if overview.master.is_none() => "no node is running the job".to_owned(),
            None => "its turn has not come".to_owned(),
        };
        let finder = Finder { search, job, repository, recipient: job.recipient.iter().collect(), hold_up };
        let mut found = Vec::new();
        if search.wants(WAITING) && search.id.is_none() {
            found = finder.in_source(Waiting::new(&self.relay(job, &self.one_shot())?))?;
        }
        let (queued, stored) = (finder.in_queue()?, finder.in_results()?);
        found.extend(
            queued.into_iter().filter(|one| stored.iter().all(|stored| stored.message_id != one.message_id)),
        );
        found.extend(stored);
        Ok(found)
    }
}

impl Finder<'_> {
    fn in_source(&self, waiting: Waiting<'_>) -> Result<Vec<Sighting>> {
        let mut held = HashSet::new();
        for (instance_id, number, _) in self.repository.queued(&self.job.name)? {
            let Some(chunk) = self.repository.load_chunk(instance_id, number)? else { continue };
            held.extend(chunk.holders(false).map(|message| message.row.key.clone()));
        }
        let sight = |message: Message| {
            let sighting =
                self.sight(None, message.row.key.to_string(), message.payload(), WAITING, &self.hold_up);
            sighting.filter(|_| !held.contains(&message.row.key))
        };
        waiting.filter_map(|message| message.map(sight).transpose()).take(self.search.limit).collect()
    }

    fn in_queue(&self) -> Result<Vec<Sighting>> {
        let mut found = Vec::new();
        for (instance_id, number, _) in self.repository.queued(&self.job.name)? {
            let Some(chunk) = self.repository.load_chunk(instance_id, number)? else { continue };
            let unrecorded =
                chunk.messages.iter().zip(&chunk.progress).filter(|(_, progress)| !progress.recorded);
            let sightings = unrecorded.filter_map(|(message, progress)| {
                let outcome = progress.outcome.as_ref();
                let (status, detail) = outcome
                    .map_or((QUEUED, &*self.hold_up), |outcome| (outcome.status.name(), &outcome.response));
                self.sight(Some(message.id), message.row.key.to_string(), message.payload(), status, detail)
            });
            found.extend(sightings.take(self.search.limit - found.len()));
        }
        Ok(found)
    }

    fn in_results(&self) -> Result<Vec<Sighting>> {
        const PAGE: usize = 200;
        let Search { to, key, id, status, since, limit } = self.search;
        let status = status.as_ref().map(|status| status.to_uppercase());
        let filter = ResultFilter {
            id: *id,
            key: key.as_deref(),
            status: status.as_deref(),
            payload: to.as_deref().map(any_spelling),
            read_since_ms: (Utc::now().timestamp_millis() as u128).saturating_sub(since.as_millis()) as u64,
        };
        let (mut found, mut before) = (
            Vec::new(),
            Some(Uuid::max()).filter(|_| ![Some(WAITING), Some(QUEUED)].contains(&filter.status)),
        );
        while let Some(id) = before.filter(|_| found.len() < *limit) {
            let page = self.repository.results(&self.job.name, &filter, id, PAGE)?;
            before = page.get(PAGE - 1).map(|last| last.id);
            found.extend(page.into_iter().filter_map(|result| {
                let detail = [result.response, result.receipt].join(" ");
                self.sight(Some(result.id), result.key, &result.payload, &result.status, detail.trim())
            }));
        }
        found.truncate(*limit);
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
    ) -> Option<Sighting> {
        let search = self.search;
        if !search.wants(status)
            || search.id.is_some_and(|wanted| Some(wanted) != id)
            || search.key.as_ref().is_some_and(|wanted| *wanted != key)
        {
            return None;
        }
        let to = self
            .job
            .recipient
            .as_ref()
            .and_then(|column| self.recipient.over(payload, Uuid::nil()).text(column).ok());
        if search.to.as_deref().is_some_and(|wanted| to.as_deref().map(canonical) != Some(canonical(wanted)))
        {
            return None;
        }
        let read_at = id.and_then(|id| id.get_timestamp()).map(|time| time.to_unix());
        Some(Sighting {
            job: self.job.name.clone(),
            key: mask_in_key(key, to.as_deref()),
            message_id: id,
            read_at: read_at
                .and_then(|(seconds, nanos)| DateTime::from_timestamp(seconds as i64, nanos))
                .map(Into::into),
            to: to.as_deref().map(mask_recipient),
            status: status.to_owned(),
            detail: detail.to_owned(),
        })
    }
}

fn canonical(recipient: &str) -> String {
    e164(recipient).unwrap_or_else(|| recipient.trim().to_owned())
}

/// A LIKE pattern of its last letters and digits, which no prefix, dash or JSON escape changes.
fn any_spelling(recipient: &str) -> String {
    let characters: Vec<char> = canonical(recipient).chars().filter(char::is_ascii_alphanumeric).collect();
    let last = &characters[characters.len().saturating_sub(8)..];
    last.iter().flat_map(|character| ['%', *character]).chain(['%']).collect()
}
