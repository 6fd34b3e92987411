//! The allocator, registration and windows. A window is a registration, as there is no device API.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use oxccl::Allocation;
use oxccl_transports::lock;

use crate::abi::error::{ApiError, Outcome, out_param};
use crate::state::comm::Comm;
use crate::state::device;

/// The memory from `ncclMemAlloc`, by address.
static ALLOCATIONS: Mutex<BTreeMap<usize, Allocation>> = Mutex::new(BTreeMap::new());

unsafe fn register(comm: Comm, (address, bytes): (usize, usize), result: *mut usize) -> Outcome {
    // Handles are aligned, as pointers would be.
    static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(16);
    // SAFETY: the crate's contract.
    let handle = unsafe { out_param(result, 0) }?;
    // SAFETY: NCCL asks the same of a registered buffer.
    let registration = comm.with(|rank| unsafe { rank.register(address as u64, bytes) })?;
    *handle = NEXT_HANDLE.fetch_add(16, Ordering::Relaxed);
    comm.with_metadata(|it| _ = it.registrations.insert(*handle, registration))
}

fn deregister(comm: Comm, handle: usize) -> Outcome {
    let registration = comm.with_metadata(|it| it.registrations.remove(&handle))?;
    match registration.is_some() || handle == 0 {
        true => Ok(()),
        false => Err(ApiError::argument(
            "the handle is not one of this communicator's",
        )),
    }
}

export!(
    unsafe fn ncclMemAlloc(result: *mut usize, bytes: usize) -> Outcome {
        // SAFETY: the crate's contract.
        let address = unsafe { out_param(result, 0) }?;
        if bytes > 0 {
            let allocation = Allocation::new(&device::current()?, bytes)?;
            *address = allocation.address() as usize;
            lock(&ALLOCATIONS).insert(*address, allocation);
        }
        Ok(())
    }

    fn ncclMemFree(address: usize) -> Outcome {
        let allocation = lock(&ALLOCATIONS).remove(&address);
        match allocation.is_some() || address == 0 {
            true => Ok(()),
            false => Err(ApiError::argument(format!(
                "{address:#x} is not from ncclMemAlloc"
            ))),
        }
    }

    unsafe fn ncclCommRegister(
        comm: Comm,
        address: usize,
        bytes: usize,
        result: *mut usize,
    ) -> Outcome {
        // SAFETY: the crate's contract.
        unsafe { register(comm, (address, bytes), result) }
    }

    unsafe fn ncclCommWindowRegister(
        comm: Comm,
        address: usize,
        bytes: usize,
        result: *mut usize,
        _flags: c_int,
    ) -> Outcome {
        // SAFETY: the crate's contract.
        unsafe { register(comm, (address, bytes), result) }
    }

    fn ncclCommDeregister(comm: Comm, handle: usize) -> Outcome {
        deregister(comm, handle)
    }

    fn ncclCommWindowDeregister(comm: Comm, window: usize) -> Outcome {
        deregister(comm, window)
    }
);
