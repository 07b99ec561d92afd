//! What `serve` listens for, when the config has a `[server]`.

mod listener;
mod receipts;

use std::sync::Arc;
use std::thread;

use axum::Router;
use axum::routing::any;

pub(crate) use self::listener::listen;
use self::receipts::Receipts;
use crate::error::Result;
use crate::job::Pitcher;

/// Serves the jobs, and takes calls meanwhile. A standby takes them too.
pub(crate) fn serve(pitcher: &Pitcher) -> Result<()> {
    let Some(settings) = &pitcher.config().server else { return pitcher.serve() };
    let receipts = Arc::new(Receipts::new(pitcher)?);
    let routes = Router::new().route("/receipts/{gateway}", any(receipts::take)).with_state(receipts.clone());
    let address = listen(settings.listen, routes).map_err(|error| error.about("server.listen"))?;
    log::info!("listening on http://{address}");
    let stop = pitcher.stop().clone();
    thread::spawn(move || receipts.apply_early_ones(&stop));
    pitcher.serve()
}
