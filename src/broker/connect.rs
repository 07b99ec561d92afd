//! Chooses the broker that `[broker] url` names.

use std::sync::Arc;

use super::interface::Broker;
use super::rabbitmq::RabbitMq;
use super::redis::Redis;
use crate::config::BrokerSettings;
use crate::error::Result;

/// Returns a broker that connects when it is first used. Its queues are named after the repository,
/// so two installations never take each other's work.
pub(crate) fn open(settings: &BrokerSettings, repository_id: &str) -> Result<Arc<dyn Broker>> {
    let prefix = format!("pitcher.{repository_id}");
    let url = settings.url.as_str();
    if settings.url.scheme().starts_with("amqp") {
        Ok(Arc::new(RabbitMq::new(url, prefix)?))
    } else {
        Ok(Arc::new(Redis::new(url, prefix)?))
    }
}
