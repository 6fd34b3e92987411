//! Buffers that ranks in other processes can reach.

use std::sync::Arc;

use cudarc::driver::CudaContext;
use oxccl_transports::cuda::{Current, driver_version};
use oxccl_transports::{Access, Registered};

use super::Communicator;
use crate::backend::PeerAccess;
use crate::{Error, call};

/// GPU memory that is registered with every communicator that uses it.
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
    /// Has ranks in other processes map this buffer now, and keep it mapped however little GPU memory
    /// is free. Otherwise calls do that by themselves. Other ranks need not call it.
    ///
    /// # Safety
    ///
    /// The buffer must be allocated.
    pub unsafe fn register(&self, address: u64, bytes: usize) -> Result<Registration, Error> {
        let buffer = call::span("buffer", address, bytes as u64)?;
        let registry = (self.backend.gpu()).and_then(|gpu| gpu.peers.reach.registry());
        let shared = registry.filter(|_| bytes > 0).map(|it| it.register(buffer));
        Ok(Registration {
            _shared: shared.transpose()?,
        })
    }

    /// On a GPU, has `look_up` find out what peers could reach in a plain call.
    pub(super) fn ask_peers(&self, look_up: impl FnOnce(&PeerAccess, &mut Access)) {
        if let Some(gpu) = self.backend.gpu()
            && let Ok(_current) = Current::enter(gpu.context())
        {
            look_up(&gpu.peers, &mut Access::new(None));
        }
    }
}
