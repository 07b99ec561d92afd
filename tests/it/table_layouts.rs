//! Tables that are shared, inherited or without transactions.
