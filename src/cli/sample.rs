//! `run-job --limit`, which is how a new config is tried. It shows each reply, and how that was judged.

use std::io::Write;
use std::sync::Arc;

use super::terminal::BAR;
use crate::app::Pitcher;
use crate::config::{Config, GatewayKind};
use crate::error::Result;
use crate::job::Summary;
use crate::logs::one_line;
use crate::message::{Ended, Status};

pub(super) fn run(pitcher: &Pitcher, job: &str, rows: usize) -> Result<Summary> {
    let (config, privacy) = (
        pitcher.resources.config.clone(),
        pitcher.resources.config.relay(job)?.privacy.clone(),
    );
    let show = move |ended: Ended<'_>| {
        let Ended {
            message,
            outcome,
            gateway,
        } = ended;
        let reply = privacy
            .censor_for(message.payload())
            .clean(&outcome.response);
        let judge = if outcome.status == Status::Sent {
            acceptance(&config, gateway)
        } else {
            ""
        };
        let line = format!(
            "row {}: {} at gateway {gateway}{judge}: {reply}",
            privacy.key_of(message),
            outcome.status.name()
        );
        // This is not logged, because the log's files hold no reply.
        BAR.suspend(|| _ = writeln!(std::io::stderr(), "{}", one_line(&line)));
    };
    crate::job::run::sample(&pitcher.resources, job, rows, Arc::new(show))
}

fn acceptance(config: &Config, gateway: &str) -> &'static str {
    match config.gateways.get(gateway) {
        Some(settings) if settings.success.is_some() => ", by its `success` rule",
        Some(settings) if settings.kind == GatewayKind::Http => {
            ", by its 2xx status alone, as it has no `success` rule"
        }
        _ => ", by the vendor's code",
    }
}
