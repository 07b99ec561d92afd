//! Brokers tell workers that there is work.
//!
//! A broker carries only the names of tickets, and may lose or repeat them. The tickets themselves
//! are in the repository, and workers publish again any that stay unclaimed there.

mod connect;
mod interface;
mod rabbitmq;
mod redis;

pub(crate) use self::connect::open;
pub(crate) use self::interface::publish_tickets;
pub use self::interface::{Broker, Subscription};
