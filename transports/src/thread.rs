//! Threads and locks, for this crate and those above it.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use crate::Error;

/// Starts a thread that debuggers show as "oxccl `name`".
#[doc(hidden)]
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, Error> {
    let thread = std::thread::Builder::new().name(format!("oxccl {name}"));
    thread.spawn(work).map_err(|error| Error::System {
        action: format!("start the {name} thread"),
        reason: format!("{error}; raise `ulimit -u`, `ulimit -v` or the cgroup's pids.max"),
    })
}

/// Waits for its thread when dropped. Fields that tell the thread to end must come before it.
#[doc(hidden)]
pub struct Joined(Option<JoinHandle<()>>);

impl Joined {
    /// As [`spawn`].
    pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<Self, Error> {
        Ok(Self(Some(spawn(name, work)?)))
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}

/// Locks `mutex` even if it is poisoned: our locks guard data that is valid at every step.
#[doc(hidden)]
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
