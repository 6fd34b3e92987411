//! Where a rank's calls run: on a GPU, or on a thread of its own.

mod capture;
mod card;
pub(crate) mod gpu;
pub(crate) mod host;
mod local_ranks;
mod stream_order;

pub(crate) enum Backend {
    Gpu(gpu::GpuRank),
    Host(host::HostRank),
}
