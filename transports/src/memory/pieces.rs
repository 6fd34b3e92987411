//! Maps `cuMemCreate` memory into other processes. Neither that nor unmapping waits for kernels.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use cudarc::driver::{CudaContext, sys};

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

/// Another rank's pieces, side by side as they are there.
pub(crate) struct Pieces {
    context: Arc<CudaContext>,
    pub(crate) address: u64,
    bytes: usize,
    lengths: Vec<usize>,
}

impl Pieces {
    /// Maps the pieces that `next` gives with their lengths, until they make up `bytes`.
    pub(crate) fn map(
        context: &Arc<CudaContext>,
        bytes: usize,
        mut next: impl FnMut() -> Result<(OwnedFd, u64), Error>,
    ) -> Result<Self, Error> {
        const ACTION: &str = "map the peer's GPU memory";
        let (_set_up, mut address) = (SetUp::enter(context)?, 0);
        // SAFETY: the output is a local.
        unsafe { sys::cuMemAddressReserve(&mut address, bytes, 0, 0, 0) }.to(ACTION)?;
        let mut pieces = Self {
            context: context.clone(),
            address,
            bytes,
            lengths: Vec::new(),
        };
        let mut mapped = 0;
        while mapped < bytes {
            let ((file, length), mut handle) = (next()?, 0);
            let length = (length as usize).min(bytes - mapped);
            // SAFETY: the range lies in our reservation, and the driver checks the descriptor and
            // the length. The mapping keeps the memory alive without the handle.
            unsafe {
                let file = file.as_raw_fd() as usize as *mut _;
                sys::cuMemImportFromShareableHandle(&mut handle, file, DESCRIPTOR).to(ACTION)?;
                let outcome = sys::cuMemMap(address + mapped as u64, length, 0, handle, 0);
                sys::cuMemRelease(handle);
                outcome.to(ACTION)?;
            }
            pieces.lengths.push(length);
            mapped += length;
        }
        let access = sys::CUmemAccessDesc {
            location: sys::CUmemLocation {
                type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
                id: context.cu_device(),
            },
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        // SAFETY: the whole range has just been mapped.
        unsafe { sys::cuMemSetAccess(address, bytes, &access, 1) }.to(ACTION)?;
        Ok(pieces)
    }
}

impl Drop for Pieces {
    fn drop(&mut self) {
        let (_set_up, mut address) = (SetUp::enter(&self.context), self.address);
        // SAFETY: the mappings and the reservation are ours, and no call is left to use them.
        unsafe {
            for &length in &self.lengths {
                sys::cuMemUnmap(address, length);
                address += length as u64;
            }
            sys::cuMemAddressFree(self.address, self.bytes);
        }
    }
}
