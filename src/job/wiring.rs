//! Joins a relay to its gateways, and checks that the names in its settings are columns.

use crate::config::{Config, ConfigLocation, GatewayKind, GatewaySettings, JobSettings, Ordered};
use crate::error::{Result, suggest};
use crate::gateway::{Gateways, Route};
use crate::metrics::Metrics;
use crate::relay::Router;
use crate::source::Source;
use crate::template::{Template, Variables};

pub(super) struct Wiring<'a> {
    pub config: &'a Config,
    pub gateways: &'a Gateways,
    pub metrics: &'a Metrics,
    pub job: &'a JobSettings,
    pub source: &'a dyn Source,
    pub columns: Vec<String>,
}

impl Wiring<'_> {
    pub fn router(&self) -> Result<Router> {
        let job = self.job;
        self.check_job()?;
        let mut own = self.config.gateways[&job.gateway].clone();
        if job.body.is_some() {
            own.body.clone_from(&job.body);
        }
        let mut routes = vec![self.route(&own)?];
        for (name, settings) in &self.config.gateways {
            let is_named = job.mentions(name);
            if *name == job.gateway || (!is_named && job.route.is_none()) {
                continue;
            }
            // A `route` may reach any gateway, except one that is made for another job's columns.
            let mut jobs = self.config.relays.values();
            let is_anothers = !is_named && jobs.any(|other| other.mentions(name));
            match self.route(settings) {
                Ok(route) => routes.push(route),
                Err(_) if is_anothers => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Router::new(job, routes))
    }

    fn check_job(&self) -> Result<()> {
        let job = self.job;
        if let Some(Ordered::Column(field)) = &job.ordered {
            self.require_column(field.name(), &job.location.child("ordered"))?;
        }
        for field in &job.privacy.redact.0 {
            self.require_column(field.name(), &job.location.child("redact"))?;
        }
        if let Some(field) = &job.privacy.recipient {
            self.require_column(field.name(), &job.location.child("recipient"))?;
        }
        if let Some(route) = &job.route {
            self.check_template(route, &[], &job.location.child("route"))?;
        }
        for template in job.body.iter().flat_map(|body| body.templates()) {
            self.check_template(template, &[], &job.location.child("body"))?;
        }
        Ok(())
    }

    fn route(&self, settings: &GatewaySettings) -> Result<Route> {
        for (location, template) in settings.templates() {
            self.check_template(template, settings.own_names(), &location)?;
        }
        let adds_id = settings.kind == GatewayKind::Http
            && settings.sends_arrays()
            && settings.body.is_none();
        if adds_id && self.has_column("message_id") {
            return Err(settings.location.child("batch").error(
                "a batch adds `message_id` to each row, which has that column already. \
                 Give the gateway a `body`",
            ));
        }
        let for_job = GatewaySettings {
            region: self.job.region,
            ..settings.clone()
        };
        self.gateways.route(&for_job, self.job, self.metrics)
    }

    /// `own_names` are those that the template has besides the columns and the built-in ones.
    fn check_template(
        &self,
        template: &Template,
        own_names: &[&str],
        location: &ConfigLocation,
    ) -> Result<()> {
        for (name, as_column) in [("message_id", "row.message_id"), ("row", "pitcher.row.row")] {
            if template.variables().contains(name) && self.has_column(name) {
                return Err(location.error(format!(
                    "`{name}` is both a column and one of pitcher's names. Write `{as_column}` \
                     for the column, or `pitcher.{name}` for pitcher's"
                )));
            }
        }
        for name in template.variables() {
            if own_names.contains(&name.as_str()) {
                if self.has_column(name) {
                    return Err(location.error(format!(
                        "`{name}` is a column, and also a name that `secrets` gives to templates. \
                         Leave the column out with `columns`"
                    )));
                }
            } else if !Variables::BUILT_IN.contains(&name.as_str()) {
                self.require_column(name, location)?;
            }
        }
        for name in template.names_tested_for_truth() {
            if let Some(text) = self.source.false_as_text(&name)? {
                // A number is compared by its value, which finds `0.00` too.
                let literal = if text == "0" {
                    text.clone()
                } else {
                    format!("'{text}'")
                };
                return Err(location.error(format!(
                    "`{name}` holds false as the text '{text}', which a condition takes as true. \
                     Compare it, as in {name} != {literal}"
                )));
            }
        }
        Ok(())
    }

    fn has_column(&self, name: &str) -> bool {
        self.columns.iter().any(|column| column == name)
    }

    fn require_column(&self, name: &str, location: &ConfigLocation) -> Result<()> {
        if self.has_column(name) {
            return Ok(());
        }
        let known = suggest(name, self.columns.iter().map(String::as_str));
        Err(location.error(format!("the source has no column `{name}`. {known}")))
    }
}
