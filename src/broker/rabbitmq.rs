//! RabbitMQ, with quorum queues and publisher confirms.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use lapin::options::{BasicPublishOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{
    Acker, BasicProperties, Channel, Confirmation, Connection, ConnectionProperties, Consumer,
};
use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tokio::time::timeout;

use super::{Broker, DEADLINE, Subscription, unavailable};
use crate::error::Result;
use crate::repository::TicketKind;

pub(super) struct RabbitMq {
    url: String,
    prefix: String,
    publisher: Mutex<Option<(Connection, Channel)>>,
    runtime: Arc<Runtime>,
}

fn wait<T>(runtime: &Runtime, work: impl Future<Output = lapin::Result<T>>) -> Result<T> {
    runtime
        .block_on(async { timeout(DEADLINE, work).await })
        .map_err(|_| unavailable("no answer"))?
        .map_err(unavailable)
}

impl RabbitMq {
    pub fn new(url: &str, prefix: String) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()?;
        Ok(Self {
            url: url.to_owned(),
            prefix,
            publisher: Mutex::default(),
            runtime: Arc::new(runtime),
        })
    }

    async fn connect(&self) -> lapin::Result<(Connection, Channel)> {
        let connection = Connection::connect(&self.url, ConnectionProperties::default()).await?;
        let channel = connection.create_channel().await?;
        // A ticket that a delivery limit drops is published again like any other lost one.
        let mut quorum = FieldTable::default();
        quorum.insert(
            "x-queue-type".into(),
            AMQPValue::LongString("quorum".into()),
        );
        for kind in TicketKind::ALL.map(TicketKind::name) {
            let durable = QueueDeclareOptions {
                durable: true,
                ..QueueDeclareOptions::default()
            };
            channel
                .queue_declare(
                    format!("{}.{kind}", self.prefix).into(),
                    durable,
                    quorum.clone(),
                )
                .await?;
        }
        Ok((connection, channel))
    }
}

impl Broker for RabbitMq {
    fn publish(&self, kind: &str, ticket: &str) -> Result<()> {
        let mut publisher = self.publisher.lock();
        let known = publisher.take();
        let (link, confirmation) = wait(&self.runtime, async {
            let link = match known {
                Some(link) => link,
                None => {
                    let link = self.connect().await?;
                    link.1.confirm_select(Default::default()).await?;
                    link
                }
            };
            let (queue, persistent) = (
                format!("{}.{kind}", self.prefix),
                BasicProperties::default().with_delivery_mode(2),
            );
            let mandatory = BasicPublishOptions {
                mandatory: true,
                ..BasicPublishOptions::default()
            };
            let confirmation = link
                .1
                .basic_publish(
                    "".into(),
                    queue.into(),
                    mandatory,
                    ticket.as_bytes(),
                    persistent,
                )
                .await?
                .await?;
            Ok((link, confirmation))
        })?;
        // RabbitMQ also acknowledges a message that reached no queue, and returns it.
        let Confirmation::Ack(None) = confirmation else {
            return Err(unavailable("it did not take a ticket"));
        };
        *publisher = Some(link);
        Ok(())
    }

    fn subscribe(&self, kind: &str) -> Result<Box<dyn Subscription>> {
        let (connection, consumer) = wait(&self.runtime, async {
            let (connection, channel) = self.connect().await?;
            channel.basic_qos(1, Default::default()).await?;
            let queue = format!("{}.{kind}", self.prefix).into();
            Ok((
                connection,
                channel
                    .basic_consume(queue, "".into(), Default::default(), FieldTable::default())
                    .await?,
            ))
        })?;
        Ok(Box::new(Consuming {
            consumer,
            last: None,
            _connection: connection,
            runtime: self.runtime.clone(),
        }))
    }
}

struct Consuming {
    consumer: Consumer,
    last: Option<Acker>,
    _connection: Connection,
    runtime: Arc<Runtime>,
}

impl Subscription for Consuming {
    fn next(&mut self, limit: Duration) -> Result<Option<String>> {
        if let Some(last) = self.last.take() {
            wait(&self.runtime, last.ack(Default::default()))?;
        }
        let Ok(next) = self
            .runtime
            .block_on(async { timeout(limit, self.consumer.next()).await })
        else {
            return Ok(None);
        };
        // The stream ends when the queue is deleted, or an acknowledgement came too late.
        let delivery = next
            .ok_or_else(|| unavailable("it ended the subscription"))?
            .map_err(unavailable)?;
        self.last = Some(delivery.acker);
        Ok(Some(String::from_utf8_lossy(&delivery.data).into_owned()))
    }
}
