//! What `serve` listens for, when the config has a `[server]`. A standby answers too.

mod api;
mod assets;
mod backend;
mod bodies;
mod connections;
mod guard;
mod listener;
mod monitoring;
mod receipts;
mod serve;

pub(crate) use self::listener::listen;
pub(crate) use self::serve::serve;
