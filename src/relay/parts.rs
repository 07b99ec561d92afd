//! A relay job, connected to its two ends.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::brake::Brake;
use super::router::Router;
use crate::broker::Broker;
use crate::config::{JobSettings, OnUnknown};
use crate::error::Result;
use crate::logs::Traffic;
use crate::message::{Ended, Status};
use crate::metrics::OutcomeCounters;
use crate::repository::{Lease, Node, OpenCommand, OperatorCommand, WatchedCommands};
use crate::source::{Narrowing, Source, Table};
use crate::stop::OutagePolicy;

pub(crate) type Observer = Arc<dyn Fn(Ended<'_>) + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Relay {
    pub settings: JobSettings,
    pub source: Arc<dyn Source>,
    pub outlets: Router,
    pub brake: Arc<Brake>,
    /// Where workers get its chunks, under `queue = "broker"`.
    pub broker: Option<Arc<dyn Broker>>,
    pub traffic: Option<Arc<Traffic>>,
    /// Is told of each message that has ended.
    pub observer: Option<Observer>,
    pub outage_policy: OutagePolicy,
    pub outcomes: OutcomeCounters,
    /// What operators have asked for. A relay that is only looked at follows none.
    pub instructions: Option<WatchedCommands>,
    /// Halts the urgent messages too, while the master cancels among them.
    pub is_clearing: Arc<AtomicBool>,
}

impl Relay {
    /// Whether no further request may start for the urgent messages, or for the others.
    pub fn is_halted(&self, urgent: bool) -> bool {
        let halts = |instruction: &OpenCommand| match instruction.command {
            OperatorCommand::Pause { except_urgent } => !(urgent && except_urgent),
            OperatorCommand::Cancel { .. } | OperatorCommand::Abandon { .. } => !urgent,
            _ => false,
        };
        self.outage_policy.stop.is_requested()
            || self.is_clearing.load(Ordering::SeqCst)
            || self
                .instructions
                .as_ref()
                .is_some_and(|open| open.get().iter().any(halts))
    }

    /// Whether it can leave one gateway's rows in the table, and go on with those of the others.
    pub fn can_pass_over(&self) -> bool {
        self.settings.route.is_some() && self.settings.ordered.is_none()
    }

    /// The same job with a brake of its own, which goes on from what is stored.
    pub fn with_stored_brake(&self, lease: &Lease) -> Result<Self> {
        let brake = Brake::new(&self.settings.name, self.outlets.names());
        brake.load(lease)?;
        // Under `hold`, a run that starts at full pace in an outage loses a message for each sender.
        for streak in brake
            .streaks()
            .iter()
            .filter(|streak| streak.last_status == Status::Unknown)
        {
            let dispatcher = self
                .outlets
                .find(&streak.gateway)
                .map(|outlet| &self.outlets.all[outlet].dispatcher);
            if let Some(dispatcher) =
                dispatcher.filter(|dispatcher| dispatcher.settings().on_unknown == OnUnknown::Hold)
            {
                dispatcher.suspect(streak.last_at);
            }
        }
        Ok(Self {
            brake: Arc::new(brake),
            ..self.clone()
        })
    }

    /// The same job over a part of its table, for finding rows.
    pub fn narrowed(&self, narrowing: &Narrowing<'_>) -> Result<Self> {
        let table = Table::open(&self.settings, &self.outage_policy, Duration::MAX)?;
        Ok(Self {
            source: Arc::new(table.narrowed(narrowing)?),
            ..self.clone()
        })
    }

    /// Has the heartbeats of `node` say how the gateways are.
    pub fn report_to(&self, node: &Node) {
        let dispatchers: Vec<_> = self
            .outlets
            .all
            .iter()
            .map(|outlet| outlet.dispatcher.clone())
            .collect();
        node.report_gateways(move || {
            let conditions: Vec<_> = dispatchers
                .iter()
                .map(|dispatcher| dispatcher.condition())
                .collect();
            serde_json::to_string(&conditions).expect("plain data")
        });
    }
}
