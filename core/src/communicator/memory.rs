//! Buffers that ranks in other processes can reach.

use std::sync::Arc;

use cudarc::driver::CudaContext;
use oxccl_kernels::Buffers;
use oxccl_transports::cuda::driver_version;
use oxccl_transports::{Registered, Registry};

use super::Communicator;
use crate::{Call, Error, call};

/// GPU memory on which calls between processes can be direct, with any communicator.
///
/// It is freed when dropped, or as soon after as no call of this process is running.
pub struct Allocation(oxccl_transports::Allocation);

impl Allocation {
    /// At least `bytes` of uninitialised memory on the GPU of `context`, in multiples of 2 MiB.
    pub fn new(context: &Arc<CudaContext>, bytes: usize) -> Result<Self, Error> {
        driver_version()?;
        Ok(Self(oxccl_transports::Allocation::new(context, bytes)?))
    }

    /// The address of its first byte.
    pub fn address(&self) -> u64 {
        self.0.address()
    }
}

/// A buffer's registration with a communicator. Dropping it undoes that, and waits for no call.
#[must_use = "dropping it undoes the registration"]
pub struct Registration {
    _shared: Option<Registered>,
}

impl Communicator {
    /// Lets calls on this buffer be direct between processes. Other ranks need not call it, but a
    /// collective is direct only if all have registered its buffers or taken an [`Allocation`].
    ///
    /// Peers map the whole allocation that the buffer lies in. That works for `cuMemAlloc` memory
    /// over `p2p` links. Other calls stay staged, and within a process nothing needs registering.
    ///
    /// # Safety
    ///
    /// The buffer must stay allocated until the result or the communicator is dropped, and no graph
    /// that uses it may be launched after that.
    pub unsafe fn register(&self, address: u64, bytes: usize) -> Result<Registration, Error> {
        call::span("buffer", address, bytes as u64)?;
        let registry = self.registry().filter(|_| bytes > 0);
        let shared = registry.map(|it| it.register(address));
        Ok(Registration {
            _shared: shared.transpose()?.flatten(),
        })
    }

    /// The registered buffers, if the rank makes direct calls with other processes.
    pub(super) fn registry(&self) -> Option<&Arc<Registry>> {
        self.backend.gpu()?.reach.registry()
    }

    /// Whether `call` could be direct if it were made now.
    pub(super) fn expects_direct(&self, call: &Call) -> bool {
        (self.registry()).is_none_or(|it| it.expects_direct([call.input, call.output]))
    }

    /// How peers reach `buffers`: see [`Buffers::views`].
    pub(super) fn views(&self, buffers: &Buffers) -> Option<[u64; 2]> {
        let gpu = self.backend.gpu();
        let of = |address| gpu.map_or(Some(0), |gpu| gpu.reach.views(address));
        Some([of(buffers.input)?, of(buffers.output)?]).filter(|_| self.allows_direct_access)
    }
}
