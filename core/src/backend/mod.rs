//! Runs one rank's calls, on a GPU or on a CPU thread.

mod capture;
mod cpu;
mod gpu;
mod gpu_info;
mod launch_cache;
mod local_ranks;
mod stream_order;

use std::time::Duration;

use crate::Error;

pub(crate) use cpu::CpuRank;
pub(crate) use gpu::GpuRank;
pub(crate) use gpu_info::GpuInfo;
pub use gpu_info::gpu_count;
pub(crate) use launch_cache::{Launch, LaunchCache, LaunchKey};

/// Dropping a CPU rank waits for its calls. Dropping a communicator's last GPU rank waits for all.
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

    pub(crate) fn synchronize(&self) -> Result<(), Error> {
        match self {
            Self::Gpu(gpu) => gpu.synchronize(),
            Self::Cpu(cpu) => cpu.synchronize(),
        }
    }

    pub(crate) fn is_idle_within(&self, limit: Duration) -> bool {
        match self {
            Self::Gpu(gpu) => gpu.is_idle_within(limit),
            Self::Cpu(cpu) => cpu.is_idle_within(limit),
        }
    }
}
