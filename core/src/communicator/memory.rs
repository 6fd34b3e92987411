//! Buffers that ranks in other processes can reach.

use std::sync::Arc;

use cudarc::driver::CudaContext;
use oxccl_transports::Registered;
use oxccl_transports::cuda::driver_version;

use crate::{Communicator, Error, call};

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

    /// Where it starts.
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
        let shares = self.gpu().and_then(|gpu| gpu.reach.registry());
        let shared = shares.filter(|_| bytes > 0).map(|it| it.register(address));
        Ok(Registration {
            _shared: shared.transpose()?.flatten(),
        })
    }
}
