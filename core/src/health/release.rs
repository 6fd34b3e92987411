//! When a failed call may end.
//!
//! A kernel that gives up stays on the GPU, so that its stream's later work never runs on an invalid
//! result. The program *releases* it: by aborting, or by waiting in a function that returns the error.
//! That holds for all of the communicator's ranks in this process.

use std::sync::atomic::{AtomicU64, Ordering};

use oxccl_transports::{Failure, Mesh};

/// The bit of a rank's release word that is never cleared. The bits below it count
/// the threads in [`during`].
const RELEASED: u64 = 1 << 63;

fn words(mesh: &Mesh) -> impl Iterator<Item = &AtomicU64> {
    mesh.local_ranks().map(|rank| mesh.health().released(rank))
}

/// Releases the calls that have failed, and those that fail later.
pub(crate) fn permanently(mesh: &Mesh) {
    words(mesh).for_each(|word| _ = word.fetch_or(RELEASED, Ordering::SeqCst));
}

/// Aborts all ranks at the program's request, and releases their calls.
pub(crate) fn abort(mesh: &Mesh) {
    let rank = mesh.local_ranks().start;
    (mesh.health()).fail_because(rank, Failure::of(Failure::ABORTED, rank), "");
    permanently(mesh);
}

/// As [`permanently`], if the communicator has failed.
pub(crate) fn if_failed(mesh: &Mesh) {
    if mesh.health().is_aborted() {
        permanently(mesh);
    }
}

/// Releases the calls of `rank` that fail during `wait`. The caller must then return the status.
pub(crate) fn during<T>(mesh: &Mesh, rank: usize, wait: impl FnOnce() -> T) -> T {
    let word = mesh.health().released(rank);
    word.fetch_add(1, Ordering::SeqCst);
    let outcome = wait();
    if_failed(mesh);
    word.fetch_sub(1, Ordering::SeqCst);
    outcome
}

/// Whether a call that failed now would end.
pub(crate) fn is_released(mesh: &Mesh) -> bool {
    words(mesh).any(|word| word.load(Ordering::SeqCst) != 0)
}

/// A rank in this process that has given up a call.
pub(crate) fn failed_rank(mesh: &Mesh) -> Option<usize> {
    (mesh.local_ranks()).find(|&rank| mesh.health().gave_up(rank).load(Ordering::Acquire) != 0)
}
