//! What synthesis tells its caller while it runs, and why it may fail.

use crate::ir::{Collective, Refusal};

pub const MOST_GPUS: u32 = 512;
/// Keeps the schedule's XML below the longest file that can be read.
pub const MOST_TRANSFERS: u64 = 1 << 23;

/// How far synthesis has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// It tries so many chunks for each GPU.
    Trying(u32),
    /// It has packed `done` of `all` trees.
    #[allow(missing_docs)]
    Packing { done: usize, all: usize },
    /// It builds and verifies the schedule.
    Verifying,
}

/// Why there is no schedule.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum SynthesisError {
    #[error("all_gather, reduce_scatter and all_reduce can be synthesized, but not {0}")]
    Collective(Collective),
    #[error("synthesis takes 2 to {MOST_GPUS} GPUs, and the graph has {0}")]
    Gpus(u32),
    #[error(
        "coming within 1% of the optimum takes over {MOST_TRANSFERS} transfers: \
         allow at most {0} chunks for each GPU"
    )]
    Transfers(u32),
    #[error("synthesis was stopped")]
    Stopped,
    #[error("the synthesized schedule is refused, which is a fault of oxccl: {0}")]
    Refused(#[from] Refusal),
}

/// Passes progress on, and fails once the caller wants to stop.
pub type Report<'a> = dyn FnMut(Progress) -> Result<(), SynthesisError> + 'a;
