//! Runs one rank's calls, on a GPU or on a CPU thread.

mod call_watch;
mod cpu;
mod gpu;
mod gpu_info;
mod graph_holds;
mod launch_cache;
mod local_ranks;
mod peer_access;
mod shared_gpu;
mod stream_order;

use std::time::Duration;

use crate::Error;

pub(crate) use cpu::CpuRank;
pub(crate) use gpu::GpuRank;
pub(crate) use gpu_info::GpuInfo;
pub use gpu_info::gpu_count;
pub(crate) use launch_cache::{CachedLaunch, LaunchCache, LaunchKey, ReadyCall};
pub(crate) use peer_access::PeerAccess;

pub(crate) enum Backend {
    Gpu(Box<GpuRank>),
    Cpu(CpuRank),
}

impl Backend {
    pub(crate) fn gpu(&self) -> Option<&GpuRank> {
        match self {
            Self::Gpu(gpu) => Some(gpu),
            Self::Cpu(_) => None,
        }
    }

    /// Waits for the calls of this backend's own `rank`.
    pub(crate) fn synchronize(&self, rank: usize) -> Result<(), Error> {
        match self {
            Self::Gpu(gpu) => gpu.synchronize(rank),
            Self::Cpu(cpu) => cpu.synchronize(),
        }
    }

    /// Waits for the rank's calls, and frees it.
    pub(crate) fn end(self) {
        match self {
            Self::Gpu(gpu) => gpu.end(),
            Self::Cpu(cpu) => drop(cpu),
        }
    }

    /// Whether the rank's calls end within `limit`.
    pub(crate) fn is_idle_within(&self, limit: Duration) -> bool {
        match self {
            Self::Gpu(gpu) => gpu.is_idle_within(limit),
            Self::Cpu(cpu) => cpu.is_idle_within(limit),
        }
    }
}
