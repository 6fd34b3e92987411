//! The harness behind the suites that cross oxccl's crates.
//!
//! A [`Setup`] says how communicators are made, and a [`Team`] is all their ranks on one
//! [`Backend`]. A [`Case`] describes a collective call. A [`Trial`] is a case, or some transfers,
//! with data: the memory before, each rank's work, and the memory that must result.

mod backend;
mod case;
mod cycles;
mod element;
mod expected;
mod foreign;
mod graph;
mod interpreter;
mod job;
mod matrix;
mod norm;
mod parallel;
mod processes;
pub mod random;
mod reference;
mod rounding;
mod routing;
mod scope;
mod setup;
mod team;
mod transfers;
mod trial;
mod warm_up;
pub mod wire;

pub use backend::{Arena, Backend};
pub use case::{Case, Placing};
pub use cycles::{check_cycles, process_bytes};
pub use element::{Op, Values, from_float, to_float};
pub use foreign::ForeignKernel;
pub use graph::Capture;
pub use job::{Links, as_job, largest_of_all, own_rank};
pub use matrix::{Failures, run_matrix};
pub use norm::{NormCase, Sharing};
pub use parallel::parallel_map;
pub use processes::{Place, await_failure, in_processes, local_settings, pass_in_processes};
pub use reference::by_definition;
pub use routing::Routing;
pub use scope::{PROCESSES, Scope};
pub use setup::{Setup, Source, base_settings, built_in, built_ins};
pub use team::{Team, run_own_part, run_own_part_on};
pub use transfers::{Grouping, Message};
pub use trial::{Trial, Work};
pub use warm_up::code_of;
