//! One module for each subcommand.

pub mod bench;
pub mod check;
pub mod compare;
pub mod completions;
pub mod convert;
pub mod doctor;
pub mod run;
pub mod show;
pub mod simulate;
pub mod tune;
