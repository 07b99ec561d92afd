//! What `serve` listens for, when the config has a `[server]`. A standby answers too.

mod api;
mod assets;
mod board;
mod guard;
mod listener;
mod monitoring;
mod receipts;

use std::sync::Arc;
use std::thread;

use axum::routing::{any, get};
use axum::{Router, middleware};

use self::board::Board;
use self::guard::Guard;
pub(crate) use self::listener::listen;
use self::receipts::Receipts;
use crate::daemon;
use crate::error::Result;
use crate::job::Resources;

/// Serves the jobs, and takes calls meanwhile.
pub(crate) fn serve(resources: &Resources) -> Result<()> {
    let Some(settings) = &resources.config.server else {
        return daemon::serve(resources);
    };
    let receipts = Arc::new(Receipts::new(resources)?);
    // Each has its own, so that a slow search never holds up a health check.
    let [board, monitors] = [(); 2].map(|()| Arc::new(Board::new(resources)));
    let routes = api::routes()
        .route(
            "/metrics",
            get(monitoring::metrics).with_state(monitors.clone()),
        )
        .route_layer(middleware::from_fn_with_state(
            Arc::new(Guard::new(&resources.config, settings)),
            guard::admit,
        ))
        .route("/healthz", get(monitoring::health).with_state(monitors))
        .with_state(board.clone())
        .merge(
            Router::new()
                .route("/receipts/{gateway}", any(receipts::take))
                .with_state(receipts.clone()),
        )
        .merge(assets::routes())
        .layer(middleware::map_response(guard::harden));
    let address = listen(settings.listen, routes).map_err(|error| error.about("server.listen"))?;
    log::info!("listening on http://{address}");
    let stop = resources.stop().clone();
    thread::spawn(move || receipts.apply_early_ones(&stop));
    let served = daemon::serve(resources);
    board.await_restarts();
    served
}
