//! A layer over ureq's connection that takes a request from twelve system calls to two.
//!
//! It writes head and body together, keeps the socket's time-out the same from one request to the
//! next, and skips the test for a closed connection right after a reply. It is also the last
//! point before the wire, so it knows whether a failed request may have arrived.

use std::cell::Cell;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ureq::Error;
use ureq::unversioned::transport::{Buffers, ConnectionDetails, Connector, NextTimeout, Transport};

use crate::error::Result;

/// The request that this thread is making. ureq passes nothing of ours down to a transport.
#[derive(Clone, Copy)]
pub(crate) struct Exchange {
    not_after: Option<Instant>,
    written: bool,
    was_too_late: bool,
    /// This comes from the first line of the reply, which can be read even where its headers
    /// cannot.
    status: Option<u16>,
}

thread_local! {
    static EXCHANGE: Cell<Exchange> = const { Cell::new(Exchange { not_after: None, written: false, was_too_late: false, status: None }) };
}

impl Exchange {
    pub fn begin(not_after: Instant) {
        EXCHANGE.set(Self {
            not_after: Some(not_after),
            written: false,
            was_too_late: false,
            status: None,
        });
    }

    pub fn has_written() -> bool {
        EXCHANGE.get().written
    }

    pub fn was_too_late() -> bool {
        EXCHANGE.get().was_too_late
    }

    pub fn status() -> Option<u16> {
        EXCHANGE.get().status
    }

    /// Notes the status, if `input` starts with the status line of a final reply.
    fn read(input: &[u8]) {
        let exchange = EXCHANGE.get();
        if exchange.status.is_none() && input.starts_with(b"HTTP/1.") {
            let status = input
                .get(9..12)
                .and_then(|digits| str::from_utf8(digits).ok()?.parse().ok());
            EXCHANGE.set(Self {
                status: status.filter(|status| *status >= 200),
                ..exchange
            });
        }
    }

    fn write() -> Result<(), Error> {
        let exchange = EXCHANGE.get();
        if !exchange.written
            && exchange
                .not_after
                .is_some_and(|deadline| Instant::now() >= deadline)
        {
            EXCHANGE.set(Self {
                was_too_late: true,
                ..exchange
            });
            return Err(io::Error::other("the lease ran out first").into());
        }
        EXCHANGE.set(Self {
            written: true,
            ..exchange
        });
        Ok(())
    }
}

/// Lets all agents use one connector, and so one TLS configuration and session cache.
#[derive(Debug)]
pub(crate) struct SharedConnector<C>(pub Arc<C>);

impl<In: Transport, C: Connector<In>> Connector<In> for SharedConnector<C> {
    type Out = C::Out;

    fn connect(
        &self,
        details: &ConnectionDetails<'_>,
        inner: Option<In>,
    ) -> Result<Option<C::Out>, Error> {
        self.0.connect(details, inner)
    }
}

#[derive(Debug)]
pub(crate) struct TunedConnector<C>(pub C);

impl<C: Connector> Connector for TunedConnector<C> {
    type Out = TunedConnection<C::Out>;

    fn connect(
        &self,
        details: &ConnectionDetails<'_>,
        _: Option<()>,
    ) -> Result<Option<Self::Out>, Error> {
        // What is said to a proxy on the way is not yet the request.
        let before = EXCHANGE.get();
        let connected = self.0.connect(details, None);
        EXCHANGE.set(before);
        Ok(connected?.map(|inner| TunedConnection {
            inner,
            unsent: Vec::new(),
            last_read: Instant::now(),
        }))
    }
}

#[derive(Debug)]
pub(crate) struct TunedConnection<T> {
    inner: T,
    unsent: Vec<u8>,
    last_read: Instant,
}

impl<T: Transport> TunedConnection<T> {
    fn flush(&mut self, timeout: NextTimeout) -> Result<(), Error> {
        let room = self.inner.buffers().output().len();
        for piece in self.unsent.chunks(room) {
            Exchange::write()?;
            self.inner.buffers().output()[..piece.len()].copy_from_slice(piece);
            self.inner.transmit_output(piece.len(), rounded(timeout))?;
        }
        self.unsent.clear();
        Ok(())
    }
}

/// ureq calls `setsockopt` whenever the time left differs from the last, which is every time.
fn rounded(mut timeout: NextTimeout) -> NextTimeout {
    const STEP_MILLIS: u64 = 20;
    if !timeout.after.is_not_happening() {
        let millis = (timeout.after.as_millis() as u64 + 1).next_multiple_of(STEP_MILLIS);
        let limit = Some(Duration::from_millis(millis).into());
        (timeout.per_read, timeout.per_write) = (limit, limit);
        timeout.after = Duration::from_millis(millis + STEP_MILLIS).into();
    }
    timeout
}

impl<T: Transport> Transport for TunedConnection<T> {
    fn buffers(&mut self) -> &mut dyn Buffers {
        self.inner.buffers()
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        let output = self.inner.buffers().output();
        let room = output.len();
        self.unsent.extend_from_slice(&output[..amount]);
        if self.unsent.len() >= room {
            self.flush(timeout)?;
        }
        Ok(())
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        if !self.unsent.is_empty() {
            self.flush(timeout)?;
            // On a busy machine a quick reply is then here already, and nobody has to wake us.
            std::thread::yield_now();
        }
        let progress = self.inner.await_input(rounded(timeout))?;
        Exchange::read(self.inner.buffers().input());
        self.last_read = Instant::now();
        Ok(progress)
    }

    fn is_open(&mut self) -> bool {
        // A close that comes this soon after a reply would race the test anyway.
        self.last_read.elapsed() < Duration::from_micros(200) || self.inner.is_open()
    }

    fn is_tls(&self) -> bool {
        self.inner.is_tls()
    }
}
