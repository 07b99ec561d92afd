//! Keeps private text out of logs, errors, stored contexts, commands' output and pages.
//!
//! The code that writes each of those calls [`clean`], which masks secrets, phone numbers and
//! e-mail addresses. So code that only makes an error or a log line has nothing to remember. Text
//! about one message, such as its key or a reply, first goes through that message's censor,
//! which knows its recipient and its redacted values.

mod censor;
mod cleaning;
mod contacts;
mod decoded;
mod job;

pub(crate) use self::censor::Censor;
pub(crate) use self::cleaning::{clean, clean_json};
pub(crate) use self::contacts::{add_region, mask};
pub(crate) use self::job::{Privacy, Redaction};
