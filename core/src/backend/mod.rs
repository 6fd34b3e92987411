//! Where a rank's calls run: on a GPU, or on a thread of its own.

mod card;
mod device;
pub(crate) mod gpu;
pub(crate) mod host;
mod library;
mod retirement;
mod stream_order;

pub(crate) use library::compiler;
pub(crate) use retirement::{Retired, Sweep};

pub(crate) enum Backend {
    Gpu(gpu::GpuRank),
    Host(host::HostRank),
}
