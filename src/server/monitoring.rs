//! `/metrics` and `/healthz`.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::Response;
use prometheus::{GaugeVec, Opts, Registry, TextEncoder};

use super::board::Board;
use crate::admin::JobStatus;
use crate::error::Error;
use crate::repository::Node;

/// It needs no token, so it says nothing but yes or no.
pub(super) async fn health(State(board): State<Arc<Board>>) -> Response {
    board
        .answer(|board| {
            Ok(
                match board
                    .statuses()
                    .is_ok_and(|all| all.iter().all(|status| status.faults().next().is_none()))
                {
                    true => (StatusCode::OK, "ok\n"),
                    false => (
                        StatusCode::SERVICE_UNAVAILABLE,
                        "not ok; see `pitcher status`\n",
                    ),
                },
            )
        })
        .await
}

pub(super) async fn metrics(State(board): State<Arc<Board>>) -> Response {
    board
        .answer(|board| {
            let text =
                gather(board).and_then(|registry| TextEncoder.encode_to_string(&registry.gather()));
            Ok((
                [(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)],
                text.map_err(|error| Error::Failed(error.to_string()))?,
            ))
        })
        .await
}

type Reading = fn(&JobStatus) -> Option<f64>;

const OF_JOBS: [(&str, &str, Reading); 7] = [
    ("backlog_rows", "Rows that are due in the source.", |job| {
        Some(job.backlog? as f64)
    }),
    (
        "queued_messages",
        "Messages that are read and not settled.",
        |job| job.is_relay.then_some(job.queued as f64),
    ),
    (
        "oldest_wait_seconds",
        "How long the oldest message has waited.",
        |job| {
            job.is_relay
                .then(|| job.oldest_wait_ms.unwrap_or(0) as f64 / 1000.0)
        },
    ),
    (
        "last_poll_age_seconds",
        "How long ago the master polled.",
        |job| Some(job.last_poll_ms_ago? as f64 / 1000.0),
    ),
    ("paused", "Whether an operator has paused it.", |job| {
        job.is_relay.then_some(job.paused.into())
    }),
    (
        "healthy",
        "Whether it gets on, as /healthz judges.",
        |job| job.is_relay.then_some(job.faults().next().is_none().into()),
    ),
    (
        "failed",
        "Whether an instance has failed and is still open.",
        |job| Some(job.last_error.is_some().into()),
    ),
];

fn gather(board: &Board) -> prometheus::Result<Registry> {
    let (registry, counted) = (Registry::new(), &board.admin.resources().metrics);
    registry.register(Box::new(counted.messages.clone()))?;
    registry.register(Box::new(counted.requests.clone()))?;
    let gauge = |name: &str, help: &str, labels: &[&str]| {
        let gauge = GaugeVec::new(Opts::new(name, help).namespace("pitcher"), labels)?;
        registry.register(Box::new(gauge.clone())).map(|()| gauge)
    };
    let statuses = board.statuses();
    gauge("repository_up", "Whether the repository answers.", &[])?
        .with_label_values::<&str>(&[])
        .set(statuses.is_ok().into());
    let statuses = statuses.unwrap_or_default();
    for (name, help, read) in OF_JOBS {
        let gauge = gauge(name, help, &["job_name"])?;
        for (status, value) in statuses
            .iter()
            .filter_map(|status| Some((status, read(status)?)))
        {
            gauge.with_label_values(&[&status.job]).set(value);
        }
    }
    let roles = gauge(
        "role",
        "Whether this node has the role.",
        &["job_name", "role"],
    )?;
    let failing = gauge(
        "gateway_failing",
        "Whether it is not taking messages.",
        &["job_name", "gateway"],
    )?;
    let this = Node::this_process().label();
    for JobStatus {
        job,
        nodes,
        gateways,
        ..
    } in &statuses
    {
        for role in ["master", "standby"] {
            roles.with_label_values(&[job, role]).set(
                nodes
                    .iter()
                    .any(|node| node.name == this && node.role == role)
                    .into(),
            );
        }
        gateways.iter().for_each(|gateway| {
            failing
                .with_label_values(&[job, &gateway.name])
                .set(gateway.failure.is_some().into())
        });
    }
    Ok(registry)
}
