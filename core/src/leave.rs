//! Watching a rank from other threads, and ending it without a plain drop.

use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::backend::Backend;
use crate::world::World;
use crate::{Communicator, Error};

/// How long an abandoned rank's calls get to end by themselves.
const GRACE: Duration = Duration::from_millis(500);

/// Gives a rank's [`Communicator::status`] on any thread, whatever the rank is doing.
#[derive(Clone)]
pub struct StatusHandle {
    world: Weak<World>,
    rank: usize,
}

impl StatusHandle {
    /// As [`Communicator::status`]. A communicator that has ended counts as aborted.
    pub fn status(&self) -> Result<(), Error> {
        (self.world.upgrade().ok_or(Error::Aborted)?).status(self.rank)
    }
}

impl Communicator {
    /// A handle that tells other threads of failures.
    pub fn status_handle(&self) -> StatusHandle {
        StatusHandle {
            world: Arc::downgrade(&self.world),
            rank: self.rank(),
        }
    }

    /// Makes sure that this rank's calls end, after which dropping it waits for no peer.
    ///
    /// It aborts all ranks, unless the others are in other processes and this one's calls end within
    /// half a second. So a process that has done its work does not fail peers that lag behind.
    pub fn abandon(&self) {
        let is_done = self.world.bootstrap.is_some()
            && self.status().is_ok()
            && match &self.backend {
                Some(Backend::Gpu(gpu)) => gpu.settles_within(GRACE),
                Some(Backend::Host(host)) => host.settles_within(GRACE),
                None => true,
            };
        if !is_done {
            self.abort_handle().abort();
        }
    }

    /// Tells other processes that this one is about to end in good order, as dropping the rank
    /// would. It frees nothing and makes no CUDA call, so it suits an exit handler.
    pub fn bid_farewell(&self) {
        if let Some(bootstrap) = &self.world.bootstrap {
            self.world.mesh.farewell();
            bootstrap.leave();
        }
    }
}
