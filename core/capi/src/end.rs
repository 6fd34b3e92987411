//! The ways for a communicator to end.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Mutex, Once};
use std::thread;
use std::time::{Duration, Instant};

use oxccl::{Communicator, Registration};
use oxccl_transports::lock;

use crate::comm::Comm;
use crate::failure::{Code, Failure, Outcome, SYSTEM_ERROR, answer};
use crate::group;

/// How long an abort waits for another thread's call to return.
const CALL_WAIT: Duration = Duration::from_secs(1);

/// Those that have yet to end, each with its process, which a fork changes.
static LIVING: Mutex<Vec<(&'static Comm, u32)>> = Mutex::new(Vec::new());

unsafe extern "C" {
    /// glibc's `atexit` with the exit status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Many programs exit without destroying. Their peers take that for a crash only if it is one.
pub(crate) fn see_off_at_exit(comm: &'static Comm) {
    extern "C" fn bid_farewell(status: c_int, _: *mut c_void) {
        answer("exit", || {
            let living = LIVING.try_lock().ok().filter(|_| status == 0);
            for &(comm, process) in living.iter().flat_map(|living| living.iter()) {
                if process == std::process::id()
                    && let Ok(rank) = comm.rank.try_lock()
                {
                    rank.iter().for_each(Communicator::bid_farewell);
                }
            }
            Ok(())
        });
    }
    static HOOK: Once = Once::new();
    // SAFETY: the library is never unloaded.
    HOOK.call_once(|| _ = unsafe { on_exit(bid_farewell, null_mut()) });
    lock(&LIVING).push((comm, std::process::id()));
}

fn free(comm: &Comm) {
    lock(&LIVING).retain(|&(other, _)| !std::ptr::eq(other, comm));
    let front = lock(&comm.front).take();
    // Dropping one would wait for other communicators' calls too.
    let registrations = front
        .into_iter()
        .flat_map(|it| it.registrations.into_values());
    registrations.for_each(Registration::end_at_once);
    let rank = lock(&comm.rank).take();
    drop(rank);
}

/// Ends all ranks' calls, and leaves the communicator to be shrunk or destroyed.
pub(crate) fn revoke(comm: &Comm) -> Outcome {
    comm.with_front(|front| {
        front.is_revoked = true;
        front.abort.abort();
    })?;
    // It waits for the kernels, and then reports the abort.
    comm.with(|rank| Ok(rank.synchronize())).map(drop)
}

fn abort(comm: &'static Comm) -> Outcome {
    match comm.rank.try_lock() {
        Ok(rank) => rank.iter().for_each(Communicator::abandon),
        // Another thread's call may be waiting for a peer.
        Err(_) => comm.with_front(|front| front.abort.abort())?,
    }
    // In a group, the others are stopped before this one is waited for.
    group::add_ending(|| {
        let start = Instant::now();
        while comm.rank.try_lock().is_err() {
            // The other thread may only now have begun to wait in a shrink.
            let _ = comm.with_front(|front| front.abort.abort());
            if start.elapsed() > CALL_WAIT {
                let heir = thread::Builder::new().spawn(|| free(comm));
                return (heir.map(drop)).map_err(|error| Failure::new(SYSTEM_ERROR, error));
            }
            thread::sleep(Duration::from_millis(1));
        }
        free(comm);
        Ok(())
    })
}

/// Runs a `function` that accepts a null communicator.
unsafe fn end(function: &str, comm: *const Comm, act: fn(&'static Comm) -> Outcome) -> Code {
    answer(function, || match comm.is_null() {
        true => Ok(()),
        // SAFETY: the crate's contract.
        false => act(unsafe { Comm::of(comm) }?),
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ncclCommFinalize(comm: *const Comm) -> Code {
    let finalize = |comm: &'static Comm| {
        group::add_ending(|| {
            let outcome = comm.with(|rank| Ok(rank.synchronize()))?;
            // A revoke has asked for its calls to fail.
            match comm.with_front(|front| front.is_revoked) {
                Ok(true) => Ok(()),
                _ => Ok(outcome?),
            }
        })
    };
    // SAFETY: the crate's contract.
    unsafe { end("ncclCommFinalize", comm, finalize) }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ncclCommDestroy(comm: *const Comm) -> Code {
    let destroy = |comm: &'static Comm| {
        group::add_ending(|| {
            free(comm);
            Ok(())
        })
    };
    // SAFETY: the crate's contract.
    unsafe { end("ncclCommDestroy", comm, destroy) }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ncclCommAbort(comm: *const Comm) -> Code {
    // SAFETY: the crate's contract.
    unsafe { end("ncclCommAbort", comm, abort) }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ncclCommRevoke(comm: *const Comm, flags: c_int) -> Code {
    let act = match flags {
        0 => |comm| revoke(comm),
        _ => |_| Err(Failure::argument("the flags must be 0")),
    };
    // SAFETY: the crate's contract.
    unsafe { end("ncclCommRevoke", comm, act) }
}
