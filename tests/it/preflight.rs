//! `check` and start-up try what a run will do with its databases.
