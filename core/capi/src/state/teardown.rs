//! The steps by which a rank ends.

use std::thread;
use std::time::Instant;

use oxccl::Communicator;
use oxccl_transports::lock;

use super::comm::Comm;
use crate::abi::error::{ApiError, Outcome, SYSTEM_ERROR};
use crate::timeouts::{BUSY_RANK_WAIT, POLL};

/// Frees the rank, and returns the error of a failed call that nothing has released before.
pub(crate) fn free(comm: Comm) -> Outcome {
    let Some(rank) = comm.rank() else {
        return Ok(());
    };
    // The rank stays in the table and locked during the wait, so that an abort can end that.
    let mut communicator = lock(&rank.communicator);
    let outcome = communicator.take().map_or(Ok(()), Communicator::finish);
    comm.remove();
    let _metadata = lock(&rank.metadata).take();
    Ok(outcome?)
}

/// Waits for the rank's calls.
pub(crate) fn finalize(comm: Comm) -> Outcome {
    let outcome = comm.with(|rank| Ok(rank.finalize()))?;
    // A revoke has asked for its calls to fail.
    match comm.with_metadata(|it| it.is_revoked) {
        Ok(true) => Ok(()),
        _ => Ok(outcome?),
    }
}

/// Ends all ranks' calls, and leaves the communicator to be split, shrunk or destroyed.
pub(crate) fn revoke(comm: Comm) -> Outcome {
    comm.with_metadata(|it| {
        it.is_revoked = true;
        it.abort.abort();
    })?;
    comm.with(|rank| {
        rank.await_aborted_calls();
        Ok(())
    })
}

/// The first half of an abort, which makes sure that the rank's calls end.
pub(crate) fn stop_calls(comm: Comm) -> Outcome {
    if let Some(rank) = comm.rank() {
        match rank.communicator.try_lock() {
            Ok(communicator) => communicator.iter().for_each(Communicator::abandon),
            // Another thread's call may be waiting for a peer.
            Err(_) => comm.with_metadata(|it| it.abort.abort())?,
        }
    }
    Ok(())
}

/// The second half of an abort. If another thread stays in a call, a new thread frees the rank.
pub(crate) fn free_aborted(comm: Comm) -> Outcome {
    let start = Instant::now();
    while comm.is_busy() {
        // The other thread may only now have begun to wait in a shrink.
        let _ = comm.with_metadata(|it| it.abort.abort());
        if start.elapsed() > BUSY_RANK_WAIT {
            let thread = thread::Builder::new().spawn(move || free(comm));
            return (thread.map(drop)).map_err(|error| ApiError::new(SYSTEM_ERROR, error));
        }
        thread::sleep(POLL);
    }
    free(comm)
}
