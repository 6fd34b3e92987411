//! The oxccl compiler: verified schedules to CUDA kernels and host code.
//!
//! A [`Plan`] is made once for a schedule. For each size it is [`Cut`] into slices, and each rank's
//! launch is [`Prepared`]. The [`cuda`] back end and the [`host`] executor run the same launches.

pub mod cuda;
mod cut;
mod element;
mod group;
pub mod host;
mod launch;
mod operator;
mod plan;
mod protocol;
mod table;
mod trace;

use std::path::PathBuf;

pub use cut::{Cut, Extent};
pub use element::{DataType, ReduceOp, Scalar};
pub use group::{Direction, Queues, Transfer};
pub use launch::{Buffers, Prepared};
pub use operator::Operator;
pub use plan::{Plan, SourceStep};
pub use protocol::Protocol;
pub use trace::{Event, Track};

/// Why a kernel could not be made or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No NVRTC was found.
    #[error(
        "NVRTC 12 or later was not found. Install a CUDA toolkit and set CUDA_HOME, or `pip install \
         nvidia-cuda-nvrtc` in an active environment, or set OXCCL_NVRTC to the path of libnvrtc.so.13"
    )]
    NoNvrtc,
    /// The NVRTC that the user named cannot be loaded.
    #[error("cannot load NVRTC from {} (OXCCL_NVRTC): {}", .0.display(), .1)]
    BadNvrtc(PathBuf, String),
    /// NVRTC refused the source.
    #[error("NVRTC failed: {0}")]
    Compile(String),
    /// The driver refused a call.
    #[error(transparent)]
    Driver(#[from] oxccl_transports::Error),
}
