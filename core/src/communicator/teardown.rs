//! The ways for a rank to end. `Resources` frees what the ranks share, once all have ended.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use oxccl_transports::timeouts::{ABORT_PAUSE, Deadline};

use super::Communicator;
use crate::Error;
use crate::backend::GpuRank;

use crate::init::Resources;
use crate::timeouts::{ABANDON_WAIT, ABORTED_KERNEL_WAIT};

impl Drop for Communicator {
    fn drop(&mut self) {
        for line in (self.stats).summary(self.staged_calls(), self.general_calls()) {
            log::info!(target: "oxccl::init", "{line}");
        }
        self.release().if_failed();
        // SAFETY: nothing uses the field after this.
        let backend = unsafe { ManuallyDrop::take(&mut self.backend) };
        self.resources.retire(backend);
    }
}

impl Communicator {
    /// Makes sure that this rank's calls end, after which dropping it waits for no peer.
    ///
    /// It aborts all ranks, unless this one's calls end within half a second and no graph can launch
    /// more. So a rank that has done its work does not fail peers that lag behind.
    #[doc(hidden)]
    pub fn abandon(&self) {
        let is_done = self.status().is_ok()
            && self.backend.is_idle_within(ABANDON_WAIT)
            && !self.backend.gpu().is_some_and(GpuRank::has_graphs);
        if !is_done {
            self.abort_handle().abort();
        }
    }

    /// Gives an aborted rank's calls the time to end. A failed call of another communicator may hold
    /// up their stream, and the caller may be about to abort that one.
    #[doc(hidden)]
    pub fn await_aborted_calls(&self) {
        self.backend.is_idle_within(ABORTED_KERNEL_WAIT);
    }

    /// Whether all of the rank's calls complete. The wait releases none, since a released call gives
    /// up as soon as any peer has ended, even one that has done its part.
    fn calls_complete(&self) -> bool {
        let mut grace = None;
        let has_failed = || self.resources.release(self.rank).has_failed_call();
        while !self.backend.is_idle_within(ABORT_PAUSE) {
            if self.resources.transport.health.is_aborted() {
                let grace = grace.get_or_insert(Deadline::after(ABORTED_KERNEL_WAIT));
                if has_failed() || grace.has_passed() {
                    return false;
                }
            }
        }
        !has_failed()
    }

    /// As [`Self::synchronize`], but the end of a peer is no error if all calls have completed.
    #[doc(hidden)]
    pub fn finalize(&mut self) -> Result<(), Error> {
        let handle = self.status_handle();
        match self.calls_complete() && handle.status_ignoring_harmless_losses().is_ok() {
            true => self.backend.synchronize(self.rank),
            false => self.synchronize(),
        }
    }

    /// Drops the rank, and returns the error of any failed call that this has released.
    #[doc(hidden)]
    pub fn finish(self) -> Result<(), Error> {
        // A rank that has joined by an id is the last of its `Resources`, so it waits in any case.
        if self.resources.bootstrap.is_some() {
            let is_released = self.resources.release(self.rank).is_granted();
            return match is_released || self.calls_complete() {
                true => Ok(()),
                false => self.status(),
            };
        }
        let (resources, rank) = (self.resources.clone(), self.rank());
        let unreleased = |&rank: &usize| !resources.release(rank).is_granted();
        let unreleased: Vec<_> = self.mesh().local_ranks().filter(unreleased).collect();
        // A call that is still running may have yet to give up.
        let is_busy = (self.backend.gpu()).is_some_and(|gpu| !gpu.is_idle_within(Duration::ZERO));
        drop(self);
        let has_failed = |it: &Resources, rank| it.release(rank).has_failed_call();
        let own = match unreleased.contains(&rank) && (is_busy || has_failed(&resources, rank)) {
            true => resources.monitor.status(rank),
            false => Ok(()),
        };
        // The last rank waits for the calls of all.
        Arc::into_inner(resources).map_or(own, |last| {
            last.drain();
            let failed = unreleased.into_iter().find(|&rank| has_failed(&last, rank));
            failed.map_or(Ok(()), |rank| last.monitor.status(rank))
        })
    }

    /// Tells other processes that this one is about to end in good order, as dropping the rank
    /// would. It frees nothing and makes no CUDA call, so it suits an exit handler.
    #[doc(hidden)]
    pub fn announce_exit(&self) {
        if let Some(bootstrap) = &self.resources.bootstrap {
            self.proxy().inspect(|proxy| proxy.leave(true));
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
            let (handle, transport) = (
                ranks[0].status_handle(),
                Arc::downgrade(&ranks[0].resources.transport),
            );
            let polling = std::sync::Barrier::new(2);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    polling.wait();
                    while handle.status().is_ok() {}
                });
                polling.wait();
                drop(ranks);
                assert_eq!(transport.strong_count(), 0);
            });
        }
    }
}
