//! A relay job, connected to its source and its gateways.

use std::sync::Arc;
use std::time::Duration;

use super::router::Router;
use crate::config::JobSettings;
use crate::error::Result;
use crate::logs::TrafficLog;
use crate::metrics::OutcomeCounters;
use crate::source::{Narrowing, Source, Table};
use crate::stop::OutagePolicy;

#[derive(Clone)]
pub(crate) struct Relay {
    pub settings: JobSettings,
    pub source: Arc<dyn Source>,
    pub router: Router,
    pub traffic: Option<Arc<TrafficLog>>,
    pub outage_policy: OutagePolicy,
    pub outcome_counters: OutcomeCounters,
}

impl Relay {
    /// Returns whether the job can leave one route's rows in the table and go on with the others.
    pub fn can_skip_routes(&self) -> bool {
        self.settings.route.is_some() && !self.is_ordered()
    }

    pub fn is_ordered(&self) -> bool {
        self.settings.ordered.is_some()
    }

    /// Returns the same job over a part of its table, for finding rows.
    pub fn narrowed(&self, narrowing: &Narrowing<'_>) -> Result<Self> {
        let table = Table::open(&self.settings, &self.outage_policy, Duration::MAX)?;
        Ok(Self {
            source: Arc::new(table.narrowed(narrowing)?),
            ..self.clone()
        })
    }
}
