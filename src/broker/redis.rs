//! Redis Streams, with a consumer group.

use std::time::Duration;

use parking_lot::Mutex;
use redis::streams::{
    StreamAutoClaimOptions, StreamAutoClaimReply, StreamReadOptions, StreamReadReply,
};
use redis::{Client, Commands, Connection, RedisResult};
use uuid::Uuid;

use super::interface::{Broker, Subscription, TIMEOUT, unavailable};
use crate::error::{Error, Result};

const GROUP: &str = "workers";
/// An entry that its reader has not acknowledged for this long goes to another.
const ABANDONED_MILLIS: usize = 10_000;

pub(super) struct Redis {
    client: Client,
    prefix: String,
    publisher: Mutex<Option<Connection>>,
}

impl Redis {
    pub fn new(url: &str, prefix: String) -> Result<Self> {
        let client =
            Client::open(url).map_err(|error| Error::Usage(format!("broker.url: {error}")))?;
        Ok(Self {
            client,
            prefix,
            publisher: Mutex::default(),
        })
    }

    fn connect(&self) -> RedisResult<Connection> {
        let connection = self.client.get_connection_with_timeout(TIMEOUT)?;
        connection.set_read_timeout(Some(TIMEOUT))?;
        connection.set_write_timeout(Some(TIMEOUT))?;
        Ok(connection)
    }
}

impl Broker for Redis {
    fn publish(&self, kind: &str, ticket: &str) -> Result<()> {
        let mut publisher = self.publisher.lock();
        // The connection is put back only after a success, so any failure leads to a new one.
        let mut connection = match publisher.take() {
            Some(connection) => connection,
            None => self.connect().map_err(unavailable)?,
        };
        let _: String = connection
            .xadd(
                format!("{}.{kind}", self.prefix),
                "*",
                &[("ticket", ticket)],
            )
            .map_err(unavailable)?;
        *publisher = Some(connection);
        Ok(())
    }

    fn subscribe(&self, kind: &str) -> Result<Box<dyn Subscription>> {
        let mut connection = self.connect().map_err(unavailable)?;
        let stream = format!("{}.{kind}", self.prefix);
        // The group reads from the start of the stream. If Redis lost its data, tickets may have
        // been published since, before there was a group again.
        match connection.xgroup_create_mkstream::<_, _, _, ()>(&stream, GROUP, "0") {
            Err(error) if error.code() != Some("BUSYGROUP") => Err(unavailable(error)),
            _ => Ok(Box::new(RedisSubscription {
                connection,
                stream,
                consumer_name: Uuid::new_v4().to_string(),
                unacknowledged: None,
            })),
        }
    }
}

struct RedisSubscription {
    connection: Connection,
    stream: String,
    consumer_name: String,
    unacknowledged: Option<String>,
}

impl RedisSubscription {
    /// Returns a new ticket, or else one that another subscriber has abandoned.
    fn read(&mut self, limit: Duration) -> RedisResult<Option<String>> {
        let connection = &mut self.connection;
        let stream = &self.stream;
        // The entry is deleted too, because an acknowledgement alone frees no memory.
        if let Some(id) = self.unacknowledged.take() {
            redis::pipe()
                .xack(stream, GROUP, &[&id])
                .xdel(stream, &[&id])
                .exec(connection)?;
        }
        let options = StreamReadOptions::default()
            .group(GROUP, &self.consumer_name)
            .count(1)
            .block(limit.as_millis() as usize);
        let new: Option<StreamReadReply> = connection.xread_options(&[stream], &[">"], &options)?;
        let entry = match new
            .into_iter()
            .flat_map(|reply| reply.keys)
            .flat_map(|key| key.ids)
            .next()
        {
            Some(entry) => Some(entry),
            None => {
                let one = StreamAutoClaimOptions::default().count(1);
                let abandoned: StreamAutoClaimReply = connection.xautoclaim_options(
                    stream,
                    GROUP,
                    &self.consumer_name,
                    ABANDONED_MILLIS,
                    "0",
                    one,
                )?;
                abandoned.claimed.into_iter().next()
            }
        };
        self.unacknowledged = entry.as_ref().map(|entry| entry.id.clone());
        Ok(entry.and_then(|entry| entry.get("ticket")))
    }
}

impl Subscription for RedisSubscription {
    fn next(&mut self, limit: Duration) -> Result<Option<String>> {
        self.read(limit).map_err(unavailable)
    }
}
