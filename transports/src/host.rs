//! Links in CPU memory, between the threads of one process.

use std::num::NonZeroUsize;

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::Error;

/// Zeroed pages, which cost nothing until they are touched.
pub(crate) struct HostMemory {
    pub(crate) address: u64,
    bytes: usize,
}

impl HostMemory {
    pub(crate) fn zeroed(bytes: usize) -> Result<Self, Error> {
        let length = NonZeroUsize::new(bytes).ok_or(Error::OutOfMemory(bytes))?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new anonymous mapping overlaps nothing.
        let start = unsafe { mmap_anonymous(None, length, access, MapFlags::MAP_PRIVATE) }
            .map_err(|_| Error::OutOfMemory(bytes))?;
        let address = start.as_ptr() as u64;
        Ok(Self { address, bytes })
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        if let Some(start) = std::ptr::NonNull::new(self.address as *mut _) {
            // SAFETY: the mapping is ours, and every user holds its owner alive.
            let _ = unsafe { munmap(start, self.bytes) };
        }
    }
}
