//! Collective schedules: MSCCL XML, generators and the verifier.
#![forbid(unsafe_code)]

mod collective;
pub mod dataflow;
mod schedule;

pub use collective::Collective;
pub use schedule::{
    Block, Buffer, Dependency, Location, Placement, Program, Protocol, Rank, Schedule, SizeRange,
    Step, StepKind,
};
