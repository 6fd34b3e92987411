//! A thread that runs an [`Acceptor`].

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::socket::{Shutdown, shutdown};

use super::acceptor::{Acceptor, Listener};
use super::greeting::Greeting;
use crate::timeouts::{IDLE_POLL, RETRY_PAUSE};
use crate::{Error, Joined};

/// Dropping it closes the listener and joins the thread.
pub(crate) struct AcceptThread {
    listener: Arc<dyn AsFd + Send + Sync>,
    is_closed: Arc<AtomicBool>,
    _thread: Joined,
}

impl AcceptThread {
    /// Gives `serve` each accepted connection, and `on_error` each failure to accept.
    pub(crate) fn start<L: Listener>(
        name: &str,
        mut acceptor: Acceptor<L>,
        serve: impl Fn(L::Stream, Greeting) + Send + 'static,
        on_error: impl Fn(Error) + Send + 'static,
    ) -> Result<Self, Error> {
        let (listener, is_closed) = (acceptor.listener.clone(), Arc::<AtomicBool>::default());
        let own = is_closed.clone();
        let work = move || {
            while !own.load(Ordering::Acquire) {
                match acceptor.accept(IDLE_POLL) {
                    Ok(accepted) => accepted.into_iter().for_each(|it| serve(it.0, it.1)),
                    Err(error) => {
                        on_error(error);
                        std::thread::sleep(RETRY_PAUSE);
                    }
                }
            }
        };
        Ok(Self {
            listener,
            is_closed,
            _thread: Joined::spawn(name, work)?,
        })
    }
}

impl Drop for AcceptThread {
    fn drop(&mut self) {
        self.is_closed.store(true, Ordering::Release);
        // The shutdown wakes the thread, and refuses clients even if a forked child has the socket too.
        let _ = shutdown(self.listener.as_fd().as_raw_fd(), Shutdown::Both);
    }
}
