//! Reads the bodies of requests, within limits on time and memory.
//!
//! Every connection may hold a small body, so a usual receipt never waits for memory. A large body
//! needs one of a few slots.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use futures_util::TryStreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(super) const LARGEST_BODY: usize = 2 << 20;
const LARGEST_SMALL_BODY: usize = 32 << 10;
/// Each reader holds this many large bodies at most.
const SLOTS: usize = 4;
/// This is for the whole body, so a client gains nothing by sending a byte now and then.
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

/// Clones share their slots.
#[derive(Clone)]
pub(super) struct BodyReader {
    slots: Arc<Semaphore>,
}

pub(super) struct WholeBody {
    pub bytes: Vec<u8>,
    /// A large body's slot. It must be kept for as long as the bytes are, since it bounds their
    /// memory.
    pub slot: Option<OwnedSemaphorePermit>,
}

impl BodyReader {
    pub fn new() -> Self {
        let slots = Arc::new(Semaphore::new(SLOTS));
        Self { slots }
    }

    pub async fn read(&self, body: Body) -> Result<WholeBody, StatusCode> {
        let read = tokio::time::timeout(BODY_TIMEOUT, self.collect(body)).await;
        read.unwrap_or(Err(StatusCode::REQUEST_TIMEOUT))
    }

    async fn collect(&self, body: Body) -> Result<WholeBody, StatusCode> {
        let mut pieces = body.into_data_stream().map_err(|_| StatusCode::BAD_REQUEST);
        let (mut bytes, mut slot) = (Vec::new(), None);
        while let Some(piece) = pieces.try_next().await? {
            let length = bytes.len() + piece.len();
            if length > LARGEST_BODY {
                return Err(StatusCode::PAYLOAD_TOO_LARGE);
            }
            if length > LARGEST_SMALL_BODY && slot.is_none() {
                slot = self.slots.clone().acquire_owned().await.ok();
                bytes.reserve_exact(LARGEST_BODY - bytes.len());
            }
            bytes.extend_from_slice(&piece);
        }
        Ok(WholeBody { bytes, slot })
    }
}

/// Reads the body before the handler runs, because a handler's own extractor has no time limit.
pub(super) async fn read_first(
    State(reader): State<BodyReader>,
    request: Request,
    next: Next,
) -> Result<Response, StatusCode> {
    let (head, body) = request.into_parts();
    let WholeBody { bytes, slot: _slot } = reader.read(body).await?;
    Ok(next.run(Request::from_parts(head, bytes.into())).await)
}
