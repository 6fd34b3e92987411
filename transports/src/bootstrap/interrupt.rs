//! Lets another thread end the waits of a join, a split or a shrink.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use crate::Error;

/// A view of a flag. Once the flag has been dropped, or by default, it is never raised.
#[derive(Clone, Default)]
pub struct Interrupt(Weak<AtomicBool>);

impl Interrupt {
    /// A view of `flag`.
    pub fn of(flag: &Arc<AtomicBool>) -> Self {
        Self(Arc::downgrade(flag))
    }

    /// Ends the waits that look at it.
    pub fn raise(&self) {
        if let Some(flag) = self.0.upgrade() {
            flag.store(true, Ordering::Release);
        }
    }

    /// Whether waits should end.
    pub fn is_raised(&self) -> bool {
        (self.0.upgrade()).is_some_and(|flag| flag.load(Ordering::Acquire))
    }
}

pub(super) fn aborted() -> Error {
    Error::Bootstrap("the communicator has been aborted".into())
}
