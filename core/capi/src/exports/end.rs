//! The ways for a communicator to end.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Once;
use std::thread;
use std::time::{Duration, Instant};

use oxccl::Communicator;
use oxccl_transports::lock;

use crate::abi::failure::{Code, Failure, Outcome, SYSTEM_ERROR, answer};
use crate::group;
use crate::state::comm::{self, Comm};

/// How long an abort waits for another thread's call to return.
const CALL_WAIT: Duration = Duration::from_secs(1);

unsafe extern "C" {
    /// glibc's `atexit` with the exit status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Many programs exit without destroying. Their peers take that for a crash only if it is one.
pub(crate) fn see_off_at_exit() {
    extern "C" fn bid_farewell(status: c_int, _: *mut c_void) {
        answer("exit", || {
            if status == 0 {
                comm::for_each_idle(Communicator::bid_farewell);
            }
            Ok(())
        });
    }
    static HOOK: Once = Once::new();
    // SAFETY: the library is never unloaded.
    HOOK.call_once(|| _ = unsafe { on_exit(bid_farewell, null_mut()) });
}

/// Gives the error of a failed call that nothing has released before.
fn free(comm: Comm) -> Outcome {
    let Some(rank) = comm.take() else {
        return Ok(());
    };
    // Its registrations end with the communicator, all at once.
    let _front = lock(&rank.front).take();
    let communicator = lock(&rank.communicator).take();
    Ok(communicator.map_or(Ok(()), Communicator::finish)?)
}

/// Ends all ranks' calls, and leaves the communicator to be split, shrunk or destroyed.
pub(crate) fn revoke(comm: Comm) -> Outcome {
    comm.with_front(|front| {
        front.is_revoked = true;
        front.abort.abort();
    })?;
    // It waits for the kernels, and then reports the abort.
    comm.with(|rank| Ok(rank.synchronize())).map(drop)
}

fn abort(comm: Comm) -> Outcome {
    crate::state::background::forget(comm);
    if let Some(rank) = comm.rank() {
        match rank.communicator.try_lock() {
            Ok(communicator) => communicator.iter().for_each(Communicator::abandon),
            // Another thread's call may be waiting for a peer.
            Err(_) => comm.with_front(|front| front.abort.abort())?,
        }
    }
    // In a group, the others are stopped before this one is waited for.
    group::add_ending(move || {
        let start = Instant::now();
        while comm.is_busy() {
            // The other thread may only now have begun to wait in a shrink.
            let _ = comm.with_front(|front| front.abort.abort());
            if start.elapsed() > CALL_WAIT {
                let heir = thread::Builder::new().spawn(move || free(comm));
                return (heir.map(drop)).map_err(|error| Failure::new(SYSTEM_ERROR, error));
            }
            thread::sleep(Duration::from_millis(1));
        }
        free(comm)
    })
}

/// Runs a `function` that accepts a null communicator, and leaves a parent process's alone.
fn end(function: &str, comm: Comm, act: fn(Comm) -> Outcome) -> Code {
    answer(function, || match comm {
        Comm::NULL => Ok(()),
        _ if comm.rank().is_some_and(|rank| rank.is_inherited()) => Ok(()),
        _ => comm.check().and_then(|()| act(comm)),
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclCommFinalize(comm: Comm) -> Code {
    let finalize = |comm: Comm| {
        group::add_ending(move || {
            let outcome = comm.with(|rank| Ok(rank.synchronize()))?;
            // A revoke has asked for its calls to fail.
            match comm.with_front(|front| front.is_revoked) {
                Ok(true) => Ok(()),
                _ => Ok(outcome?),
            }
        })
    };
    end("ncclCommFinalize", comm, finalize)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclCommDestroy(comm: Comm) -> Code {
    let destroy = |comm: Comm| {
        crate::state::background::forget(comm);
        group::add_ending(move || free(comm))
    };
    end("ncclCommDestroy", comm, destroy)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclCommAbort(comm: Comm) -> Code {
    end("ncclCommAbort", comm, abort)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclCommRevoke(comm: Comm, flags: c_int) -> Code {
    let act = match flags {
        0 => revoke,
        _ => |_| Err(Failure::argument("the flags must be 0")),
    };
    end("ncclCommRevoke", comm, act)
}
