//! Handles with which other threads watch and abort a communicator.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use oxccl_transports::bootstrap::Interrupt;

use super::diagnosis::FaultDiagnosis;
use super::release::Release;
use crate::{Error, lock};

/// Revocable access to a communicator's diagnosis. Unlike a `Weak`, it never becomes the last
/// owner, so a thread that only polls never has to free the links.
#[derive(Clone)]
pub(crate) struct StatusRef(Arc<RwLock<Option<Arc<FaultDiagnosis>>>>);

impl StatusRef {
    fn with<T>(&self, act: impl FnOnce(&FaultDiagnosis) -> T) -> Option<T> {
        let diagnosis = self.0.read().unwrap_or_else(PoisonError::into_inner);
        diagnosis.as_deref().map(act)
    }
}

/// Dropping the owner revokes every [`StatusRef`], and waits for those that are in use.
pub(crate) struct StatusOwner(pub(crate) StatusRef);

impl StatusOwner {
    pub(super) fn new(diagnosis: &Arc<FaultDiagnosis>) -> Self {
        Self(StatusRef(Arc::new(RwLock::new(Some(diagnosis.clone())))))
    }
}

impl Drop for StatusOwner {
    fn drop(&mut self) {
        *self.0.0.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

/// Gives a rank's [`status`](crate::Communicator::status) on any thread, whatever the rank is doing.
#[derive(Clone)]
pub struct StatusHandle {
    pub(crate) status: StatusRef,
    pub(crate) rank: usize,
}

impl StatusHandle {
    /// The rank's status. A communicator that has ended counts as aborted.
    pub fn status(&self) -> Result<(), Error> {
        (self.status.with(|it| it.status(self.rank))).unwrap_or(Err(Error::Aborted))
    }

    /// As [`Self::status`], but the end of a peer counts only once it has cost this rank a call. A
    /// peer may exit in any way after its last call.
    #[doc(hidden)]
    pub fn status_ignoring_harmless_losses(&self) -> Result<(), Error> {
        let has_failed = |it: &FaultDiagnosis| {
            Release::of_rank(&it.transport.health, self.rank).has_failed_call()
        };
        match self.status() {
            Err(Error::Lost { .. } | Error::Disconnected { .. })
                if self.status.with(has_failed) == Some(false) =>
            {
                Ok(())
            }
            status => status,
        }
    }
}

/// Ends a communicator's waits from any thread.
#[derive(Clone)]
pub struct AbortHandle {
    pub(crate) status: StatusRef,
    /// The ranks whose calls an abort releases.
    pub(crate) ranks: Range<usize>,
    pub(crate) interrupt: Arc<Mutex<Interrupt>>,
}

impl AbortHandle {
    /// Makes every call of every rank give up, now and later. Their outputs are undefined.
    /// It also ends a split or shrink that this handle's rank is in.
    pub fn abort(&self) {
        self.status.with(|it| {
            let (health, ranks) = (&it.transport.health, self.ranks.clone());
            Release { health, ranks }.abort();
        });
        self.interrupt();
    }

    /// Only ends a split or shrink that this handle's rank is in.
    #[doc(hidden)]
    pub fn interrupt(&self) {
        lock(&self.interrupt).raise();
    }
}
