//! GPU memory whose pages can go back to the GPU, and return at the same addresses.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use cudarc::driver::{CudaContext, sys};

use super::cuda::{self, DeviceMemory, SetUp};
use super::ipc::EXPORTED_BLOCK;
use super::pieces::{self, Pieces};
use crate::{Error, refused};

/// Dropping it does not wait for kernels, so they must have ended.
pub(crate) struct Releasable {
    context: Arc<CudaContext>,
    /// The GPUs whose kernels may touch it, besides its own.
    peers: Vec<sys::CUdevice>,
    pages: Pages,
    bytes: usize,
}

enum Pages {
    Mapped(Pieces),
    /// A GPU without virtual memory management keeps its pages, and cannot export them. The error
    /// is the driver's refusal.
    Fixed(DeviceMemory, Error),
}

impl Releasable {
    /// At least `bytes` of zeros, which the GPUs of `peers` can touch too.
    pub(crate) fn zeroed(
        context: &Arc<CudaContext>,
        bytes: usize,
        peers: Vec<sys::CUdevice>,
    ) -> Result<Self, Error> {
        let bytes = bytes.next_multiple_of(EXPORTED_BLOCK);
        let mapped = Pieces::reserve(context, bytes)
            .and_then(|mut pieces| pieces.allocate(&peers).map(|()| pieces));
        let pages = match mapped {
            Ok(pieces) => Pages::Mapped(pieces),
            Err(refusal) => {
                let memory = DeviceMemory::uninitialised(context, bytes)?;
                log::warn!(target: "oxccl::init", "suspending will free no links: {refusal}");
                Pages::Fixed(memory, refusal)
            }
        };
        let memory = Self {
            context: context.clone(),
            peers,
            pages,
            bytes,
        };
        // SAFETY: the range is the new memory.
        unsafe { cuda::clear(context, memory.address(), bytes) }?;
        Ok(memory)
    }

    pub(crate) fn address(&self) -> u64 {
        match &self.pages {
            Pages::Mapped(pieces) => pieces.address,
            Pages::Fixed(memory, _) => memory.address(),
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// What [`Self::release`] gives back.
    pub(crate) fn releasable_bytes(&self) -> usize {
        match self.pages {
            Pages::Mapped(_) => self.bytes,
            Pages::Fixed(..) => 0,
        }
    }

    /// A descriptor with which another process maps the present pages.
    pub(crate) fn export(&self) -> Result<OwnedFd, Error> {
        let _set_up = SetUp::enter(&self.context)?;
        match &self.pages {
            Pages::Mapped(pieces) => pieces::export(pieces.address),
            Pages::Fixed(_, refusal) => Err(refusal.clone()),
        }
    }

    /// A copy of what a release would lose.
    pub(crate) fn contents(&self) -> Result<Vec<u8>, Error> {
        let (mut contents, bytes) = (Vec::new(), self.releasable_bytes());
        (contents.try_reserve_exact(bytes)).map_err(refused("copy the links to host memory"))?;
        // SAFETY: both ranges are this long, and the copy fills the vector.
        unsafe {
            let to = contents.as_mut_ptr() as u64;
            cuda::copy(&self.context, to, self.address(), bytes)?;
            contents.set_len(bytes);
        }
        Ok(contents)
    }

    /// Unmaps the pages, which the GPU gets back once no other process maps them. A kernel that
    /// touches their addresses then faults.
    pub(crate) fn release(&mut self) {
        if let Pages::Mapped(pieces) = &mut self.pages {
            pieces.unmap();
        }
    }

    /// Follows a release with new pages, which hold the earlier `contents`.
    pub(crate) fn restore(&mut self, contents: &[u8]) -> Result<(), Error> {
        let Pages::Mapped(pieces) = &mut self.pages else {
            return Ok(());
        };
        pieces.allocate(&self.peers)?;
        let (from, bytes) = (contents.as_ptr() as u64, contents.len().min(self.bytes));
        // SAFETY: both ranges are this long, and no kernel knows yet that the pages are back.
        unsafe { cuda::copy(&self.context, pieces.address, from, bytes) }
    }
}
