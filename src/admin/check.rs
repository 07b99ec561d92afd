//! Trying a config out, without sending.

use ureq::http::Request;

use super::Admin;
use crate::config::{FlowSettings, JobSettings};
use crate::error::Result;
use crate::job::{Finding, flow};
use crate::message::Message;
use crate::relay::Waiting;
use crate::repository::TicketKind;
use crate::source::Table;

/// A message's request, or why it would be rejected.
type Built = Result<Request<Vec<u8>>, String>;

impl Admin {
    /// The requests that the first few waiting rows would make.
    pub fn preview(&self, job: &str, limit: usize) -> Result<Vec<(Message, Built)>> {
        self.with_relay(job, |relay| {
            let build = |message: &Message| {
                message.row.defect.as_deref().map_or(Ok(()), Err)?;
                let outlet = &relay.outlets.all[relay.outlets.route(message)?];
                outlet
                    .protocol
                    .gateway
                    .request(&[message])
                    .map_err(|cause| cause.to_string())
            };
            let with_request = |message| {
                let request = build(&message);
                (message, request)
            };
            Waiting::messages(relay.clone())
                .take(limit)
                .map(|message| message.map(with_request))
                .collect()
        })
    }

    pub fn table(&self, job: &str) -> Result<Table> {
        Table::open(
            self.config().job(job)?,
            &self.pitcher.one_shot(),
            self.config().repository.lease,
        )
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
        let broker = self.pitcher.broker(&self.repository()?)?;
        broker
            .iter()
            .try_for_each(|broker| broker.subscribe(TicketKind::Step.name()).map(drop))
    }
}
