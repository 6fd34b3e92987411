//! When a failed call may end.
//!
//! A kernel that gives up stays on the GPU, so that its stream's later work never runs on an invalid
//! result. The program *releases* it: by aborting, or by waiting in a function that returns the error.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use oxccl_transports::{Failure, Health};

/// The bit of a rank's release word that is never cleared. The bits below it count
/// the threads in [`Release::during`].
const RELEASED: u64 = 1 << 63;

/// Releases the calls of some of a communicator's local ranks.
pub(crate) struct Release<'a> {
    pub(crate) health: &'a Health,
    pub(crate) ranks: Range<usize>,
}

impl<'a> Release<'a> {
    pub(crate) fn of_rank(health: &'a Health, rank: usize) -> Self {
        let ranks = rank..rank + 1;
        Self { health, ranks }
    }

    fn words(&self) -> impl Iterator<Item = &AtomicU64> {
        (self.ranks.clone()).map(|rank| self.health.released(rank))
    }

    /// Releases the calls that have failed, and those that fail later.
    pub(crate) fn permanently(&self) {
        (self.words()).for_each(|word| _ = word.fetch_or(RELEASED, Ordering::SeqCst));
    }

    /// Aborts all ranks at the program's request, and releases these.
    pub(crate) fn abort(&self) {
        let rank = self.ranks.start;
        self.health
            .fail_because(rank, Failure::of(Failure::ABORTED, rank), "");
        self.permanently();
    }

    /// As [`Self::permanently`], if the communicator has failed.
    pub(crate) fn if_failed(&self) {
        if self.health.is_aborted() {
            self.permanently();
        }
    }

    /// Releases the calls that fail during `wait`. The caller must then return the status.
    pub(crate) fn during<T>(&self, wait: impl FnOnce() -> T) -> T {
        (self.words()).for_each(|word| _ = word.fetch_add(1, Ordering::SeqCst));
        let outcome = wait();
        self.if_failed();
        (self.words()).for_each(|word| _ = word.fetch_sub(1, Ordering::SeqCst));
        outcome
    }

    /// Whether a call that failed now would end.
    pub(crate) fn is_granted(&self) -> bool {
        self.words().all(|word| word.load(Ordering::SeqCst) != 0)
    }

    /// Whether one of the ranks has given up a call.
    pub(crate) fn has_failed_call(&self) -> bool {
        (self.ranks.clone()).any(|rank| self.health.gave_up(rank).load(Ordering::Acquire) != 0)
    }
}
