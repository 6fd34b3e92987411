//! Links between the ranks of an oxccl communicator.
//!
//! A *link* is memory that one rank writes and one rank reads. It lies with the reader, so every
//! wait polls local memory. A [`Mesh`] joins each ordered pair of ranks, and each rank with itself,
//! by one link. This crate knows no collective.

pub mod cuda;
mod device_struct;
mod health;
mod host;
pub mod link;
mod mesh;
mod p2p;

pub use device_struct::{DeviceField, DeviceStruct};
pub use health::{Failure, Health, Report};
pub use mesh::{LinkKind, Mesh};
pub use p2p::{Reach, lines_are_atomic};

/// Why links could not be made or used.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// `libcuda.so.1` cannot be loaded.
    #[error("no NVIDIA driver: libcuda.so.1 is not on the loader's path")]
    NoDriver,
    /// The driver predates the calls we make.
    #[error("the NVIDIA driver offers CUDA {}.{}, and oxccl needs 12.0 or later", .0 / 1000, .0 % 1000 / 10)]
    OldDriver(i32),
    /// The driver refused a call.
    #[error("could not {action}: {reason}")]
    Cuda {
        /// What we tried.
        action: &'static str,
        /// The driver's words.
        reason: String,
    },
    /// Two GPUs cannot reach each other's memory.
    #[error("GPU {0} has no peer access to GPU {1}")]
    NoPeerAccess(usize, usize),
    /// The system refused host memory.
    #[error("could not allocate {0} bytes of host memory for links")]
    OutOfMemory(usize),
}
