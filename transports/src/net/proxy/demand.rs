//! Counts the calls that may need a proxy.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// How many demands there are, for all proxies of the process.
static ALL_DEMANDS: AtomicUsize = AtomicUsize::new(0);

/// Stands for calls that may post to the proxy at any moment. A kernel cannot wake a thread.
pub struct Demand(Arc<AtomicUsize>);

impl Demand {
    /// Adds to one proxy's `demands`.
    pub(super) fn new(demands: &Arc<AtomicUsize>) -> Self {
        demands.fetch_add(1, Ordering::SeqCst);
        ALL_DEMANDS.fetch_add(1, Ordering::Relaxed);
        Self(demands.clone())
    }

    /// Whether any proxy of the process has one.
    pub(super) fn exists() -> bool {
        ALL_DEMANDS.load(Ordering::Relaxed) > 0
    }
}

impl Drop for Demand {
    fn drop(&mut self) {
        ALL_DEMANDS.fetch_sub(1, Ordering::Relaxed);
        self.0.fetch_sub(1, Ordering::Release);
    }
}
