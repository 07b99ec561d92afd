//! Joins a job to its source and gateways, and checks that their names fit each other.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use crate::app::Pitcher;
use crate::broker::Broker;
use crate::config::{ConfigLocation, GatewayKind, GatewaySettings, JobSettings, Ordered, Queue};
use crate::error::{Result, suggest};
use crate::gateway::{Dispatcher, Gateway, Protocol};
use crate::logs::Traffic;
use crate::relay::{Brake, Relay, Route, Router};
use crate::repository::{Repository, audit};
use crate::source::{Source, Table};
use crate::stop::OutagePolicy;
use crate::template::{Template, Variables};
use crate::{broker, gateway};

impl Pitcher {
    pub(crate) fn relay(&self, job: &JobSettings, outage_policy: &OutagePolicy) -> Result<Relay> {
        let source: Arc<dyn Source> = match self.own_sources.get(&job.name) {
            Some(own) => own.clone(),
            None => Arc::new(Table::open(
                job,
                outage_policy,
                self.config.repository.lease,
            )?),
        };
        if job.queue == Queue::Broker && !self.has_broker() {
            return Err(job
                .location
                .child("queue")
                .error("there is no [broker]. Add one, with its `url`"));
        }
        let columns = Columns {
            names: source.columns(),
            source: source.clone(),
        };
        if let Some(Ordered::Column(field)) = &job.ordered {
            columns.require(field.name(), &job.location.child("ordered"))?;
        }
        job.redact
            .0
            .iter()
            .try_for_each(|field| columns.require(field.name(), &job.location.child("redact")))?;
        job.recipient.iter().try_for_each(|field| {
            columns.require(field.name(), &job.location.child("recipient"))
        })?;
        job.route
            .iter()
            .try_for_each(|route| columns.fill(route, &job.location.child("route")))?;
        let outlets = Router::new(job, self.outlets(job, &columns)?);
        Ok(Relay {
            brake: Arc::new(Brake::new(&job.name, outlets.names())),
            outlets,
            broker: None,
            observer: None,
            instructions: None,
            is_clearing: Arc::default(),
            settings: job.clone(),
            source,
            traffic: Traffic::open(&self.config.logs)?.map(Arc::new),
            outage_policy: outage_policy.clone(),
            outcomes: self.metrics.outcomes(&job.name),
        })
    }

    fn outlets(&self, job: &JobSettings, columns: &Columns) -> Result<Vec<Route>> {
        let mut own = self.config.gateways[&job.gateway].clone();
        if let Some(body) = &job.body {
            body.templates()
                .into_iter()
                .try_for_each(|template| columns.fill(template, &job.location.child("body")))?;
            own.body = Some(body.clone());
        }
        let mut outlets = vec![self.outlet(job, &own, columns)?];
        for (name, settings) in self
            .config
            .gateways
            .iter()
            .filter(|(name, _)| **name != job.gateway)
        {
            let is_named = job.mentions(name);
            if !is_named && job.route.is_none() {
                continue;
            }
            // A route may reach any gateway, except one that is made for another job's columns.
            let is_anothers = self
                .config
                .jobs
                .values()
                .any(|other| other.name != job.name && other.mentions(name));
            match self.outlet(job, settings, columns) {
                Err(_) if is_anothers && !is_named => {}
                outlet => outlets.push(outlet?),
            }
        }
        Ok(outlets)
    }

    fn outlet(
        &self,
        job: &JobSettings,
        settings: &GatewaySettings,
        columns: &Columns,
    ) -> Result<Route> {
        settings
            .templates()
            .into_iter()
            .try_for_each(|(location, template)| columns.fill(template, &location))?;
        let adds_id =
            settings.kind == GatewayKind::Http && settings.batch > 1 && settings.body.is_none();
        if adds_id && columns.names.iter().any(|name| name == "message_id") {
            let cause = "a batch adds `message_id` to each row, which has that column already. Give the gateway a `body`";
            return Err(settings.location.child("batch").error(cause));
        }
        let dispatcher = match self.dispatchers.lock().entry(settings.name.clone()) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => new
                .insert(Dispatcher::new(
                    settings,
                    self.metrics.latency(&settings.name),
                )?)
                .clone(),
        };
        let gateway = self.gateway(&GatewaySettings {
            region: job.region,
            ..settings.clone()
        })?;
        let protocol = Protocol {
            gateway,
            privacy: job.privacy.clone(),
        };
        Ok(Route {
            protocol: Arc::new(protocol),
            dispatcher,
        })
    }

    /// Readies `relay` for sending: it then follows operators' instructions, and reaches its workers.
    pub(crate) fn attach(&self, relay: &mut Relay, repository: &Repository) -> Result<()> {
        relay.instructions = Some(audit::watch_open_commands(
            repository,
            &relay.settings.name,
            {
                let owner = std::thread::current();
                move || owner.unpark()
            },
        )?);
        if relay.settings.queue == Queue::Broker {
            relay.broker = self.broker(repository)?;
        }
        Ok(())
    }

    pub(crate) fn has_broker(&self) -> bool {
        self.config.broker.is_some() || self.broker.lock().is_some()
    }

    pub(crate) fn broker(&self, repository: &Repository) -> Result<Option<Arc<dyn Broker>>> {
        let mut known = self.broker.lock();
        if let (None, Some(settings)) = (&*known, &self.config.broker) {
            *known = Some(broker::open(settings, repository.id())?);
        }
        Ok(known.clone())
    }

    pub(crate) fn gateway(&self, settings: &GatewaySettings) -> Result<Arc<dyn Gateway>> {
        gateway::build(settings, self.own_gateways.get(&settings.name).cloned())
    }
}

struct Columns {
    names: Vec<String>,
    source: Arc<dyn Source>,
}

impl Columns {
    fn require(&self, name: &str, location: &ConfigLocation) -> Result<()> {
        if self.names.iter().any(|column| column == name) {
            return Ok(());
        }
        let known = suggest(name, self.names.iter().map(String::as_str));
        Err(location.error(format!("the source has no column `{name}`. {known}")))
    }

    fn fill(&self, template: &Template, location: &ConfigLocation) -> Result<()> {
        for (name, as_column) in [("message_id", "row.message_id"), ("row", "pitcher.row.row")] {
            if template.variables().contains(name) && self.names.iter().any(|column| column == name)
            {
                return Err(location.error(format!(
                    "`{name}` is both a column and one of pitcher's names. Write `{as_column}` for the column, \
                     or `pitcher.{name}` for pitcher's"
                )));
            }
        }
        let mut names = template
            .variables()
            .iter()
            .filter(|name| !Variables::BUILT_IN.contains(&name.as_str()));
        names.try_for_each(|name| self.require(name, location))?;
        for name in template.names_tested_for_truth() {
            if let Some(text) = self.source.false_as_text(&name)? {
                return Err(location.error(format!(
                    "`{name}` holds false as the text '{text}', which a condition takes as true. \
                     Compare it, as in {name} != '{text}'"
                )));
            }
        }
        Ok(())
    }
}
