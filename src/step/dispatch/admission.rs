//! Decides whether a queued message may go to a gateway now, and to which.

use chrono::{DateTime, Utc};

use crate::clock::micros_now;
use crate::config::WindowState;
use crate::message::{Message, Status};
use crate::queue::Progress;
use crate::relay::{Relay, Router};

pub(super) enum Admission {
    Send {
        route: usize,
        /// No request may start after this, in microseconds since 1970.
        deadline: Option<i64>,
    },
    /// The message ends with this status and reason, and with no request.
    End(Status, String),
    /// The message waits until the sending window opens at this time.
    OutsideWindow(DateTime<Utc>),
}

pub(super) fn admit(relay: &Relay, message: &Message, progress: &Progress) -> Admission {
    let row = &message.row;
    if let Some(defect) = &row.defect {
        return Admission::End(Status::Rejected, defect.to_string());
    }
    if row.expires_at.is_some_and(|expiry| expiry <= micros_now()) {
        return Admission::End(Status::Expired, "it expired before it was sent".to_owned());
    }
    let mut deadline = row.expires_at;
    if row.windowed {
        match relay.settings.window_now() {
            WindowState::AlwaysOpen => {}
            WindowState::OpenUntil(closes) => {
                deadline = Some(closes.timestamp_micros().min(deadline.unwrap_or(i64::MAX)));
            }
            WindowState::ClosedUntil(opens) => return Admission::OutsideWindow(opens),
        }
    }

    let router = &relay.router;
    let tied_to = progress.gateway.as_deref();
    // Only the gateway that may have a message can drop its repeat. An operator who asks for a
    // replay accepts that risk.
    let must_stay = progress.tries.may_have_arrived() && message.replay_of().is_none();
    let route = match tied_to.and_then(|name| router.index_of(name)) {
        Some(route) => route,
        None if must_stay && tied_to.is_some() => {
            let reason = "it may have reached a gateway that the job no longer has";
            return Admission::End(Status::Unknown, reason.to_owned());
        }
        None if must_stay => Router::OWN,
        None => match router.pick(message) {
            Ok(route) => route,
            Err(cause) => return Admission::End(Status::Rejected, cause),
        },
    };
    if progress.tries.in_doubt >= router.routes[route].settings().on_unknown.most_in_doubt() {
        let reason = "`on_unknown` allows it no further try";
        return Admission::End(Status::Unknown, reason.to_owned());
    }
    Admission::Send { route, deadline }
}
