//! Where the ranks' buffers and streams are: on GPUs, or on the host.

mod copies;
pub mod cpu;
mod events;
pub mod gpu;
mod graph;
mod tiler;

use std::ops::Range;
use std::ptr;

use anyhow::{Context, Result};
use oxccl::cudarc::driver::sys::CUstream;

use self::cpu::CpuMachine;
pub use self::events::Events;
use self::gpu::{Allocator, GpuMachine, Gpus};
pub use self::graph::Graphs;
use crate::cli::options::Backend;
use crate::harness::check::{Difference, GUARD, Trial};
use crate::harness::implementation::oxccl::Driver;
use crate::harness::job::Position;
use crate::harness::sweep::Sweep;

/// Every byte of a fresh allocation: an ordinary number in each type.
const FILLER: u8 = 0x3c;

/// The hardware, before anything is allocated on it.
pub enum Devices {
    Cpu { ranks: usize },
    Gpus(Gpus),
}

impl Devices {
    pub fn open(backend: Backend, sweep: &Sweep) -> Result<Self> {
        let ranks = sweep.team.processes() * sweep.ranks_each;
        let sees_gpu = backend == Backend::Auto && Gpus::count().is_ok();
        // A process that has lost its GPU must not go on alone with another backend.
        let any_gpu = sweep
            .team
            .gather("to look for a GPU", sees_gpu)?
            .contains(&true);
        match backend {
            Backend::Host => Ok(Self::Cpu { ranks }),
            Backend::Auto if !any_gpu => Ok(Self::Cpu { ranks }),
            Backend::Auto | Backend::Cuda => Gpus::open(sweep)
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
    /// Opens the backend that the flags ask for, and allocates as they say.
    pub fn open(sweep: &mut Sweep) -> Result<Self> {
        let options = sweep.options.clone();
        let allocate = |context: &_, bytes| gpu::allocate(&options, context, bytes);
        Self::new(Devices::open(options.backend, sweep)?, sweep, &allocate)
    }

    /// Allocates for the largest row of `sweep`, after leaving out those that do not fit.
    pub fn new(devices: Devices, sweep: &mut Sweep, allocate: Allocator) -> Result<Self> {
        sweep.fit(&devices)?;
        let bytes = sweep.max_bytes + (sweep.options.unalign + GUARD) * size_of::<u64>();
        Ok(match devices {
            Devices::Cpu { .. } => Self::Cpu(CpuMachine::new(sweep.ranks_each, bytes)?),
            Devices::Gpus(gpus) => Self::Gpu(GpuMachine::new(gpus, bytes, allocate, sweep)?),
        })
    }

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

    /// Waits for everything that `driver` has enqueued on its `ranks`.
    pub fn wait(&self, ranks: Range<usize>, driver: &mut dyn Driver) -> Result<()> {
        match self {
            Self::Cpu(_) => driver.status(),
            Self::Gpu(machine) => machine.wait(ranks, driver),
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
