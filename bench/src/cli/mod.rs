//! What the user types: flags, the variables of nccl-tests, and their parsers.

mod grouping;
pub mod lenient;
mod operation;
mod options;
pub mod parse;
mod topology;
pub mod traffic;

pub use self::grouping::Grouping;
pub use self::operation::{OpName, Operation};
pub use self::options::{Backend, COMPARE_ROUNDS, ITERATIONS, OURS, Options, Placements};
pub use self::topology::TopologyFlags;

/// The exit status. Wrong values get the one they have in nccl-tests, and clap's errors get 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Success = 0,
    Failure = 1,
    WrongValues = 7,
}
