//! The gateways of one job, and which of them a message goes to.

use crate::config::JobSettings;
use crate::error::Result;
use crate::gateway::{GatewayLoad, Route};
use crate::message::{Message, Priority};
use crate::template::{Template, Variables};

/// A route is named by its index in `routes`.
#[derive(Clone)]
pub(crate) struct Router {
    pub routes: Vec<Route>,
    /// The job's `route` setting, with the names that it uses.
    template: Option<(Template, Variables)>,
    fallbacks: Vec<usize>,
}

impl Router {
    /// The index of the route through the job's own `gateway`.
    pub const OWN: usize = 0;

    pub fn new(job: &JobSettings, routes: Vec<Route>) -> Self {
        let template = job.route.as_ref().map(|template| {
            let variables = Variables::from_iter(template.variables()).in_region(job.region);
            (template.clone(), variables)
        });
        let mut router = Self {
            routes,
            template,
            fallbacks: Vec::new(),
        };
        router.fallbacks = job
            .fallback
            .iter()
            .filter_map(|name| router.index_of(name))
            .collect();
        router
    }

    pub fn own(&self) -> &Route {
        &self.routes[Self::OWN]
    }

    pub fn names(&self) -> Vec<String> {
        self.routes
            .iter()
            .map(|route| route.name().to_owned())
            .collect()
    }

    pub fn index_of(&self, gateway: &str) -> Option<usize> {
        self.routes.iter().position(|route| route.name() == gateway)
    }

    pub fn named(&self, gateway: &str) -> Option<&Route> {
        Some(&self.routes[self.index_of(gateway)?])
    }

    /// Returns where a new message goes, or the reason to reject it.
    pub fn pick(&self, message: &Message) -> Result<usize, String> {
        let Some((template, variables)) = &self.template else {
            return Ok(Self::OWN);
        };
        let name = template
            .render(&variables.of(message))
            .map_err(|cause| format!("cannot be routed: {cause}"))?;
        match name.trim() {
            "" => Ok(Self::OWN),
            name => self
                .index_of(name)
                .ok_or_else(|| format!("cannot be routed: this job has no gateway `{name:.100}`")),
        }
    }

    /// Returns the route that a message counts for. That is the job's own if it cannot be routed.
    pub fn first_route(&self, message: &Message) -> usize {
        self.pick(message).unwrap_or(Self::OWN)
    }

    /// Returns where a message goes that `route` has rejected.
    pub fn fallback_after(&self, route: usize) -> Option<usize> {
        let position = self.fallbacks.iter().rposition(|other| *other == route);
        let next = position.map_or(0, |position| position + 1);
        self.fallbacks.get(next).copied()
    }

    pub fn loads(&self, priority: Priority) -> Vec<GatewayLoad> {
        self.routes
            .iter()
            .map(|route| route.dispatcher.load(priority))
            .collect()
    }

    pub fn is_any_failing(&self) -> bool {
        self.loads(Priority::Normal)
            .iter()
            .any(|load| load.is_failing)
    }

    /// Returns whether every gateway that a new message could go to is failing.
    pub fn is_every_first_route_failing(&self) -> bool {
        let loads = self.loads(Priority::Normal);
        match self.template {
            Some(_) => loads.iter().all(|load| load.is_failing),
            None => loads[Self::OWN].is_failing,
        }
    }
}
