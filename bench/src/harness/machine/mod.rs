//! Where the ranks' buffers and streams are: on GPUs, or on the host.

mod copies;
pub mod cpu;
pub mod devices;
mod events;
pub mod gpu;
mod graph;
mod tiler;

use std::ops::Range;
use std::ptr;

use anyhow::{Context, Result};
use oxccl::cudarc::driver::sys::CUstream;

pub use self::events::Events;

use self::cpu::CpuMachine;
use self::devices::Gpus;
use self::gpu::GpuMachine;
pub use self::graph::Graphs;
use super::check::{Difference, Trial};
use super::job::Position;
use crate::cli::Backend;
use crate::launch::Team;

/// The hardware, before anything is allocated on it.
pub enum Devices {
    Cpu { ranks: usize },
    Gpus(Gpus),
}

impl Devices {
    /// Opens the hardware for `local_ranks`, which are this process's.
    pub fn open(backend: Backend, team: &Team, local_ranks: Range<usize>) -> Result<Self> {
        let ranks = team.processes() * local_ranks.len();
        let sees_gpu = backend == Backend::Auto && Gpus::count().is_ok();
        // A process that has lost its GPU must not go on alone with another backend.
        let any_gpu = team.gather("to look for a GPU", sees_gpu)?.contains(&true);
        match backend {
            Backend::Host => Ok(Self::Cpu { ranks }),
            Backend::Auto if !any_gpu => Ok(Self::Cpu { ranks }),
            Backend::Auto | Backend::Cuda => Gpus::open(team, local_ranks)
                .map(Self::Gpus)
                .context("the cuda backend needs a GPU (--backend host does not)"),
        }
    }

    pub fn room_for_each_buffer(&self) -> Result<usize> {
        let for_each_rank = match self {
            Self::Cpu { ranks } => cpu::room()? / ranks,
            Self::Gpus(gpus) => gpus.room_for_each_rank()?,
        };
        Ok(for_each_rank / 2)
    }

    /// Whether both libraries can reduce 8-bit floats here.
    pub fn reduce_fp8(&self) -> bool {
        match self {
            Self::Cpu { .. } => true,
            Self::Gpus(gpus) => gpus.all.iter().all(|gpu| gpu.sm >= 90),
        }
    }
}

/// It numbers the ranks of this process from 0.
pub enum Machine {
    Cpu(CpuMachine),
    Gpu(GpuMachine),
}

impl Machine {
    pub fn gpu(&self) -> Option<&GpuMachine> {
        match self {
            Self::Cpu(_) => None,
            Self::Gpu(machine) => Some(machine),
        }
    }

    pub fn address(&mut self, at: Position, width: usize) -> u64 {
        match self {
            Self::Cpu(machine) => machine.address(at, width),
            Self::Gpu(machine) => machine.memory.address(at, width),
        }
    }

    pub fn stream(&self, rank: usize) -> CUstream {
        self.gpu().map_or(ptr::null_mut(), |machine| {
            machine.memory.stream(rank).cu_stream()
        })
    }

    /// Waits until `ranks` are idle. `status` gives the library's first failure, and on the CPU it does the waiting.
    pub fn wait(&self, ranks: Range<usize>, mut status: impl FnMut() -> Result<()>) -> Result<()> {
        match self {
            Self::Cpu(_) => status(),
            Self::Gpu(machine) => machine.wait(ranks, status),
        }
    }

    pub fn fill(&mut self, trial: &Trial) -> Result<()> {
        match self {
            Self::Cpu(machine) => machine.fill(trial),
            Self::Gpu(machine) => machine.fill(trial)?,
        }
        Ok(())
    }

    pub fn compare(&mut self, trial: &Trial) -> Result<Vec<Difference>> {
        match self {
            Self::Cpu(machine) => Ok(machine.compare(trial)),
            Self::Gpu(machine) => machine.compare(trial),
        }
    }
}
