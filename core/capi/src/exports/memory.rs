//! The allocator, registration, windows and suspending. A window is a registration, as there is no
//! device API.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use oxccl::{Allocation, Communicator, Error};
use oxccl_transports::lock;

use crate::abi::error::{ApiError, Outcome, out_param};
use crate::group;
use crate::state::comm::Comm;
use crate::state::creation::Creation;
use crate::state::device;

/// `NCCL_SUSPEND_MEM`. NCCL ignores all other flags.
const SUSPEND_MEMORY: c_int = 1;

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

/// Has `comm` take a `step` that waits for its peers. A group takes its steps side by side, as it does
/// with splits.
fn with_peers(comm: Comm, step: fn(&mut Communicator) -> Result<(), Error>) -> Outcome {
    comm.with_metadata(|_| ())?;
    group::add_creation(Creation {
        parent: Some(comm),
        in_background: None,
        make: Box::new(move |_| comm.with(step)),
    })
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

    #[member]
    fn ncclCommSuspend(comm: Comm, flags: c_int) -> Outcome {
        match flags & SUSPEND_MEMORY {
            0 => comm.with_metadata(|_| ()),
            _ => with_peers(comm, Communicator::suspend),
        }
    }

    #[member]
    fn ncclCommResume(comm: Comm) -> Outcome {
        with_peers(comm, Communicator::resume)
    }

    unsafe fn ncclCommMemStats(comm: Comm, stat: c_int, result: *mut u64) -> Outcome {
        let stats = comm.with(|rank| {
            let suspendable = rank.suspendable_bytes();
            let total = rank.memory_bytes().max(suspendable);
            // In the order of `ncclCommMemStat_t`.
            Ok([
                suspendable,
                rank.is_suspended().into(),
                total - suspendable,
                total,
            ])
        })?;
        let value = stats.get(stat as usize);
        let value =
            value.ok_or_else(|| ApiError::argument(format!("there is no statistic {stat}")))?;
        // SAFETY: the crate's contract.
        unsafe { out_param(result, *value as u64) }.map(drop)
    }
);
