//! The gateways of one job, and which of them a message goes to.

use std::sync::Arc;

use crate::config::JobSettings;
use crate::error::Result;
use crate::gateway::{Dispatcher, Protocol};
use crate::message::Message;
use crate::template::{Template, Variables};

/// A gateway as one job uses it: with the job's own `body`, and the limits that all jobs share.
#[derive(Clone)]
pub(crate) struct Route {
    pub protocol: Arc<Protocol>,
    pub dispatcher: Dispatcher,
}

impl Route {
    pub fn name(&self) -> &str {
        &self.dispatcher.settings().name
    }
}

#[derive(Clone)]
pub(crate) struct Router {
    /// The job's own gateway first.
    pub all: Vec<Route>,
    route: Option<(Template, Variables)>,
    fallback: Vec<usize>,
}

impl Router {
    pub fn new(job: &JobSettings, all: Vec<Route>) -> Self {
        let route = job.route.clone().map(|route| {
            (
                route.clone(),
                Variables::from_iter(route.variables()).in_region(job.region),
            )
        });
        let mut outlets = Self {
            all,
            route,
            fallback: Vec::new(),
        };
        outlets.fallback = job
            .fallback
            .iter()
            .filter_map(|name| outlets.find(name))
            .collect();
        outlets
    }

    pub fn names(&self) -> Vec<String> {
        self.all
            .iter()
            .map(|outlet| outlet.name().to_owned())
            .collect()
    }

    /// Where a message goes first. One that cannot be routed counts for the job's own gateway.
    pub fn entrance(&self, message: &Message) -> usize {
        self.route(message).unwrap_or(0)
    }

    pub fn has_route(&self) -> bool {
        self.route.is_some()
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        self.all.iter().position(|outlet| outlet.name() == name)
    }

    /// Where a new message goes. An error is the reason to reject it.
    pub fn route(&self, message: &Message) -> Result<usize, String> {
        let Some((route, variables)) = &self.route else {
            return Ok(0);
        };
        match route
            .render(&variables.of(message))
            .map_err(|cause| format!("cannot be routed: {cause}"))?
            .trim()
        {
            "" => Ok(0),
            name => self
                .find(name)
                .ok_or_else(|| format!("cannot be routed: this job has no gateway `{name:.100}`")),
        }
    }

    /// Where a message goes that `outlet` rejected.
    pub fn after(&self, outlet: usize) -> Option<usize> {
        let next = self
            .fallback
            .iter()
            .rposition(|fallback| *fallback == outlet)
            .map_or(0, |place| place + 1);
        self.fallback.get(next).copied()
    }
}
