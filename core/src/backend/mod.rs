//! Where a rank's calls run: on a GPU, or on a thread of its own.

mod card;
pub(crate) mod gpu;
pub(crate) mod host;
mod library;
mod stream_order;

pub(crate) use library::compiler;

pub(crate) enum Backend {
    Gpu(gpu::GpuRank),
    Host(host::HostRank),
}
