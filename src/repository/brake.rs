//! `pitcher_brake`
