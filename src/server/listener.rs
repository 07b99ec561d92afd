//! An HTTP server on a thread of its own, for as long as the process lives.

use std::net::{SocketAddr, TcpListener};

use axum::Router;

use crate::error::{Error, Result};

/// Handlers block on the databases, so they run on these threads. Most are left for receipts.
const BLOCKING_THREADS: usize = 12;

/// Starts to serve `routes`, and returns the address, which has the real port if 0 was asked for.
pub(crate) fn listen(address: SocketAddr, routes: Router) -> Result<SocketAddr> {
    let listener = TcpListener::bind(address)
        .map_err(|error| Error::Failed(format!("cannot listen on {address}: {error}")))?;
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(BLOCKING_THREADS)
        .build()?;
    std::thread::spawn(move || {
        let served = runtime.block_on(async {
            axum::serve(tokio::net::TcpListener::from_std(listener)?, routes).await
        });
        if let Err(error) = served {
            log::error!("no longer listening on {address}: {error}");
        }
    });
    Ok(address)
}
