//! Where the ranks' buffers and streams are: on GPUs, or on the CPU.

mod copies;
pub mod cpu;
pub mod devices;
mod events;
pub mod gpu;
mod graph;
mod tiler;

use std::ops::Range;
use std::ptr;

use anyhow::Result;
use oxccl::cudarc::driver::sys::CUstream;

use self::cpu::CpuMachine;
pub use self::events::Events;
use self::gpu::GpuMachine;
pub use self::graph::Graphs;
use super::case::Position;
use super::check::{Difference, Trial};

/// The buffers and streams of this process's ranks, which it numbers from 0.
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

    /// Waits until `ranks` are idle. `status` gives the library's first failure, and on the CPU it
    /// does the waiting.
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
