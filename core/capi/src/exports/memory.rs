//! The allocator, registration and windows. A window is a registration, as there is no device API.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use oxccl::Allocation;
use oxccl_transports::lock;

use crate::abi::failure::{Code, Failure, guard, out_param};
use crate::state::comm::Comm;
use crate::state::device;

/// The memory from `ncclMemAlloc`, by address.
static ALLOCATIONS: Mutex<BTreeMap<usize, Allocation>> = Mutex::new(BTreeMap::new());

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ncclMemAlloc(result: *mut usize, bytes: usize) -> Code {
    guard("ncclMemAlloc", || {
        // SAFETY: the crate's contract.
        let address = unsafe { out_param(result) }?.write(0);
        if bytes > 0 {
            let allocation = Allocation::new(&device::current()?, bytes)?;
            *address = allocation.address() as usize;
            lock(&ALLOCATIONS).insert(*address, allocation);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclMemFree(address: usize) -> Code {
    guard("ncclMemFree", || {
        let allocation = lock(&ALLOCATIONS).remove(&address);
        match allocation.is_some() || address == 0 {
            true => Ok(()),
            false => Err(Failure::argument(format!(
                "{address:#x} is not from ncclMemAlloc"
            ))),
        }
    })
}

unsafe fn register(
    function: &str,
    comm: Comm,
    (address, bytes): (usize, usize),
    result: *mut usize,
) -> Code {
    // Handles are aligned, as pointers would be.
    static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(16);
    guard(function, || {
        // SAFETY: the crate's contract.
        let handle = unsafe { out_param(result) }?.write(0);
        // SAFETY: NCCL asks the same of a registered buffer.
        let registration = comm.with(|rank| unsafe { rank.register(address as u64, bytes) })?;
        *handle = NEXT_HANDLE.fetch_add(16, Ordering::Relaxed);
        comm.with_metadata(|metadata| _ = metadata.registrations.insert(*handle, registration))
    })
}

fn deregister(function: &str, comm: Comm, handle: usize) -> Code {
    guard(function, || {
        let registration = comm.with_metadata(|metadata| metadata.registrations.remove(&handle))?;
        match registration {
            Some(registration) => drop(registration),
            None if handle == 0 => {}
            None => {
                let text = "the handle is not one of this communicator's";
                return Err(Failure::argument(text));
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ncclCommRegister(
    comm: Comm,
    address: usize,
    bytes: usize,
    result: *mut usize,
) -> Code {
    // SAFETY: the crate's contract.
    unsafe { register("ncclCommRegister", comm, (address, bytes), result) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommWindowRegister(
    comm: Comm,
    address: usize,
    bytes: usize,
    result: *mut usize,
    _flags: c_int,
) -> Code {
    // SAFETY: the crate's contract.
    unsafe { register("ncclCommWindowRegister", comm, (address, bytes), result) }
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclCommDeregister(comm: Comm, handle: usize) -> Code {
    deregister("ncclCommDeregister", comm, handle)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommWindowDeregister(comm: Comm, window: usize) -> Code {
    deregister("ncclCommWindowDeregister", comm, window)
}
