//! Brokers. They carry only the names of tickets, and may lose or repeat them: the repository is
//! the truth, and workers publish again whatever stays unclaimed there.

mod rabbitmq;
mod redis;

use std::sync::Arc;
use std::time::Duration;

use crate::config::BrokerSettings;
use crate::error::{Error, Result};
use crate::repository::Ticket;

/// For connecting, and for any answer that is not a wait for work.
const DEADLINE: Duration = Duration::from_secs(4);

/// What tells workers of work. It has a queue for each kind of ticket, and may lose or repeat them.
///
/// After an error, pitcher simply calls again.
pub trait Broker: Send + Sync {
    /// Returns once the broker has confirmed it.
    fn publish(&self, kind: &str, ticket: &str) -> Result<()>;

    /// Joins those who share the tickets of this kind.
    fn subscribe(&self, kind: &str) -> Result<Box<dyn Subscription>>;
}

/// One worker's end of a queue.
pub trait Subscription {
    /// Acknowledges the last ticket, and waits up to `limit` for another. Until then the broker
    /// gives this subscriber no more, so a busy worker keeps none from an idle one.
    fn next(&mut self, limit: Duration) -> Result<Option<String>>;
}

/// Its queues are named after the repository, so two installations never take each other's work.
pub(crate) fn open(settings: &BrokerSettings, repository_id: &str) -> Result<Arc<dyn Broker>> {
    let prefix = format!("pitcher.{repository_id}");
    Ok(match settings.url.scheme().starts_with("amqp") {
        true => Arc::new(rabbitmq::RabbitMq::new(settings.url.as_str(), prefix)?),
        false => Arc::new(redis::Redis::new(settings.url.as_str(), prefix)?),
    })
}

/// Publishes what it can. The tickets are committed, so a failure only delays them.
pub(crate) fn offer(broker: &dyn Broker, tickets: impl IntoIterator<Item = Ticket>) {
    let publish = |ticket: Ticket| broker.publish(ticket.kind().name(), &ticket.to_string());
    // The first failure is usually a connection that died while idle.
    if let Err(error) = tickets
        .into_iter()
        .try_for_each(|ticket| publish(ticket).or_else(|_| publish(ticket)))
    {
        log::warn!("{error}; the work waits in the repository until it is back");
    }
}

fn unavailable(cause: impl std::fmt::Display) -> Error {
    Error::Unavailable(format!("broker: {cause}"))
}
