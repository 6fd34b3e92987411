//! CPU memory for links, private to a process or shared among several.

use std::ffi::c_void;
use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr::NonNull;

use nix::errno::Errno;
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

use crate::bootstrap::Bootstrap;
use crate::{Error, refused};

/// Memory is pinned in whole pages, and no system that has a GPU uses larger ones than this.
pub(crate) const PAGE: u64 = 64 << 10;

/// Zeroed pages, which cost nothing until they are touched.
pub(crate) struct HostMemory {
    pub(crate) address: u64,
    pub(crate) bytes: usize,
}

impl HostMemory {
    pub(crate) fn zeroed(bytes: usize) -> Result<Self, Error> {
        Self::map(bytes, "host memory for links", |length, access| {
            // SAFETY: a new anonymous mapping overlaps nothing.
            unsafe { mmap_anonymous(None, length, access, MapFlags::MAP_PRIVATE) }
        })
    }

    /// The same pages for all ranks that name one `leader`. They must be on its node, and ask for as
    /// many bytes.
    ///
    /// The pages have no name, so they go with the last process that maps them, however that ends.
    pub(crate) fn shared(
        bootstrap: &Bootstrap,
        leader: usize,
        bytes: usize,
    ) -> Result<Self, Error> {
        let file = bootstrap.share_memory(leader, bytes as u64)?;
        Self::map(bytes, "shared memory", |length, access| {
            // SAFETY: a new mapping overlaps nothing, and the file is sealed at this length.
            unsafe { mmap(None, length, access, MapFlags::MAP_SHARED, &file, 0) }
        })
    }

    fn map(
        bytes: usize,
        what: &str,
        map: impl FnOnce(NonZeroUsize, ProtFlags) -> nix::Result<NonNull<c_void>>,
    ) -> Result<Self, Error> {
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let length = NonZeroUsize::new(bytes).ok_or(Errno::EINVAL);
        let start = length.and_then(|length| map(length, access));
        let start = start.map_err(|error| match error {
            // The program has asked for all its pages to be locked.
            Errno::EAGAIN => io::Error::other("locked memory has run out; raise `ulimit -l`"),
            error => error.into(),
        });
        let start = start.map_err(refused(format!("map {bytes} bytes of {what}")))?;
        let address = start.as_ptr() as u64;
        Ok(Self { address, bytes })
    }

    /// Leaves private pages that a device will pin out of forks. An old kernel would move our next
    /// write to a page that the device does not see, and a new one would copy all the pages.
    pub(crate) fn keep_from_children(&self) -> Result<(), Error> {
        let start = NonNull::new(self.address as *mut _).ok_or(Errno::EINVAL);
        // SAFETY: the mapping is ours, and nothing changes for this process.
        (start.and_then(|start| unsafe { madvise(start, self.bytes, MmapAdvise::MADV_DONTFORK) }))
            .map_err(refused("keep memory from forked processes"))
    }

    /// Asks for huge pages in a range that will be touched whole. Sockets copy those faster.
    pub(crate) fn prefer_huge_pages(&self, range: &Range<u64>) {
        if let Some(start) = NonNull::new((self.address + range.start) as *mut _) {
            let bytes = (range.end - range.start) as usize;
            // SAFETY: this advice changes no contents. A system without huge pages refuses it.
            let _ = unsafe { madvise(start, bytes, MmapAdvise::MADV_HUGEPAGE) };
        }
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        if let Some(start) = NonNull::new(self.address as *mut _) {
            // SAFETY: the mapping is ours, and every user holds its owner alive.
            let _ = unsafe { munmap(start, self.bytes) };
        }
    }
}
