//! Where messages go.
//!
//! A kind of gateway only builds requests and judges replies. Every kind shares one HTTP client,
//! and one [`Dispatcher`] per gateway owns the threads, the pauses and the retries.

mod dispatcher;
mod health;
mod http;
mod send_queue;
mod sender;

use std::sync::Arc;
use std::time::Instant;

pub(crate) use dispatcher::{Dispatcher, GatewayLoad, LaneHandle, Reservation, Stall};
pub(crate) use health::GatewayStatus;
use ureq::http::Request;

pub use self::http::Reply;
pub(crate) use self::http::build;
use self::http::client;
pub(crate) use self::send_queue::{MessageRef, PendingMessage};
use crate::config::GatewaySettings;
use crate::error::{Error, Result};
use crate::message::{Message, Receipt};
use crate::privacy::Privacy;

/// A protocol for handing messages to a service over HTTP.
///
/// ```no_run
#[doc = include_str!("../../examples/own_gateway.rs")]
/// ```
pub trait Gateway: Send + Sync {
    /// The request for these messages: one, or up to `batch`. It is built anew for each try.
    fn request(&self, messages: &[&Message]) -> Result<Request<Vec<u8>>, Unbuilt>;

    /// What `reply` means for the messages of the request.
    fn judge(&self, reply: &Reply, messages: &[&Message]) -> Judgement;

    /// The final receipts in a call that the service made to `/receipts/NAME`.
    fn receipts(&self, _call: &Request<Vec<u8>>) -> Result<Vec<Receipt>, BadCall> {
        Err(BadCall::NotAuthentic)
    }
}

/// How one job speaks to a gateway, and what must not come back from it.
pub(crate) struct Protocol {
    pub gateway: Arc<dyn Gateway>,
    pub privacy: Privacy,
}

/// Why there is no request.
#[derive(Debug, Clone)]
pub enum Unbuilt {
    /// A message is wrong, and is rejected.
    Wrong(String),
    /// Nothing can be sent for now, as when there is no access token. All messages wait.
    NotNow(String),
}

impl std::fmt::Display for Unbuilt {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Self::Wrong(cause) | Self::NotNow(cause)) = self;
        out.write_str(cause)
    }
}

impl From<String> for Unbuilt {
    fn from(cause: String) -> Self {
        Self::Wrong(cause)
    }
}

/// Why a call with receipts is refused.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum BadCall {
    /// Its secret or signature is wrong, or the gateway has none to check it with.
    NotAuthentic,
    /// It is not in the service's format.
    Unreadable,
}

/// One request, outside any dispatcher.
pub(crate) fn send_once(
    settings: &GatewaySettings,
    request: Request<Vec<u8>>,
    not_after: Instant,
) -> Result<Reply> {
    let reply = client::Clients::new(settings)?
        .client()
        .send(request, not_after);
    reply.map_err(|failure| Error::Unavailable(format!("{:?}: {}", settings.url, failure.cause)))
}

/// Connects to a gateway, through its proxy and TLS, and writes nothing.
pub(crate) fn check_connection(settings: &GatewaySettings) -> Result<()> {
    let failed =
        |cause: &dyn std::fmt::Display| Error::Unavailable(format!("{:?}: {cause}", settings.url));
    let (uri, _) = client::address(&settings.url.0).map_err(|error| failed(&error))?;
    let request = Request::get(uri)
        .body(Vec::new())
        .map_err(|error| failed(&error))?;
    match client::Clients::new(settings)?
        .client()
        .send(request, Instant::now())
    {
        Err(failure) if !failure.cause.contains(http::connection::TOO_LATE) => {
            Err(failed(&failure.cause))
        }
        _ => Ok(()),
    }
}

/// What a reply means for a message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// The gateway took it.
    Sent,
    /// The message is wrong, and is not tried again.
    Rejected,
    /// The gateway is not taking messages. All of them wait, and no attempt is used up.
    Refused,
    /// As `Refused`, but a message that keeps getting this while others pass is rejected.
    RefusedOrWrong,
    /// It may or may not have been taken. `on_unknown` says whether it is sent again.
    Unknown,
    /// It was not taken, and may be next time. A message that keeps getting this while others pass fails.
    Retry,
    /// The gateway seems to have taken it, but the reply does not show that. It is never sent again.
    Unreadable,
}

impl Verdict {
    /// Whether it shows a gateway that works.
    fn is_pass(self) -> bool {
        matches!(self, Self::Sent | Self::Rejected | Self::Unreadable)
    }

    /// What an HTTP status means when nothing else is known.
    pub fn of_status(status: u16) -> Self {
        match status {
            200..300 => Self::Sent,
            403 | 404 => Self::RefusedOrWrong,
            300..400 | 401 | 402 | 405 | 407 | 429 | 503 => Self::Refused,
            408 | 409 => Self::Unknown,
            400..500 => Self::Rejected,
            _ => Self::Unknown,
        }
    }
}

/// What a reply means for all the messages of a request.
#[derive(Debug, Clone)]
pub enum Judgement {
    /// The same for all. A rejected batch is split to find the culprit.
    All(Verdict),
    /// A verdict for each message in order, with the part of the reply that is about it.
    Each(Vec<(Verdict, String)>),
}
