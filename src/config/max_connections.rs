//! The `max_connections` setting, which bounds a process's connections to one database URL.

use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::values;
use crate::db::FEWEST_CONNECTIONS;

/// Files are kept back for every connection, so a huge bound would leave the gateways none.
const MOST_CONNECTIONS: usize = 500;

#[derive(Debug, Clone, Copy)]
pub(crate) struct MaxConnections(pub usize);

impl<'de> Deserialize<'de> for MaxConnections {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        match values::count::<MOST_CONNECTIONS, D>(input) {
            Ok(count) if count >= FEWEST_CONNECTIONS => Ok(Self(count)),
            Ok(_) => Err(Error::custom(format!(
                "it must be at least {FEWEST_CONNECTIONS}: one connection renews the leases, one \
                 has the locks that reveal a second pitcher, one is kept for the repository, and \
                 the jobs need two, so that one slow statement does not stop them all"
            ))),
            Err(_) => Err(Error::custom(format!(
                "expected a whole number from {FEWEST_CONNECTIONS} to {MOST_CONNECTIONS}"
            ))),
        }
    }
}
