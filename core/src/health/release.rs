//! When a failed call may end.
//!
//! A kernel that gives up stays on the GPU, so that its stream's later work never runs on a void
//! result. The program *releases* it: by aborting, or by waiting in a function that gives the error.
//! That holds for all of the communicator's ranks in this process.

use std::sync::atomic::{AtomicU64, Ordering};

use oxccl_transports::Mesh;

/// Set for good. The bits below count the threads in [`during`].
const RELEASED: u64 = 1 << 63;

fn words(mesh: &Mesh) -> impl Iterator<Item = &AtomicU64> {
    mesh.local_ranks().map(|rank| mesh.health().released(rank))
}

/// Releases the calls that have failed and that will.
pub(crate) fn for_good(mesh: &Mesh) {
    words(mesh).for_each(|word| _ = word.fetch_or(RELEASED, Ordering::SeqCst));
}

/// As [`for_good`], if the communicator has failed.
pub(crate) fn if_failed(mesh: &Mesh) {
    if mesh.health().is_aborted() {
        for_good(mesh);
    }
}

/// Releases the calls of `rank` that fail during `wait`. The caller must then give the status.
pub(crate) fn during<T>(mesh: &Mesh, rank: usize, wait: impl FnOnce() -> T) -> T {
    let word = mesh.health().released(rank);
    word.fetch_add(1, Ordering::SeqCst);
    let outcome = wait();
    if_failed(mesh);
    word.fetch_sub(1, Ordering::SeqCst);
    outcome
}

/// Whether a call that failed now would end.
pub(crate) fn is_granted(mesh: &Mesh) -> bool {
    words(mesh).any(|word| word.load(Ordering::SeqCst) != 0)
}

/// A rank in this process that has given up a call.
pub(crate) fn failed_rank(mesh: &Mesh) -> Option<usize> {
    (mesh.local_ranks()).find(|&rank| mesh.health().gave_up(rank).load(Ordering::Acquire) != 0)
}
