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

mod builder;
mod collective;
mod convert;
#[doc(hidden)]
pub mod cost;
#[doc(hidden)]
pub mod dataflow;
mod generate;
mod limits;
mod load;
mod refusal;
mod schedule;
mod text;
#[doc(hidden)]
pub mod tools;
mod verify;
pub mod xml;

pub use builder::{Builder, Chunk};
pub use collective::Collective;
pub use generate::{Algorithm, GenerateError, Nodes, Request, UnknownAlgorithm};
pub use load::load;
pub use refusal::{Finding, Refusal, Verdict};
#[doc(hidden)]
pub use schedule::{Block, Buffer, Dependency, Location, Program, Step, StepKind};
pub use schedule::{Placement, Protocol, Rank, Schedule, SizeRange};
pub use text::printable;
pub use verify::{Verified, verify};
