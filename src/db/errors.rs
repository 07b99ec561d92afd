//! What the drivers' errors mean for the caller.

use diesel::result::{DatabaseErrorKind, Error as DieselError};

use crate::error::Error;

/// How the text of an error about a value starts.
pub(crate) const BAD_VALUE: &str = "bad value";

/// Whether this SQLSTATE, at login, means a wrong user, password or database.
pub(super) fn refused_login(state: &str) -> bool {
    state.starts_with("28") || matches!(state, "3D000" | "42000" | "42501")
}

/// Sorts a driver's error by whether the same statement may work later.
pub(super) fn classify(error: DieselError) -> Error {
    /// Lost connections, deadlocks, exhausted resources, shutdowns, I/O errors, killed queries.
    const PASSING_CLASSES: [&str; 6] = ["08", "40", "53", "57", "58", "70"];
    /// A demoted primary, an idle transaction that the server ended, and a lock time-out.
    const PASSING_STATES: [&str; 3] = ["25006", "25P03", "55P03"];
    /// MySQL gives these no SQLSTATE of their own, and SQLite gives none at all.
    const PASSING_TEXTS: [&str; 10] = [
        "Lock wait timeout",
        "read-only",
        "because of inactivity",
        "is full",
        "is locked",
        "disk I/O error",
        "Input/output error",
        "onnection",
        "communicating with the server",
        "needs to be re-prepared",
    ];
    let DieselError::DatabaseError(kind, details) = &error else {
        return Error::Failed(error.to_string());
    };
    let state = details.sqlstate().map(|state| state.to_string());
    // The details quote the row, and so do these two kinds of message.
    let text = match details.message() {
        text if text.starts_with("Duplicate entry") => without_quoted(text),
        text if state.as_ref().is_some_and(|state| state.starts_with("22"))
            || text.starts_with("Illegal mix") =>
        {
            format!("{BAD_VALUE}: {}", without_quoted(text))
        }
        text => text.to_owned(),
    };
    let passing = match state.as_deref() {
        None | Some("HY000") => PASSING_TEXTS.iter().any(|passing| text.contains(passing)),
        Some(state) => PASSING_CLASSES.contains(&&state[..2]) || PASSING_STATES.contains(&state),
    };
    match kind {
        DatabaseErrorKind::UniqueViolation => Error::Duplicate(text),
        DatabaseErrorKind::UnableToSendCommand | DatabaseErrorKind::ClosedConnection => {
            Error::Unavailable(text)
        }
        _ if passing => Error::Unavailable(text),
        // A statement prepared before an ALTER TABLE works again on a new connection.
        _ if text.starts_with("cached plan") => Error::Unavailable(text),
        _ => Error::Failed(text),
    }
}

fn without_quoted(text: &str) -> String {
    match text.find(['\'', '"']).zip(text.rfind(['\'', '"'])) {
        Some((first, last)) => format!("{}…{}", &text[..first], &text[last + 1..]),
        None => text.to_owned(),
    }
}
