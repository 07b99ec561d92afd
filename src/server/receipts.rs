//! `/receipts/GATEWAY`. A call is acknowledged only once its receipts are committed.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::request::Parts;
use axum::http::{Request, StatusCode};

use crate::admin::Admin;
use crate::config::JobSettings;
use crate::error::Result;
use crate::gateway::{BadCall, Gateway};
use crate::job::Resources;
use crate::logs::TrafficLog;
use crate::message::Receipt;
use crate::repository::receipt;
use crate::stop::Stop;

const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);

struct ReceiptGateway {
    protocol: Arc<dyn Gateway>,
    /// Whether a job that may send through this gateway has `redact`.
    redacts: bool,
}

pub(super) struct Receipts {
    gateways: HashMap<String, ReceiptGateway>,
    admin: Admin,
    traffic: Option<TrafficLog>,
}

pub(super) async fn receive(
    State(receipts): State<Arc<Receipts>>,
    Path(gateway): Path<String>,
    head: Parts,
    body: Bytes,
) -> StatusCode {
    let call = Request::from_parts(head, body.to_vec());
    let answer = tokio::task::spawn_blocking(move || receipts.answer(&gateway, &call));
    answer.await.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
}

impl Receipts {
    pub fn new(resources: &Resources) -> Result<Self> {
        let config = &resources.config;
        let mut gateways = HashMap::new();
        for (name, settings) in &config.gateways {
            // Receipts need no `body`, but some kinds cannot be built without one, and a job may be
            // the only place that sets it.
            let mut settings = settings.clone();
            if settings.body.is_none() {
                let mut jobs = config.relays.values().filter(|job| job.gateway == *name);
                settings.body = jobs.find_map(|job| job.body.clone());
            }
            let gateway = ReceiptGateway {
                protocol: resources.gateways.protocol(&settings)?,
                redacts: config.relays.values().any(|job| redacts_for(job, name)),
            };
            gateways.insert(name.clone(), gateway);
        }
        Ok(Self {
            gateways,
            admin: Admin::new(resources),
            traffic: TrafficLog::open(&config.logs)?,
        })
    }

    fn answer(&self, name: &str, call: &Request<Vec<u8>>) -> StatusCode {
        let Some(gateway) = self.gateways.get(name) else {
            return StatusCode::NOT_FOUND;
        };
        let (answer, receipts) = match gateway.protocol.receipts(call) {
            Ok(receipts) => match self.store(name, gateway, &receipts) {
                Ok(()) => (StatusCode::OK, receipts),
                Err(_) => (StatusCode::SERVICE_UNAVAILABLE, receipts),
            },
            Err(BadCall::NotAuthentic) => (StatusCode::FORBIDDEN, Vec::new()),
            Err(BadCall::Unreadable) => (StatusCode::BAD_REQUEST, Vec::new()),
        };
        if let Some(traffic) = &self.traffic {
            traffic.webhook(name, answer.as_u16(), &receipts);
        }
        answer
    }

    fn store(&self, name: &str, gateway: &ReceiptGateway, receipts: &[Receipt]) -> Result<()> {
        let repository = self.admin.repository()?;
        for receipt in receipts {
            let mut receipt = receipt.clone();
            // Only the receipt's code is kept. The words after it may quote a redacted value, which
            // is no longer at hand to search for.
            if gateway.redacts
                && let Some(end_of_code) = receipt.detail.find(' ')
            {
                receipt.detail.truncate(end_of_code);
            }
            receipt::store(&repository, name, &receipt)?;
        }
        Ok(())
    }

    /// Until `stop`, applies the receipts that came before any node had stored their results.
    pub fn apply_early_ones(&self, stop: &Stop) {
        let mut pruned_at: Option<Instant> = None;
        while !stop.is_requested() {
            let started = Instant::now();
            let applied = self.admin.repository().and_then(|repository| {
                if pruned_at.is_none_or(|at| at.elapsed() > PRUNE_INTERVAL) {
                    receipt::prune(&repository)?;
                    pruned_at = Some(Instant::now());
                }
                receipt::apply_early(&repository)
            });
            if applied.unwrap_or(0) == 0 {
                // The pause grows with the query's time, so that many receipts with no result do
                // not keep the repository busy.
                let pause = started.elapsed() * 50;
                stop.sleep(pause.clamp(Duration::from_secs(1), Duration::from_secs(30)));
            }
        }
    }
}

/// Returns whether `job` has `redact` and may send through `gateway`. A `route` may name any.
fn redacts_for(job: &JobSettings, gateway: &str) -> bool {
    !job.privacy.redact.0.is_empty() && (job.mentions(gateway) || job.route.is_some())
}
