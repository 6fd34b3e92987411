//! How much memory plain calls may have mapped.
//!
//! Memory that the program frees comes back only once the peers have unmapped it, which is too late for
//! an allocator that frees its cache and tries again. So as much must be free as is mapped. Such an
//! allocator runs short again and again, so what counts is the least that was free of late.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use crate::timeouts::SHORTAGE_MEMORY;

/// The sum of all communicators' `Budget::mapped`.
static ALL_MAPPED: AtomicU64 = AtomicU64::new(0);

/// One communicator's part of the process's budget.
#[derive(Default)]
pub(super) struct Budget {
    mapped: u64,
    /// The free bytes seen of late, and when, but for those that a later, lower count outlasts.
    free: VecDeque<(u64, Instant)>,
}

impl Budget {
    /// Sets the mapped bytes that the program may free at any time.
    pub(super) fn set_mapped(&mut self, bytes: u64) {
        let change = bytes.wrapping_sub(std::mem::replace(&mut self.mapped, bytes));
        ALL_MAPPED.fetch_add(change, Ordering::Relaxed);
    }

    /// Whether `more` bytes may be mapped, given those that are `free` `now`.
    pub(super) fn allows(&mut self, more: u64, free: u64, now: Instant) -> bool {
        (self.free).retain(|&(earlier, at)| earlier < free && now - at < SHORTAGE_MEMORY);
        self.free.push_back((free, now));
        self.free[0].0 >= ALL_MAPPED.load(Ordering::Relaxed) + more
    }
}

impl Drop for Budget {
    fn drop(&mut self) {
        self.set_mapped(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortage_outlasts_the_free_that_ends_it_and_all_communicators_count() {
        let (mut budget, mut other, start) = (Budget::default(), Budget::default(), Instant::now());
        other.set_mapped(40);
        assert!(budget.allows(60, 100, start) && !budget.allows(61, 100, start));
        assert!(!budget.allows(0, 39, start));
        let after = |halves| start + halves * SHORTAGE_MEMORY / 2;
        assert!(!budget.allows(0, 1000, after(1)));
        drop(other);
        assert!(budget.allows(39, 50, after(1)));
        assert!(budget.allows(50, 1000, after(2)) && !budget.allows(51, 1000, after(2)));
        assert!(budget.allows(1000, 1000, after(3)));
    }
}
