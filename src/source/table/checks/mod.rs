//! Finds what is wrong with a table or its settings: at start-up, for `check`, and while running.

pub(super) mod indexes;
pub(super) mod startup;
pub(super) mod warnings;
