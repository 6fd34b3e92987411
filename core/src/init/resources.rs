//! What must outlive a communicator's calls, and the order in which it is freed.

use std::sync::{Arc, Mutex};

use oxccl_transports::Transport;
use oxccl_transports::bootstrap::Bootstrap;

use crate::backend::Backend;
use crate::health::{Monitor, Release};
use crate::lock;

/// Shared by a communicator's ranks in this process, and dropped with the last of them. The fields'
/// order is their drop order.
pub(crate) struct Resources {
    /// The backends of dropped ranks. Ending them waits for their calls, and so for their peers.
    pub(super) retired: Mutex<Vec<Backend>>,
    /// Dropped after the retired ranks, so that failures are reported and abort handles work while
    /// their kernels drain.
    pub(crate) monitor: Arc<Monitor>,
    /// Dropped after the retired ranks, whose kernels use the links.
    pub(crate) transport: Arc<Transport>,
    /// The connection to other processes. Dropped last, so that a peer's loss is noticed meanwhile.
    pub(crate) bootstrap: Option<Arc<Bootstrap>>,
}

impl Resources {
    /// Keeps a dropped rank's backend, since its calls may wait for a rank that is still in use.
    pub(crate) fn retire(&self, backend: Backend) {
        lock(&self.retired).push(backend);
    }

    pub(crate) fn release(&self, rank: usize) -> Release<'_> {
        Release::of_rank(&self.transport.health, rank)
    }

    /// Waits for the calls of the ranks, which have all been dropped.
    pub(crate) fn drain(&self) {
        let (health, ranks) = (&self.transport.health, self.transport.mesh.local_ranks());
        let release = Release { health, ranks };
        // No rank is left to make a missing call, so those that wait for one can stop. Ranks in
        // other processes are not counted here, and may yet make theirs.
        if self.bootstrap.is_none() && self.monitor.lacks_a_call() {
            release.abort();
        }
        release.permanently();
        lock(&self.retired).drain(..).for_each(Backend::end);
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        self.drain();
    }
}
