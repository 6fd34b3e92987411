//! Hooks that only tests use.

use std::time::Duration;

use oxccl_transports::advance_counters;

use super::Communicator;
use crate::backend::Backend;
use crate::{Error, Kernels};

#[doc(hidden)]
impl Communicator {
    /// Allows or forbids peers to touch this rank's buffers. It is allowed at first.
    pub fn allow_direct_access(&mut self, allowed: bool) {
        self.allows_direct_access = allowed;
    }

    /// Changes the kernels of a GPU rank, for calls that it has made before.
    pub fn use_kernels(&mut self, kernels: Kernels) {
        if let Backend::Gpu(gpu) = &mut *self.backend {
            gpu.kernels = kernels;
        }
    }

    /// Moves the counters on as if `by` more slices had passed. All ranks must be idle.
    pub fn advance_counters(&mut self, by: u64) -> Result<(), Error> {
        self.synchronize()?;
        let context = self.backend.gpu().map(|gpu| gpu.context().as_ref());
        Ok(advance_counters(self.mesh(), self.rank, context, by)?)
    }

    /// Makes the watchdog warn of waits that reach `threshold`, in place of a minute.
    pub fn warn_of_waits_after(&self, threshold: Duration) {
        self.monitor.watchdog.warn_after(threshold);
    }

    /// Makes the CPU backend run its blocks in random order.
    pub fn shuffle_blocks(&mut self, seed: u64) {
        if let Backend::Cpu(cpu) = &*self.backend {
            let _ = cpu.enqueue(move |executor| executor.shuffle(seed));
        }
    }
}
