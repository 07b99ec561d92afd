//! Each job has one lease, which elects its master, keeps its runs apart and reveals crashes.
//!
//! - The lease is held while its holder's heartbeat has not expired, by the database's clock.
//! - Each new holder raises the epoch. Each write share-locks the lease row and checks the epoch,
//!   so a deposed master commits nothing, and a takeover waits for the writes under way.
//! - Requests and deletes leave the repository's reach, so they check a local deadline instead. It
//!   counts from before the last renewal and ends a little before the database's does.
//! - A lease that expired but was not taken is renewed, so an outage of the repository costs its
//!   master nothing.

mod election;
mod held;
mod renewal;
mod standby;

pub(crate) use election::{Acquire, acquire};
pub(crate) use held::Lease;
pub(crate) use renewal::Renewal;
pub(crate) use standby::{LOOK_INTERVAL, Sighting, Standby};
