//! The representations of a schedule, the builder that makes one, and the diagnostics about one.

mod builder;
mod collective;
pub mod dataflow;
mod diagnostics;
mod grid;
pub(crate) mod limits;
mod schedule;

pub use builder::{Builder, Chunk};
pub use collective::Collective;
pub(crate) use diagnostics::Faults;
pub use diagnostics::{Culprit, Finding, Refusal, Verdict, counted, printable};
pub use grid::Grid;
pub use schedule::{
    Block, Buffer, Dependency, Location, Placement, Program, Protocol, Rank, Schedule, SizeRange,
    Step, StepKind,
};
