//! For callers whose streams are many, or short-lived.

use cudarc::driver::sys::CUstream;

use crate::backend::gpu::GpuRank;
use crate::{Communicator, Error, Transfer};

impl Communicator {
    /// As [`Self::enqueue_transfers`], behind what is on each of `streams` and ahead of what follows.
    ///
    /// # Safety
    ///
    /// As for [`Self::enqueue_transfers`], for each stream.
    #[doc(hidden)]
    pub unsafe fn enqueue_transfers_across(
        &mut self,
        group: &[Transfer],
        streams: &[CUstream],
    ) -> Result<(), Error> {
        let Some((&last, others)) = streams.split_last() else {
            return Err(Error::InvalidArgument("transfers need a stream".into()));
        };
        // SAFETY: the caller's promises.
        unsafe {
            let chain = |rank: &Self, streams| match rank.gpu() {
                Some(gpu) if !others.is_empty() => gpu.chain(streams),
                _ => Ok(()),
            };
            chain(self, streams)?;
            self.enqueue_transfers(group, last)?;
            chain(self, others)
        }
    }

    /// Lets the caller destroy the streams of all calls so far, at the cost of recording an event.
    pub fn release_streams(&mut self) -> Result<(), Error> {
        self.gpu().map_or(Ok(()), GpuRank::release_streams)
    }
}
