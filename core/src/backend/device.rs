//! One rank's GPU, and what it has in common with all other ranks in the same context.
//!
//! Loading a module, and freeing anything, waits for all kernels of the context and blocks other
//! threads' launches meanwhile. So both must look at every communicator there.

use std::sync::{Arc, Mutex, MutexGuard, TryLockError, Weak};

use cudarc::driver::{CudaContext, result, sys};
use oxccl_kernels::cuda::Modules;
use oxccl_transports::cuda::SetUp;

use super::stream_order::StreamOrder;
use crate::{Error, lock};

/// All of this process.
static DEVICES: Mutex<Vec<Weak<Device>>> = Mutex::new(Vec::new());

pub(super) struct Device {
    /// Held while the rank launches.
    pub(super) order: Mutex<StreamOrder>,
    pub(super) modules: Arc<Modules>,
    pub(super) context: Arc<CudaContext>,
    /// Its architecture, such as 90.
    pub(super) sm: u32,
    /// Whether its kernels can be waiting for another rank of this process.
    pub(super) has_local_peers: bool,
}

impl Device {
    pub(super) fn new(
        context: &Arc<CudaContext>,
        sm: u32,
        has_local_peers: bool,
    ) -> Result<Arc<Self>, Error> {
        let device = Arc::new(Self {
            order: Mutex::default(),
            modules: Modules::of(context)?,
            context: context.clone(),
            sm,
            has_local_peers,
        });
        lock(&DEVICES).push(Arc::downgrade(&device));
        Ok(device)
    }

    /// Those of all communicators in the contexts of `own`, which are among them.
    pub(super) fn around(own: &[Arc<Self>]) -> Vec<Arc<Self>> {
        let mut known = lock(&DEVICES);
        known.retain(|device| device.strong_count() > 0);
        let mut devices: Vec<_> = known.iter().filter_map(Weak::upgrade).collect();
        drop(known);
        let handle = |device: &Arc<Self>| device.context.cu_ctx();
        devices.retain(|other| own.iter().any(|device| handle(device) == handle(other)));
        devices
    }

    /// Makes `stream` wait for the rank's latest call, and lets it launch while the result lives.
    ///
    /// # Safety
    ///
    /// The stream must live until it is released.
    pub(super) unsafe fn take_turn(
        &self,
        stream: sys::CUstream,
    ) -> Result<MutexGuard<'_, StreamOrder>, Error> {
        let mut order = lock(&self.order);
        // SAFETY: the caller's promise.
        unsafe { order.follow(&self.context, stream) }?;
        Ok(order)
    }

    /// Holds off the rank's launches for as long as the result lives, unless it is in use.
    pub(super) fn try_hold(&self) -> Option<MutexGuard<'_, StreamOrder>> {
        match self.order.try_lock() {
            Ok(order) => Some(order),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        lock(&self.order).is_busy(&self.context)
    }

    /// Waits for all work in the context, which is the only way to wait for a caller's graphs.
    pub(super) fn await_context(&self) {
        if let Ok(_set_up) = SetUp::enter(&self.context) {
            let _ = result::ctx::synchronize();
        }
    }
}
