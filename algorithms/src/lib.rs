//! Collective schedules: MSCCL XML, generators and the verifier.
//!
//! A [`Schedule`] comes from a file, an [`Algorithm`] or a [`Builder`]. [`verify`] proves it right
//! and gives a [`Verified`], which is all that the compiler accepts.
//!
//! ```
//! use oxccl_algorithms::{Algorithm, Collective, Rank, Request, verify, xml};
//!
//! let request = Request::new(Collective::Reduce, 4).with_root(Rank(2));
//! let text = xml::write(&Algorithm::Tree.generate(&request)?);
//! let verified = verify(xml::read(&text)?)?;
//! assert_eq!(verified.root(), Some(Rank(2)));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

#[doc(hidden)]
pub mod cost;
mod formats;
mod generate;
pub mod graph;
mod ir;
mod synth;
mod verify;

pub use formats::load::{load, load_from};
pub use formats::xml;
pub use generate::{Algorithm, GenerateError, Nodes, Request, UnknownAlgorithm};
#[doc(hidden)]
pub use ir::{
    Block, Buffer, Dependency, Location, Program, Step, StepKind, counted, dataflow, printable,
};
pub use ir::{
    Builder, Chunk, Collective, Finding, Placement, Protocol, Rank, Refusal, Schedule, SizeRange,
    Verdict,
};
pub use synth::{OneChunk, Progress, SynthesisError, Synthesized, synthesize};
pub use verify::{Verified, verify};

/// What the compiler and the `oxccl` command need beyond the library's interface.
#[doc(hidden)]
pub mod tools {
    pub use crate::formats::convert::{Exported, Repaired, export, repair};
    pub use crate::formats::load::{read_from, read_path, verify_file};
    pub use crate::formats::xml::write::Dialect;
    pub use crate::ir::{Culprit, Grid};
    pub use crate::verify::{
        Handled, Moves, TracedMove, VerifiedPart, fifo_slots, handled, trace, verify_part,
    };
}
