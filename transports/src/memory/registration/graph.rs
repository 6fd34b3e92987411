//! The buffers of one graph's direct calls, which stay mapped for as long as the graph exists.
//!
//! A program may put other `cuMemCreate` memory under a graph's addresses, as servers do to sleep.
//! So such a graph checks its buffers at each launch, and its calls are staged once one has changed.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak, mpsc};

use super::exports::{Export, Exports};
use crate::lock;
use crate::memory::region::Kind;
use crate::timeouts::CHECK_LIMIT;

/// One graph's hold on its buffers. Dropping it makes no CUDA call.
pub struct GraphBuffers {
    exports: Weak<Exports>,
    held: Mutex<Vec<Arc<Export>>>,
    /// The address of the word that [`Self::check`] sets, if one was left.
    stale_word: Option<u64>,
    vacant_words: Arc<Mutex<Vec<u64>>>,
}

impl GraphBuffers {
    pub(super) fn new(exports: &Arc<Exports>) -> Self {
        Self {
            exports: Arc::downgrade(exports),
            held: Mutex::default(),
            stale_word: lock(&exports.vacant_words).pop(),
            vacant_words: exports.vacant_words.clone(),
        }
    }

    /// Holds `export`, and gives the word on which a call that uses it must veto, or 0 if it needs
    /// none. Gives nothing if the graph cannot use it.
    pub(crate) fn hold(&self, export: Arc<Export>) -> Option<u64> {
        let word = match export.region.kind {
            Kind::Allocated => 0,
            Kind::Created => self.stale_word?,
        };
        let mut held = lock(&self.held);
        if !held.iter().any(|other| Arc::ptr_eq(other, &export)) {
            held.push(export);
        }
        Some(word)
    }

    /// Sets the word unless the buffers are known to be the captured ones. It is for a host node, which
    /// may make no CUDA call, so the mapper thread asks the driver.
    pub fn check(&self) {
        let (Some(exports), Some(word)) = (self.exports.upgrade(), self.stale_word) else {
            return;
        };
        let (request, swept) = mpsc::channel();
        lock(&exports.sweep_requests).push(request);
        exports.table.wake(exports.rank);
        let is_stale = swept.recv_timeout(CHECK_LIMIT).is_err()
            || lock(&self.held).iter().any(|export| export.is_withdrawn());
        // SAFETY: the exports own the word, and kernels only read it.
        unsafe { AtomicU64::from_ptr(word as *mut u64) }.store(is_stale.into(), Ordering::SeqCst);
    }
}

impl Drop for GraphBuffers {
    fn drop(&mut self) {
        lock(&self.vacant_words).extend(self.stale_word);
    }
}
