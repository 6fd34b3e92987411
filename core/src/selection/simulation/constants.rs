//! What all kinds of topology share.

/// The most ranks on a topology, as in a communicator.
pub(super) const MOST_TOPOLOGY_RANKS: u32 = 8192;
/// The model's GPU is the H100 that its constants are fitted to.
pub(super) const MULTIPROCESSORS: u32 = 132;
pub(super) const CACHE_BYTES: u32 = 50 << 20;
/// Bytes per microsecond in one GB/s.
pub(super) const GIGABYTES: f64 = 1e3;
