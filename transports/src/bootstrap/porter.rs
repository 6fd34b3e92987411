//! A thread that serves a door.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use nix::sys::socket::{Shutdown, shutdown};

use super::door::{Door, Listener};
use super::greeting::Greeting;
use crate::{Error, spawn};

/// How soon a door that has failed is tried again.
const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// Dropping it closes the door.
pub(super) struct Porter {
    listener: Arc<dyn AsFd + Send + Sync>,
    is_closed: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Porter {
    /// Gives `serve` each caller that is admitted, and `alarm` each failure of the door.
    pub(super) fn start<L: Listener>(
        name: &str,
        mut door: Door<L>,
        serve: impl Fn(L::Stream, Greeting) + Send + 'static,
        alarm: impl Fn(Error) + Send + 'static,
    ) -> Result<Self, Error> {
        let (listener, is_closed) = (door.listener.clone(), Arc::<AtomicBool>::default());
        let own = is_closed.clone();
        let work = move || {
            while !own.load(Ordering::Acquire) {
                match door.admit_within(u8::MAX) {
                    Ok(admitted) => admitted.into_iter().for_each(|it| serve(it.0, it.1)),
                    Err(error) => {
                        alarm(error);
                        std::thread::sleep(RETRY_PAUSE);
                    }
                }
            }
        };
        Ok(Self {
            listener,
            is_closed,
            thread: Some(spawn(name, work)?),
        })
    }
}

impl Drop for Porter {
    fn drop(&mut self) {
        self.is_closed.store(true, Ordering::Release);
        // This wakes the thread, and turns callers away even if a forked child has the socket too.
        let _ = shutdown(self.listener.as_fd().as_raw_fd(), Shutdown::Both);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
