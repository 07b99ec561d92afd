//! What pitcher needs of a broker, and what all brokers share.

use std::time::Duration;

use crate::error::{Error, Result};
use crate::repository::Ticket;

/// A broker has this long to accept a connection, or to answer anything but a wait for work.
pub(super) const TIMEOUT: Duration = Duration::from_secs(4);

/// A service that tells workers of work. It has a queue for each kind of ticket, and may lose or
/// repeat tickets.
///
/// After an error, pitcher simply calls again.
pub trait Broker: Send + Sync {
    /// Adds `ticket` to the queue of its kind, and returns once the broker has confirmed that.
    fn publish(&self, kind: &str, ticket: &str) -> Result<()>;

    /// Subscribes to the queue of this kind. Each ticket goes to one of its subscribers.
    fn subscribe(&self, kind: &str) -> Result<Box<dyn Subscription>>;
}

/// One worker's end of a queue.
pub trait Subscription {
    /// Acknowledges the last ticket, and waits up to `limit` for another. Until then the broker
    /// gives this subscriber no more, so a busy worker keeps none from an idle one.
    fn next(&mut self, limit: Duration) -> Result<Option<String>>;
}

/// Publishes tickets until one fails. They are committed already, so a failure only delays them.
pub(crate) fn publish_tickets(broker: &dyn Broker, tickets: impl IntoIterator<Item = Ticket>) {
    let publish = |ticket: Ticket| broker.publish(ticket.kind().name(), &ticket.to_string());
    for ticket in tickets {
        // Each ticket gets a second try, because the connection may have died while it was idle.
        if let Err(error) = publish(ticket).or_else(|_| publish(ticket)) {
            log::warn!("{error}; the work waits in the repository until it is back");
            return;
        }
    }
}

pub(super) fn unavailable(cause: impl std::fmt::Display) -> Error {
    Error::Unavailable(format!("broker: {cause}"))
}
