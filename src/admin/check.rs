//! Trying a config out, without sending.

use super::Admin;
use crate::config::{FlowSettings, JobSettings};
use crate::error::Result;
use crate::job::{Finding, flow};
use crate::message::Message;
use crate::relay::waiting_messages;
use crate::repository::TicketKind;
use crate::source::Table;

/// A message's request, or why it would be rejected.
type Built = Result<Vec<String>, String>;

impl Admin {
    /// The requests that the first few waiting rows would make.
    pub fn preview(&self, job: &str, limit: usize) -> Result<Vec<(Message, Built)>> {
        self.with_relay(job, |relay| {
            let build = |message: &Message| {
                message.row.defect.as_deref().map_or(Ok(()), Err)?;
                let route = &relay.router.routes[relay.router.pick(message)?];
                route.transport.preview(message)
            };
            let with_request = |message| {
                let request = build(&message);
                (message, request)
            };
            waiting_messages(relay)
                .take(limit)
                .map(|message| message.map(with_request))
                .collect()
        })
    }

    pub fn table(&self, job: &str) -> Result<Table> {
        self.resources.table(self.config().relay(job)?)
    }

    pub fn check_steps(&self, job: &FlowSettings) -> Vec<Finding> {
        flow::check_flow(self.config(), job)
    }

    pub fn check_listener(&self, relay: &JobSettings) -> Vec<Finding> {
        flow::check_listeners(
            self.config(),
            [&None, &relay.on_failure],
            &relay.location,
            false,
        )
    }

    /// Subscribes, and takes nothing.
    pub fn reach_broker(&self) -> Result<()> {
        let broker = self.resources.broker()?;
        broker
            .iter()
            .try_for_each(|broker| broker.subscribe(TicketKind::Step.name()).map(drop))
    }
}
