//! An operator's questions. Answering them takes no lease, sends nothing and changes no row.

mod preview;
mod search;
mod status;

pub(crate) use search::{Search, Sighting};
pub(crate) use status::JobStatus;
