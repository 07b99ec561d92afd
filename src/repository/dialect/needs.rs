//! The privileges that a run needs, and the errors that tell the user what is missing.

use crate::error::{Error, Result};

pub(super) const CANNOT_RECORD: &str = "a run could not record what it sends";
pub(super) const RESTORE: &str = "Restore it, or create it as `pitcher schema` prints it";

/// One privilege on one table or sequence.
pub(crate) struct Need {
    pub object: &'static str,
    pub privilege: &'static str,
    /// A statement that needs the privilege, for a database whose catalogue cannot be asked.
    pub statement: String,
}

impl Need {
    /// Returns what drawing from a counter needs if the counter is a table.
    pub(super) fn of_counter_table(object: &'static str) -> Self {
        Self {
            object,
            privilege: "SELECT, UPDATE",
            statement: format!("UPDATE {object} SET ID = ID WHERE 1 = 0"),
        }
    }
}

/// Returns the error for a read-only database. It is not a usage error, because a provider may lift
/// it, and a service manager should then try again.
pub(super) fn read_only(setting: &str) -> Error {
    Error::Failed(format!(
        "it is read-only, so {CANNOT_RECORD}. Turn `{setting}` off"
    ))
}

/// Fails with a list of the grants to make, unless `missing` is empty.
pub(super) fn require_grants(missing: &[&Need]) -> Result<()> {
    if missing.is_empty() {
        return Ok(());
    }
    let mut grants = Vec::new();
    for needs in missing.chunk_by(|one, next| one.object == next.object) {
        let privileges: Vec<_> = needs.iter().map(|need| need.privilege).collect();
        grants.push(format!("{} ON {}", privileges.join(", "), needs[0].object));
    }
    Err(Error::Usage(format!(
        "{CANNOT_RECORD}. Grant this user {}",
        grants.join("; ")
    )))
}
