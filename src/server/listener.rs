//! An HTTP server on a thread of its own, for as long as the process lives.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::{HeaderValue, Request, header};
use axum::response::Response;
use axum::serve::Listener;
use futures_util::{StreamExt, stream};
use hyper::body::{Body as _, Incoming};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_io_timeout::TimeoutStream;

use super::bodies::LARGEST_BODY;
use super::connections::{ConnectionPhase, OpenConnections, SharedPhase};
use crate::error::{Error, Result};

/// Handlers block on the databases. Each kind of handler limits itself to a part of these.
const BLOCKING_THREADS: usize = 16;
/// This many clients can wait in the kernel, where they take none of the process's files.
const BACKLOG: u32 = 1024;
/// hyper counts this from the end of the last answer, so it also closes an idle connection.
const HEAD_TIMEOUT: Duration = Duration::from_secs(20);
/// A client may leave an answer unread for this long.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// A client whose request was refused early may go on sending it for this long.
const LINGER: Duration = Duration::from_secs(2);
/// This is the size of a connection's buffer, which a request's head must fit in.
const LARGEST_HEAD: usize = 32 << 10;

/// Returns the address that it listens on, which has a port even if `address` asked for any.
pub(crate) fn listen(
    address: SocketAddr,
    routes: Router,
    most_connections: usize,
) -> Result<SocketAddr> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(BLOCKING_THREADS)
        .build()?;
    let listener = runtime
        .block_on(async { bind(address) })
        .map_err(|error| Error::Failed(format!("cannot listen on {address}: {error}")))?;
    let address = listener.local_addr()?;
    let connections = OpenConnections::new(most_connections);
    std::thread::spawn(move || runtime.block_on(accept_clients(listener, routes, connections)));
    Ok(address)
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

async fn accept_clients(
    mut listener: TcpListener,
    routes: Router,
    mut connections: OpenConnections,
) {
    loop {
        // Unlike tokio's own `accept`, axum's waits out an error.
        let (socket, _) = Listener::accept(&mut listener).await;
        let serve = |phase| serve_client(socket, routes.clone(), phase);
        connections.admit(serve).await;
    }
}

async fn serve_client(socket: TcpStream, routes: Router, phase: SharedPhase) {
    let mut socket = pin!(TimeoutStream::new(socket));
    socket
        .as_mut()
        .set_write_timeout_pinned(Some(WRITE_TIMEOUT));
    let service = service_fn(move |request| respond(request, routes.clone(), phase.clone()));
    let served = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_buf_size(LARGEST_HEAD)
        .serve_connection(TokioIo::new(socket.as_mut()), service)
        .await;
    if served.is_ok() {
        // Closing a socket that has unread input resets it, and the client might lose its answer.
        let (mut rest, mut nowhere) = (socket.take(LARGEST_BODY as u64), tokio::io::sink());
        let _ = tokio::time::timeout(LINGER, tokio::io::copy(&mut rest, &mut nowhere)).await;
    }
}

/// Has `routes` answer a request, and keeps the connection's phase up to date meanwhile.
async fn respond(
    request: Request<Incoming>,
    routes: Router,
    phase: SharedPhase,
) -> Result<Response, Infallible> {
    let request = request.map(|body| watch_for_end(body, phase.clone()));
    let mut response = TowerToHyperService::new(routes).call(request).await?;
    if phase.get() != ConnectionPhase::Answering {
        // The body was left unread, so no other request can follow it.
        let close = HeaderValue::from_static("close");
        response.headers_mut().insert(header::CONNECTION, close);
    }
    phase.await_client();
    Ok(response)
}

/// Returns a body that sets the connection's phase to `Answering` once it has been read to its end.
fn watch_for_end(body: Incoming, phase: SharedPhase) -> Body {
    if body.is_end_stream() {
        phase.start_answering();
        return Body::empty();
    }
    phase.await_client();
    let end = stream::poll_fn(move |_| {
        phase.start_answering();
        Poll::Ready(None)
    });
    Body::from_stream(Body::new(body).into_data_stream().chain(end))
}
