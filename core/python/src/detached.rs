//! Long calls, which hold up neither other threads nor Ctrl-C.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::timeouts::SIGNAL_POLL;

/// A main thread's, on which the command does the same work.
const STACK_BYTES: usize = 8 << 20;

/// Does `work` on a thread of its own, and waits without the GIL.
///
/// If a signal's handler raises, so does this at once. The flag that `work` got is then set, and
/// work that does not look at it runs to its end unseen.
pub(crate) fn run<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce(&Arc<AtomicBool>) -> T + Send + 'static,
) -> PyResult<T> {
    let (done, result) = mpsc::channel();
    let stop = Arc::new(AtomicBool::new(false));
    let flag = stop.clone();
    let thread = thread::Builder::new().stack_size(STACK_BYTES);
    thread.spawn(move || _ = done.send(work(&flag)))?;
    py.detach(move || {
        loop {
            match result.recv_timeout(SIGNAL_POLL) {
                Ok(value) => return Ok(value),
                Err(RecvTimeoutError::Timeout) => (Python::try_attach(|py| py.check_signals()))
                    .unwrap_or(Ok(()))
                    .inspect_err(|_| stop.store(true, Ordering::Release))?,
                Err(_) => return Err(PyRuntimeError::new_err("oxccl has panicked")),
            }
        }
    })
}
