//! The ways for a rank to end. `Resources` frees what the ranks share, once all have ended.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use super::Communicator;
use crate::Error;
use crate::health::release;
use crate::init::Resources;
use crate::timeouts::ABANDON_WAIT;

impl Drop for Communicator {
    fn drop(&mut self) {
        for line in (self.stats).summary(self.staged_calls(), self.general_calls()) {
            log::info!(target: "oxccl::init", "{line}");
        }
        release::if_failed(&self.resources.mesh);
        // SAFETY: nothing uses the field after this.
        let backend = unsafe { ManuallyDrop::take(&mut self.backend) };
        self.resources.retire(backend);
    }
}

impl Communicator {
    /// Makes sure that this rank's calls end, after which dropping it waits for no peer.
    ///
    /// It aborts all ranks, unless the others are in other processes and this one's calls end within
    /// half a second. So a process that has done its work does not fail peers that lag behind.
    #[doc(hidden)]
    pub fn abandon(&self) {
        let is_done = self.resources.bootstrap.is_some()
            && self.status().is_ok()
            && self.backend.is_idle_within(ABANDON_WAIT);
        if !is_done {
            self.abort_handle().abort();
        }
    }

    /// Drops the rank, and returns the error of any failed call that this has released.
    #[doc(hidden)]
    pub fn finish(self) -> Result<(), Error> {
        let (resources, rank) = (self.resources.clone(), self.rank());
        let was_released = release::is_released(&resources.mesh);
        let is_busy = (self.backend.gpu()).is_some_and(|gpu| !gpu.is_idle_within(Duration::ZERO));
        drop(self);
        let outcome = |resources: &Resources, is_busy: bool| {
            let may_have_failed = is_busy || release::failed_rank(&resources.mesh).is_some();
            match may_have_failed && !was_released {
                true => resources.monitor.status(rank),
                false => Ok(()),
            }
        };
        // Until the last rank is dropped, a call that is still running may have yet to give up.
        let early = outcome(&resources, is_busy);
        Arc::into_inner(resources).map_or(early, |resources| {
            resources.drain();
            outcome(&resources, false)
        })
    }

    /// Tells other processes that this one is about to end in good order, as dropping the rank
    /// would. It frees nothing and makes no CUDA call, so it suits an exit handler.
    #[doc(hidden)]
    pub fn announce_exit(&self) {
        if let Some(bootstrap) = &self.resources.bootstrap {
            self.resources.mesh.close_network();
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
                Arc::downgrade(&ranks[0].resources.mesh),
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
