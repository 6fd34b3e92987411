//! The functions that end a communicator.

use std::ffi::c_int;

use crate::abi::failure::{Code, Failure, Outcome, guard};
use crate::group;
use crate::state::comm::Comm;
use crate::state::{background, teardown};

/// Runs a `function` that accepts a null communicator, and ignores one that a fork has inherited.
fn end(function: &str, comm: Comm, act: fn(Comm) -> Outcome) -> Code {
    guard(function, || match comm {
        Comm::NULL => Ok(()),
        _ if comm.rank().is_some_and(|rank| rank.is_inherited()) => Ok(()),
        _ => comm.check().and_then(|()| act(comm)),
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclCommFinalize(comm: Comm) -> Code {
    let finalize = |comm: Comm| {
        group::add_teardown(move || {
            let outcome = comm.with(|rank| Ok(rank.synchronize()))?;
            // A revoke has asked for its calls to fail.
            match comm.with_metadata(|metadata| metadata.is_revoked) {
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
        background::forget(comm);
        group::add_teardown(move || teardown::free(comm))
    };
    end("ncclCommDestroy", comm, destroy)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclCommAbort(comm: Comm) -> Code {
    let abort = |comm: Comm| {
        background::forget(comm);
        teardown::stop_calls(comm)?;
        // In a group, all ranks are stopped before any is waited for.
        group::add_teardown(move || teardown::free_aborted(comm))
    };
    end("ncclCommAbort", comm, abort)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclCommRevoke(comm: Comm, flags: c_int) -> Code {
    let act = match flags {
        0 => teardown::revoke,
        _ => |_| Err(Failure::argument("the flags must be 0")),
    };
    end("ncclCommRevoke", comm, act)
}
