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

use super::interface::{Broker, Subscription, TIMEOUT, unavailable};
use crate::error::Result;
use crate::repository::TicketKind;

pub(super) struct RabbitMq {
    url: String,
    prefix: String,
    publisher: Mutex<Option<OpenChannel>>,
    runtime: Arc<Runtime>,
}

struct OpenChannel {
    connection: Connection,
    channel: Channel,
}

/// Runs `work` to its end, or fails after [`TIMEOUT`].
fn wait<T>(runtime: &Runtime, work: impl Future<Output = lapin::Result<T>>) -> Result<T> {
    runtime
        .block_on(async { timeout(TIMEOUT, work).await })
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

    /// Opens a channel, and declares the queue for each kind of ticket.
    async fn connect(&self) -> lapin::Result<OpenChannel> {
        let connection = Connection::connect(&self.url, ConnectionProperties::default()).await?;
        let channel = connection.create_channel().await?;
        // A quorum queue drops a ticket that was delivered too often. That is harmless, because
        // workers publish it again like any other lost one.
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
                .queue_declare(self.queue_name(kind).into(), durable, quorum.clone())
                .await?;
        }
        Ok(OpenChannel {
            connection,
            channel,
        })
    }

    async fn connect_publisher(&self) -> lapin::Result<OpenChannel> {
        let open = self.connect().await?;
        open.channel.confirm_select(Default::default()).await?;
        Ok(open)
    }

    fn queue_name(&self, kind: &str) -> String {
        format!("{}.{kind}", self.prefix)
    }
}

impl Broker for RabbitMq {
    fn publish(&self, kind: &str, ticket: &str) -> Result<()> {
        let mut publisher = self.publisher.lock();
        // The channel is put back only after a success, so any failure leads to a new connection.
        let known = publisher.take();
        let (open, confirmation) = wait(&self.runtime, async {
            let open = match known {
                Some(open) => open,
                None => self.connect_publisher().await?,
            };
            let queue = self.queue_name(kind);
            let persistent = BasicProperties::default().with_delivery_mode(2);
            let mandatory = BasicPublishOptions {
                mandatory: true,
                ..BasicPublishOptions::default()
            };
            let confirmation = open
                .channel
                .basic_publish(
                    "".into(),
                    queue.into(),
                    mandatory,
                    ticket.as_bytes(),
                    persistent,
                )
                .await?
                .await?;
            Ok((open, confirmation))
        })?;
        // RabbitMQ also acknowledges a message that reached no queue, but then hands it back inside
        // the acknowledgement.
        let Confirmation::Ack(None) = confirmation else {
            return Err(unavailable("it did not take a ticket"));
        };
        *publisher = Some(open);
        Ok(())
    }

    fn subscribe(&self, kind: &str) -> Result<Box<dyn Subscription>> {
        let (connection, consumer) = wait(&self.runtime, async {
            let OpenChannel {
                connection,
                channel,
            } = self.connect().await?;
            channel.basic_qos(1, Default::default()).await?;
            let queue = self.queue_name(kind).into();
            let consumer = channel
                .basic_consume(queue, "".into(), Default::default(), FieldTable::default())
                .await?;
            Ok((connection, consumer))
        })?;
        Ok(Box::new(RabbitMqSubscription {
            consumer,
            unacknowledged: None,
            _connection: connection,
            runtime: self.runtime.clone(),
        }))
    }
}

struct RabbitMqSubscription {
    consumer: Consumer,
    unacknowledged: Option<Acker>,
    _connection: Connection,
    runtime: Arc<Runtime>,
}

impl Subscription for RabbitMqSubscription {
    fn next(&mut self, limit: Duration) -> Result<Option<String>> {
        if let Some(acker) = self.unacknowledged.take() {
            wait(&self.runtime, acker.ack(Default::default()))?;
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
        self.unacknowledged = Some(delivery.acker);
        Ok(Some(String::from_utf8_lossy(&delivery.data).into_owned()))
    }
}
