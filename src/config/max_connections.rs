//! The `max_connections` setting, which bounds a process's connections to one database URL.

use serde::Deserialize;

use crate::db::FEWEST_CONNECTIONS;

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "usize")]
pub(crate) struct MaxConnections(pub usize);

impl TryFrom<usize> for MaxConnections {
    type Error = String;

    fn try_from(count: usize) -> Result<Self, String> {
        if count < FEWEST_CONNECTIONS {
            return Err(format!(
                "it must be at least {FEWEST_CONNECTIONS}: one connection renews the leases, one has the claims, one \
                 is kept for the repository, and the jobs need two, so that one slow statement does not stop them all"
            ));
        }
        Ok(Self(count))
    }
}
