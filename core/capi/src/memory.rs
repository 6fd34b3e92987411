//! The allocator, registration and windows. A window is a registration, as there is no device API.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use oxccl::{Allocation, Registration};
use oxccl_transports::{lock, spawn};

use crate::comm::Comm;
use crate::failure::{Code, Failure, answer, place};
use crate::{device, group};

/// How long a deregistration waits for the GPU's calls, and then for the peers to unmap its buffer.
const UNMAP_WAIT: Duration = Duration::from_secs(1);

/// By address.
static ALLOCATIONS: Mutex<BTreeMap<usize, Allocation>> = Mutex::new(BTreeMap::new());

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ncclMemAlloc(result: *mut usize, bytes: usize) -> Code {
    answer("ncclMemAlloc", || {
        // SAFETY: the crate's contract.
        let address = unsafe { place(result) }?.write(0);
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
    answer("ncclMemFree", || {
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
    // Spaced as pointers are.
    static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(16);
    answer(function, || {
        // SAFETY: the crate's contract.
        let handle = unsafe { place(result) }?.write(0);
        // SAFETY: NCCL asks the same of a registered buffer.
        let registration = comm.with(|rank| unsafe { rank.register(address as u64, bytes) })?;
        *handle = NEXT_HANDLE.fetch_add(16, Ordering::Relaxed);
        comm.with_front(|front| _ = front.registrations.insert(*handle, registration))
    })
}

/// Runs `wait` on a thread, and gives it [`UNMAP_WAIT`]. While one that was given up on still runs,
/// `hurry` is run instead.
fn briefly<T: Send + 'static>(value: T, wait: fn(T), hurry: fn(T)) {
    static OVERDUE: Mutex<Vec<mpsc::Receiver<()>>> = Mutex::new(Vec::new());
    let mut overdue = lock(&OVERDUE);
    overdue.retain(|ended| ended.try_recv() == Err(mpsc::TryRecvError::Empty));
    let is_stuck = !overdue.is_empty();
    drop(overdue);
    let ((give, take), (running, ended)) = (mpsc::channel(), mpsc::channel::<()>());
    let work = move || {
        take.into_iter().for_each(wait);
        drop(running);
    };
    if is_stuck || spawn("unmapper", work).is_err() {
        return hurry(value);
    }
    let _ = give.send(value);
    drop(give);
    if ended.recv_timeout(UNMAP_WAIT) == Err(mpsc::RecvTimeoutError::Timeout) {
        lock(&OVERDUE).push(ended);
    }
}

fn deregister(function: &str, comm: Comm, handle: usize) -> Code {
    answer(function, || {
        let registration = comm.with_front(|front| front.registrations.remove(&handle))?;
        match registration {
            // PyTorch deregisters ahead of an abort, so the calls that this waits for may be stuck.
            Some(registration) if group::is_open() => registration.end_at_once(),
            Some(registration) => briefly(registration, drop, Registration::end_at_once),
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

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, Sender};

    use super::*;

    #[test]
    fn one_stuck_wait_is_left_behind_and_no_other_begins_until_it_ends() {
        type Ends = (Receiver<()>, Sender<&'static str>);
        let start = || {
            let ((release, stuck), (tell, told)) = (mpsc::channel(), mpsc::channel());
            let wait = |(stuck, tell): Ends| _ = (stuck.recv(), tell.send("waited"));
            briefly((stuck, tell), wait, |(_, tell)| _ = tell.send("hurried"));
            (release, told)
        };
        let (release, first) = start();
        assert!(first.try_recv().is_err());
        assert_eq!(start().1.try_recv(), Ok("hurried"));
        drop(release);
        assert_eq!(first.recv(), Ok("waited"));
        while start().1.try_recv().is_ok() {}
    }
}
