//! What only tests do to a rank.

use std::time::Duration;

use super::Communicator;
use crate::backend::Backend;
use crate::{Error, Kernels};

#[doc(hidden)]
impl Communicator {
    /// Allows or forbids peers to touch this rank's buffers. It is allowed at first.
    pub fn allow_direct_access(&mut self, allowed: bool) {
        self.shares_buffers = allowed;
    }

    /// Changes the kernels of a GPU rank, for calls that it has made before.
    pub fn use_kernels(&mut self, kernels: Kernels) {
        if let Some(Backend::Gpu(gpu)) = &mut self.backend {
            gpu.kernels = kernels;
        }
    }

    /// Moves the counters on as if `by` more slices had passed. All ranks must be idle.
    pub fn advance_counters(&mut self, by: u64) -> Result<(), Error> {
        self.synchronize()?;
        let context = self.gpu().map(|gpu| gpu.context().as_ref());
        Ok(self.world.mesh.advance_counters(self.rank, context, by)?)
    }

    /// Has waits reported once they have lasted `long`, and not after a minute.
    pub fn warn_of_waits_after(&self, long: Duration) {
        self.world.watchdog.warn_after(long);
    }

    /// Makes the host backend step its blocks in random order.
    pub fn shuffle_blocks(&mut self, seed: u64) {
        if let Some(Backend::Host(host)) = &self.backend {
            let _ = host.enqueue(move |executor| executor.shuffle(seed));
        }
    }
}
