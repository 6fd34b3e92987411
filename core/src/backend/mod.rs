//! Where a rank's calls run: on a GPU, or on a thread of its own.

mod capture;
pub(crate) mod cpu;
pub(crate) mod gpu;
mod gpu_info;
pub(crate) mod launch_cache;
mod local_ranks;
mod stream_order;

pub(crate) enum Backend {
    Gpu(gpu::GpuRank),
    Host(cpu::HostRank),
}
