//! Suspending, with which a server that sleeps gets its GPU memory back.

use super::Communicator;
use crate::Error;

impl Communicator {
    /// Waits for this rank's calls, and gives the GPU memory of its links back until [`Self::resume`].
    /// Host memory holds their contents meanwhile.
    ///
    /// All ranks must call it, and it waits for those that have joined from other processes. Where
    /// all are in this process it waits for none, and the memory goes back with the last.
    ///
    /// A suspended rank refuses calls. Its graphs must not be launched, or they end in a CUDA error.
    /// It can be split, shrunk, aborted and dropped.
    pub fn suspend(&mut self) -> Result<(), Error> {
        self.accepts_calls()?;
        self.synchronize()?;
        if let Some(registry) = (self.backend.gpu()).and_then(|gpu| gpu.peers.reach.registry()) {
            registry.withdraw_unheld();
        }
        let (transport, bootstrap) = (&self.resources.transport, &self.resources.bootstrap);
        (transport.suspend(self.rank, bootstrap.as_deref())).map_err(|error| self.cause_of(error))
    }

    /// Undoes [`Self::suspend`], after which graphs that were captured before it work again. All ranks
    /// must call it.
    ///
    /// If a rank has too little free GPU memory, all get the error, stay suspended and may try again.
    pub fn resume(&mut self) -> Result<(), Error> {
        self.status()?;
        if !self.is_suspended() {
            return Err(Error::NotSuspended);
        }
        let (transport, bootstrap) = (&self.resources.transport, &self.resources.bootstrap);
        (transport.resume(self.rank, bootstrap.as_deref())).map_err(|error| self.cause_of(error))
    }

    /// Whether this rank is suspended.
    pub fn is_suspended(&self) -> bool {
        self.mesh().is_suspended(self.rank)
    }

    /// The bytes of GPU memory that [`Self::suspend`] gives back on this rank.
    pub fn suspendable_bytes(&self) -> usize {
        self.mesh().suspendable_bytes(self.rank)
    }

    /// The first check of every call, which must come before the call is recorded.
    pub(super) fn accepts_calls(&self) -> Result<(), Error> {
        self.status()?;
        match self.is_suspended() {
            true => Err(Error::Suspended),
            false => Ok(()),
        }
    }

    /// The failure of the communicator that has led to `error`, or else that itself.
    fn cause_of(&self, error: oxccl_transports::Error) -> Error {
        self.status().err().unwrap_or_else(|| error.into())
    }
}
