//! Ending a rank: while other threads hold its handles, or without a plain drop.

use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use crate::backend::Backend;
use crate::inquiry::Inquiry;
use crate::world::World;
use crate::{Communicator, Error, release};

/// How long an abandoned rank's calls get to end by themselves.
const GRACE: Duration = Duration::from_millis(500);

/// Lends a world's inquiry to other threads. They never own it, so they never have to free it.
#[derive(Clone)]
pub(crate) struct Loan(Arc<RwLock<Option<Arc<Inquiry>>>>);

impl Loan {
    pub(crate) fn with<T>(&self, act: impl FnOnce(&Inquiry) -> T) -> Option<T> {
        (self
            .0
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .as_deref())
        .map(act)
    }
}

/// Ends a loan when it is dropped, and for that waits for those who are using it.
pub(crate) struct Lender(pub(crate) Loan);

impl Lender {
    pub(crate) fn of(inquiry: &Arc<Inquiry>) -> Self {
        Self(Loan(Arc::new(RwLock::new(Some(inquiry.clone())))))
    }
}

impl Drop for Lender {
    fn drop(&mut self) {
        *self.0.0.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

impl Communicator {
    /// Makes sure that this rank's calls end, after which dropping it waits for no peer.
    ///
    /// It aborts all ranks, unless the others are in other processes and this one's calls end within
    /// half a second. So a process that has done its work does not fail peers that lag behind.
    #[doc(hidden)]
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

    /// Drops the rank, and gives the error of any failed call that this has released.
    #[doc(hidden)]
    pub fn finish(self) -> Result<(), Error> {
        let (world, rank) = (self.world.clone(), self.rank());
        let was_released = release::is_granted(&world.mesh);
        let is_busy = (self.gpu()).is_some_and(|gpu| !gpu.settles_within(Duration::ZERO));
        drop(self);
        let outcome = |world: &World, has_failed_call: bool| match has_failed_call && !was_released
        {
            true => world.status(rank),
            false => Ok(()),
        };
        // Before the last rank goes, a call that is still running may have yet to give up.
        let early = outcome(
            &world,
            is_busy || release::failed_rank(&world.mesh).is_some(),
        );
        Arc::into_inner(world).map_or(early, |world| {
            world.drain();
            outcome(&world, release::failed_rank(&world.mesh).is_some())
        })
    }

    /// Tells other processes that this one is about to end in good order, as dropping the rank
    /// would. It frees nothing and makes no CUDA call, so it suits an exit handler.
    #[doc(hidden)]
    pub fn bid_farewell(&self) {
        if let Some(bootstrap) = &self.world.bootstrap {
            self.world.mesh.close_network();
            bootstrap.leave();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    #[test]
    fn a_poll_that_races_a_drop_is_left_nothing_to_free() {
        for _ in 0..20 {
            let ranks = Communicator::on_host(1, &Settings::default()).unwrap();
            let (handle, mesh) = (
                ranks[0].status_handle(),
                Arc::downgrade(&ranks[0].world.mesh),
            );
            let polling = std::sync::Barrier::new(2);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    polling.wait();
                    while handle.status().is_ok() {}
                });
                polling.wait();
                drop(ranks);
                assert_eq!(mesh.strong_count(), 0);
            });
        }
    }
}
