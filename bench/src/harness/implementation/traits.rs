//! What the harness needs of a library that it measures.

use anyhow::Result;
use oxccl::cudarc::driver::sys::CUstream;

use crate::harness::case::Case;

/// One rank's arguments to one call.
#[derive(Clone, Copy)]
pub struct Arguments {
    pub rank: usize,
    /// The rank's index among the ranks of this process.
    pub local: usize,
    pub input: u64,
    pub output: u64,
    pub stream: CUstream,
}

// SAFETY: a stream's handle is valid on every thread.
unsafe impl Sync for Arguments {}

pub trait Implementation {
    fn name(&self) -> &str;

    /// Whether the case's result is defined.
    fn defines(&self, case: &Case) -> bool;

    /// Waits until its threads have left the cores to another library.
    fn await_idle(&self) {}

    /// A driver for each of `threads`, with the ranks in order and in equal parts.
    fn drivers(&mut self, threads: usize) -> Vec<Box<dyn Driver + '_>>;

    /// One driver for all ranks.
    fn driver(&mut self) -> Box<dyn Driver + '_> {
        self.drivers(1).remove(0)
    }
}

/// The ranks that one thread drives.
pub trait Driver: Send {
    /// Enqueues whole calls, one after the other, each on all these ranks.
    ///
    /// # Safety
    /// The addresses must be buffers that fit `case`, and be left alone until the calls are over.
    unsafe fn enqueue(&mut self, case: &Case, calls: &[Arguments]) -> Result<()>;

    /// The first failure so far. Calls that run on no stream are waited for first.
    fn status(&mut self) -> Result<()>;
}
