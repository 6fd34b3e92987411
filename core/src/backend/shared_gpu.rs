//! Keeps the captures of processes that share a GPU in step while they load kernels.
//!
//! A capture loads a kernel only while the GPU runs none. A rank that went on and launched its graph
//! would wait on the GPU for the others, which would then have to capture the general kernel.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use oxccl_kernels::cuda::Specialised;
use oxccl_transports::{Health, Mesh};

use super::gpu_info::GpuInfo;
use crate::timeouts::{GPU_POLL, SHARED_CAPTURE_WAIT};

pub(super) struct SharedGpu {
    rank: usize,
    /// The ranks of other processes on this rank's GPU.
    peers: Vec<usize>,
    /// The addresses of the kernels that the rank has captured.
    kernels: HashSet<usize>,
    has_new_kernel: bool,
}

impl SharedGpu {
    pub(super) fn new(mesh: &Mesh, gpus: &[GpuInfo], rank: usize) -> Self {
        let is_beside = |peer| !mesh.local_ranks().contains(&peer) && !mesh.is_remote(peer);
        let shares = |&peer: &usize| gpus[peer].uuid == gpus[rank].uuid && is_beside(peer);
        Self {
            rank,
            peers: (0..mesh.ranks()).filter(shares).collect(),
            kernels: HashSet::new(),
            has_new_kernel: false,
        }
    }

    /// Notes that the rank is capturing a launch of `kernel`.
    pub(super) fn capture(&mut self, kernel: &Arc<Specialised>) {
        self.has_new_kernel |= self.kernels.insert(Arc::as_ptr(kernel).addr());
    }

    /// Says that the rank has captured its calls so far. After a new kernel, it waits briefly until the
    /// peers have too.
    pub(super) fn await_peers(&mut self, health: &Health) {
        let (calls, start) = (
            health.calls(self.rank).load(Ordering::Relaxed),
            Instant::now(),
        );
        (health.captured_calls(self.rank)).store(calls, Ordering::Relaxed);
        let lags = |&peer: &usize| health.captured_calls(peer).load(Ordering::Relaxed) < calls;
        if std::mem::take(&mut self.has_new_kernel) {
            let may_wait = || start.elapsed() < SHARED_CAPTURE_WAIT && !health.is_aborted();
            while self.peers.iter().any(lags) && may_wait() {
                std::thread::sleep(GPU_POLL);
            }
        }
    }
}
