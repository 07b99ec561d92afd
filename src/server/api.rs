//! What the dashboard's pages ask for. It is not a public interface: programs use the commands' `--json`.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Query, State};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::board::Board;
use crate::admin::{CommandRequest, Search, ago};
use crate::error::{Error, Result};
use crate::privacy::clean_json;
use crate::repository::{
    BatchStatus, ExecutionFilter, Node, OperatorCommand, Replay, audit, throughput,
};

const ROWS: usize = 50;
const POINTS: usize = 90;

type Shared = State<Arc<Board>>;

pub(super) fn routes() -> Router<Arc<Board>> {
    Router::new()
        .route("/api/overview", get(overview))
        .route("/api/executions", get(executions))
        // A POST keeps the recipient out of a proxy's log.
        .route("/api/messages", post(messages))
        .route("/api/replayable", post(replayable))
        .route("/api/orders", post(order))
}

/// Every answer with text from the repository goes through here.
fn cleaned(mut value: Value) -> Json<Value> {
    clean_json(&mut value);
    Json(value)
}

#[derive(Deserialize)]
struct Span {
    minutes: u16,
}

async fn overview(State(board): Shared, Query(span): Query<Span>) -> Response {
    board.answer(move |board| {
        let point_ms = i64::from(span.minutes.max(3)) * 60_000 / POINTS as i64;
        let (repository, mut jobs) = (board.admin.repository()?, Vec::new());
        for status in board.statuses()? {
            let mut job = json!(status);
            job["throughput"] = json!(throughput::load(&repository, &status.job, point_ms, POINTS)?);
            jobs.push(job);
        }
        let audit = audit::entries(&repository, None)?;
        let mut answer = cleaned(json!({ "node": Node::this_process().label(), "point_ms": point_ms, "jobs": jobs, "audit": audit }));
        // An operator's user@host only looks like an e-mail address.
        for (place, entry) in audit.into_iter().enumerate() {
            answer["audit"][place]["operator"] = entry.operator.into();
        }
        Ok(answer)
    }).await
}

#[derive(Deserialize)]
struct Listing {
    id: Option<i64>,
    job: Option<String>,
    status: Option<BatchStatus>,
}

async fn executions(
    State(board): Shared,
    Query(Listing { id, job, status }): Query<Listing>,
) -> Response {
    let filter = ExecutionFilter {
        id,
        job,
        status,
        limit: Some(ROWS),
        ..ExecutionFilter::default()
    };
    board
        .answer(move |board| {
            let now = chrono::Local::now().naive_local();
            Ok(cleaned(
                json!({ "now": now, "executions": board.admin.executions(&filter)? }),
            ))
        })
        .await
}

#[derive(Deserialize)]
struct Wanted {
    job: Option<String>,
    to: Option<String>,
    key: Option<String>,
    id: Option<Uuid>,
    status: Option<String>,
    since_hours: Option<u16>,
}

impl Wanted {
    fn since(&self) -> Option<Duration> {
        self.since_hours
            .map(|hours| Duration::from_hours(hours.into()))
    }
}

async fn messages(State(board): Shared, Json(wanted): Json<Wanted>) -> Response {
    let since = wanted.since();
    let Wanted {
        job,
        to,
        key,
        id,
        status,
        ..
    } = wanted;
    board
        .answer(move |board| {
            let found = board.admin.find_messages(
                job.as_deref(),
                &Search {
                    to,
                    key,
                    id,
                    status,
                    since,
                    limit: ROWS,
                },
            )?;
            let views = Value::from_iter(found.views.into_iter().map(|view| {
                let mut shown = json!(view);
                shown["payload"] = view.payload.into();
                shown
            }));
            Ok(cleaned(
                json!({ "sightings": views, "caveats": found.caveats }),
            ))
        })
        .await
}

/// Counts, and returns the order that would replay just those.
async fn replayable(State(board): Shared, Json(wanted): Json<Wanted>) -> Response {
    let since = wanted.since().and_then(ago);
    let Wanted {
        job, id, status, ..
    } = wanted;
    // Whoever picks one message means that one.
    let replay = Replay {
        status: status.unwrap_or_default(),
        id,
        since,
        ended_by: chrono::Utc::now(),
        again: id.is_some(),
        response: None,
    };
    board.answer(move |board| {
        let found = board.admin.find_replayable(&job.unwrap_or_default(), &replay)?;
        let in_doubt = replay.is_in_doubt();
        Ok(Json(json!({ "count": found.left(), "skipped": found.skipped, "in_doubt": in_doubt, "order": OperatorCommand::Replay(replay) })))
    }).await
}

#[derive(Deserialize)]
struct Asked {
    job: String,
    #[serde(flatten)]
    action: OperatorCommand,
}

async fn order(State(board): Shared, Json(Asked { job, action }): Json<Asked>) -> Response {
    board
        .answer(move |board| {
            let is_flow = board.admin.config().flows.contains_key(&job);
            let (takes_long, shared) =
                (is_flow && action == OperatorCommand::Restart, board.clone());
            match &action {
                OperatorCommand::Replay(replay) => _ = board.admin.find_replayable(&job, replay)?,
                OperatorCommand::Pause { .. }
                | OperatorCommand::Resume
                | OperatorCommand::Restart => {}
                _ => return Err(Error::Usage("that is only for the command line".to_owned())),
            }
            let carry_out = move || -> Result<()> {
                let done = shared.admin.submit(&CommandRequest {
                    job: &job,
                    operator: "the dashboard",
                    action,
                });
                shared.forget_statuses();
                done
            };
            // The audit row has its error, if there is one.
            if takes_long {
                board.in_background(move || _ = carry_out())
            } else {
                carry_out()?
            }
            Ok(Json(json!({})))
        })
        .await
}
