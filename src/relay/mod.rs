//! What the steps of a relay share.

mod brake;
mod cycle;
mod ordering;
mod parts;
mod reader;
mod router;
mod scanner;
mod session;

pub(crate) use self::brake::Brake;
pub(crate) use self::cycle::{Cycle, CycleCounts};
pub(crate) use self::ordering::{Order, OrderGate};
pub(crate) use self::parts::{Observer, Relay};
pub(crate) use self::reader::Reader;
pub(crate) use self::router::{Route, Router};
pub(crate) use self::scanner::{ReadLimit, ReadRequest, Waiting};
pub(crate) use self::session::SendSession;
