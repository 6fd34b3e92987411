//! The errors of the CUDA back end.

use std::path::PathBuf;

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
