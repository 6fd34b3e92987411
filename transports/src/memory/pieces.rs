//! Makes `cuMemCreate` memory, and maps it into other processes. Neither that nor unmapping waits for
//! kernels.

use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use cudarc::driver::{CudaContext, DriverError, sys};

use super::cuda::{Attempt, SetUp};
use crate::Error;

pub(super) const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// A descriptor for the piece at `address`. A context must be current.
pub(crate) fn export(address: u64) -> Result<OwnedFd, Error> {
    const ACTION: &str = "export GPU memory";
    let (mut handle, mut descriptor) = (0, -1);
    // SAFETY: the outputs are locals, the driver checks the address, and the descriptor is new.
    unsafe {
        sys::cuMemRetainAllocationHandle(&mut handle, address as *mut _).to(ACTION)?;
        let output = (&raw mut descriptor).cast();
        let exported = sys::cuMemExportToShareableHandle(output, handle, DESCRIPTOR, 0);
        sys::cuMemRelease(handle);
        exported.to(ACTION)?;
        Ok(OwnedFd::from_raw_fd(descriptor))
    }
}

/// A range of addresses, and the pieces that are mapped there side by side.
pub(crate) struct Pieces {
    context: Arc<CudaContext>,
    pub(crate) address: u64,
    bytes: usize,
    lengths: Vec<usize>,
}

fn on_device(id: sys::CUdevice) -> sys::CUmemLocation {
    let type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    sys::CUmemLocation { type_, id }
}

impl Pieces {
    /// Addresses with no memory.
    pub(crate) fn reserve(context: &Arc<CudaContext>, bytes: usize) -> Result<Self, Error> {
        let (_set_up, mut address) = (SetUp::enter(context)?, 0);
        // SAFETY: the output is a local.
        unsafe { sys::cuMemAddressReserve(&mut address, bytes, 0, 0, 0) }
            .to("reserve GPU addresses")?;
        Ok(Self {
            context: context.clone(),
            address,
            bytes,
            lengths: Vec::new(),
        })
    }

    /// Fills the empty range with one new piece, which the GPUs of `peers` can touch too.
    pub(crate) fn allocate(&mut self, peers: &[sys::CUdevice]) -> Result<(), Error> {
        const ACTION: &str = "allocate GPU memory";
        let (_set_up, mut handle) = (SetUp::enter(&self.context)?, 0);
        // SAFETY: zeros are the properties' defaults, and the output is a local.
        unsafe {
            let properties = sys::CUmemAllocationProp {
                type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
                requestedHandleTypes: DESCRIPTOR,
                location: on_device(self.context.cu_device()),
                ..std::mem::zeroed()
            };
            sys::cuMemCreate(&mut handle, self.bytes, &properties, 0).to(ACTION)?;
        }
        self.append(handle, self.bytes).to(ACTION)?;
        self.open_to(peers).to(ACTION)
    }

    /// Fills the empty range with the pieces that `next` gives, each with its length.
    pub(crate) fn import(
        &mut self,
        mut next: impl FnMut() -> Result<(OwnedFd, u64), Error>,
    ) -> Result<(), Error> {
        const ACTION: &str = "map the peer's GPU memory";
        let _set_up = SetUp::enter(&self.context)?;
        while let left @ 1.. = self.bytes - self.mapped() {
            let ((file, length), mut handle) = (next()?, 0);
            let descriptor = file.as_raw_fd() as usize as *mut _;
            // SAFETY: the output is a local, and the driver checks the descriptor.
            unsafe { sys::cuMemImportFromShareableHandle(&mut handle, descriptor, DESCRIPTOR) }
                .to(ACTION)?;
            self.append(handle, left.min(length as usize)).to(ACTION)?;
        }
        self.open_to(&[]).to(ACTION)
    }

    fn mapped(&self) -> usize {
        self.lengths.iter().sum()
    }

    /// Maps a piece behind the others, and gives up its handle. The mapping keeps the memory alive.
    fn append(
        &mut self,
        handle: sys::CUmemGenericAllocationHandle,
        length: usize,
    ) -> Result<(), DriverError> {
        // SAFETY: the handle is ours, and the driver checks the length against it and the reservation.
        unsafe {
            let outcome = sys::cuMemMap(self.address + self.mapped() as u64, length, 0, handle, 0);
            sys::cuMemRelease(handle);
            outcome.result()?;
        }
        self.lengths.push(length);
        Ok(())
    }

    fn open_to(&self, peers: &[sys::CUdevice]) -> sys::CUresult {
        let own = self.context.cu_device();
        let devices: BTreeSet<_> = peers.iter().copied().chain([own]).collect();
        let access = |id| sys::CUmemAccessDesc {
            location: on_device(id),
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let access: Vec<_> = devices.into_iter().map(access).collect();
        // SAFETY: the list is this long, and the driver checks that the range is mapped.
        unsafe { sys::cuMemSetAccess(self.address, self.bytes, access.as_ptr(), access.len()) }
    }

    /// Empties the range, and keeps its addresses. No call may be using it.
    pub(crate) fn unmap(&mut self) {
        let (_set_up, mut address) = (SetUp::enter(&self.context), self.address);
        for length in self.lengths.drain(..) {
            // SAFETY: the mapping is ours.
            unsafe { sys::cuMemUnmap(address, length) };
            address += length as u64;
        }
    }
}

impl Drop for Pieces {
    fn drop(&mut self) {
        let _set_up = SetUp::enter(&self.context);
        self.unmap();
        // SAFETY: the reservation is ours, and empty.
        unsafe { sys::cuMemAddressFree(self.address, self.bytes) };
    }
}
