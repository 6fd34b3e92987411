//! The functions that end a communicator.

use std::ffi::c_int;

use crate::abi::error::{ApiError, Outcome};
use crate::group;
use crate::state::comm::Comm;
use crate::state::{background, teardown};

/// Runs `act`, unless the communicator is null or a fork has inherited it.
fn end(comm: Comm, act: fn(Comm) -> Outcome) -> Outcome {
    match comm {
        Comm::NULL => Ok(()),
        _ if comm.rank().is_some_and(|rank| rank.is_inherited()) => Ok(()),
        _ => comm.check().and_then(|()| act(comm)),
    }
}

export!(
    fn ncclCommFinalize(comm: Comm) -> Outcome {
        let finalize = |comm: Comm| {
            group::add_teardown(move || match comm.with_metadata(|it| it.is_non_blocking)? {
                true => background::start(comm, None, move |_| teardown::finalize(comm)),
                false => teardown::finalize(comm),
            })
        };
        end(comm, finalize)
    }

    fn ncclCommDestroy(comm: Comm) -> Outcome {
        let destroy = |comm: Comm| {
            background::forget(comm);
            group::add_teardown(move || teardown::free(comm))
        };
        end(comm, destroy)
    }

    fn ncclCommAbort(comm: Comm) -> Outcome {
        let abort = |comm: Comm| {
            background::forget(comm);
            teardown::stop_calls(comm)?;
            // In a group, all ranks are stopped before any is waited for.
            group::add_teardown(move || teardown::free_aborted(comm))
        };
        end(comm, abort)
    }

    fn ncclCommRevoke(comm: Comm, flags: c_int) -> Outcome {
        let act = match flags {
            0 => teardown::revoke,
            _ => |_| Err(ApiError::argument("the flags must be 0")),
        };
        end(comm, act)
    }
);
