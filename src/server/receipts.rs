//! `/receipts/GATEWAY`. A call is acknowledged only once its receipts are committed.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::request::Parts;
use axum::http::{Request, StatusCode};

use crate::admin::Admin;
use crate::error::Result;
use crate::gateway::{BadCall, Gateway};
use crate::job::Resources;
use crate::logs::TrafficLog;
use crate::message::Receipt;
use crate::repository::receipt;
use crate::stop::Stop;

pub(super) struct Receipts {
    gateways: HashMap<String, Arc<dyn Gateway>>,
    admin: Admin,
    traffic: Option<TrafficLog>,
}

pub(super) async fn take(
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
        let (config, mut gateways) = ((&resources.config), HashMap::new());
        for (name, settings) in &config.gateways {
            // Receipts need no body, and a gateway may get its own only from a job.
            let from_job = || {
                config
                    .relays
                    .values()
                    .filter(|job| job.gateway == *name)
                    .find_map(|job| job.body.clone())
            };
            let mut settings = settings.clone();
            settings.body = settings.body.or_else(from_job);
            gateways.insert(name.clone(), resources.gateways.protocol(&settings)?);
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
        let (answer, receipts) = match gateway.receipts(call) {
            Ok(receipts) if self.store(name, &receipts).is_ok() => (StatusCode::OK, receipts),
            Ok(receipts) => (StatusCode::SERVICE_UNAVAILABLE, receipts),
            Err(BadCall::NotAuthentic) => (StatusCode::FORBIDDEN, Vec::new()),
            Err(BadCall::Unreadable) => (StatusCode::BAD_REQUEST, Vec::new()),
        };
        self.traffic
            .iter()
            .for_each(|traffic| traffic.webhook(name, answer.as_u16(), &receipts));
        answer
    }

    fn store(&self, gateway: &str, receipts: &[Receipt]) -> Result<()> {
        let repository = self.admin.repository()?;
        // The words after a receipt's code may quote the message, which is no longer at hand to compare.
        let redacts = self.admin.config().relays.values().any(|job| {
            !job.privacy.redact.0.is_empty() && (job.mentions(gateway) || job.route.is_some())
        });
        receipts.iter().cloned().try_for_each(|mut receipt| {
            receipt.detail.truncate(
                receipt
                    .detail
                    .find(' ')
                    .filter(|_| redacts)
                    .unwrap_or(usize::MAX),
            );
            receipt::store(&repository, gateway, &receipt)
        })
    }

    /// A receipt may come before its result is written, by this node or by any other.
    pub fn apply_early_ones(&self, stop: &Stop) {
        let mut pruned = None::<Instant>;
        while !stop.is_requested() {
            let started = Instant::now();
            let applied = self.admin.repository().and_then(|repository| {
                if pruned.is_none_or(|at| at.elapsed() > Duration::from_secs(3600)) {
                    receipt::prune(&repository)?;
                    pruned = Some(Instant::now());
                }
                receipt::apply_early(&repository)
            });
            if applied.unwrap_or(0) == 0 {
                // However many wait in vain, looking takes a small part of the time.
                stop.sleep(
                    (started.elapsed() * 50).clamp(Duration::from_secs(1), Duration::from_secs(30)),
                );
            }
        }
    }
}
