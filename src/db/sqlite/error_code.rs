//! SQLite's result code for the last failed statement, which diesel leaves out of its errors.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, AtomicPtr, Ordering};

use diesel::connection::{Connection as _, InstrumentationEvent};
use diesel::sqlite::SqliteConnection;
use libsqlite3_sys as ffi;

use crate::db::errors::Cause;

pub(super) struct LastErrorCode(Arc<AtomicI32>);

impl LastErrorCode {
    /// The code is read as the statement fails, because diesel's clean-up afterwards resets it.
    pub fn watch(connection: &mut SqliteConnection) -> Self {
        let code = Arc::new(AtomicI32::new(0));
        let last = code.clone();
        // SAFETY: The handle is never closed or changed through this pointer.
        let handle = AtomicPtr::new(unsafe { connection.with_raw_connection(|handle| handle) });
        connection.set_instrumentation(move |event: InstrumentationEvent<'_>| {
            if let InstrumentationEvent::FinishQuery { error: Some(_), .. } = event {
                // SAFETY: The connection owns this closure, and calls it only from a statement of
                // its own. So the handle is open, and no other thread is using it.
                let code = unsafe { ffi::sqlite3_extended_errcode(handle.load(Ordering::Relaxed)) };
                last.store(code, Ordering::Relaxed);
            }
        });
        Self(code)
    }

    /// Returns why the last statement failed.
    pub fn cause(&self) -> Cause {
        let extended = self.0.load(Ordering::Relaxed);
        // The low byte of an extended code is the primary code.
        match extended & 0xff {
            ffi::SQLITE_BUSY => Cause::Locked,
            ffi::SQLITE_LOCKED | ffi::SQLITE_PROTOCOL | ffi::SQLITE_SCHEMA => Cause::Outage,
            ffi::SQLITE_FULL | ffi::SQLITE_IOERR | ffi::SQLITE_NOMEM => Cause::Outage,
            ffi::SQLITE_MISMATCH | ffi::SQLITE_TOOBIG => Cause::BadValue,
            ffi::SQLITE_ERROR => Cause::Statement,
            _ if extended == ffi::SQLITE_CONSTRAINT_DATATYPE => Cause::BadValue,
            _ => Cause::Other,
        }
    }
}
