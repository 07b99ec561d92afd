//! `pitcher_source`
