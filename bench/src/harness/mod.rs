//! Runs, times and checks calls.

pub mod batch;
pub mod check;
pub mod implementation;
pub mod job;
pub mod machine;
pub mod runner;
pub mod sweep;
