//! Acts on a failure that the program does not see.
//!
//! A failed call blocks its stream, so a program that waits for the GPU would wait for ever. The
//! thread is not Python's, since such a wait may hold the GIL.

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;

use oxccl::{AbortHandle, StatusHandle};

use crate::timeouts::{WATCHDOG_GRACE, WATCHDOG_POLL};

/// It watches until it is dropped.
pub(crate) struct Watchdog {
    _alive: Sender<()>,
}

impl Watchdog {
    /// On a failure it aborts if it has `abort`, and otherwise ends the process.
    pub(crate) fn start(status: StatusHandle, abort: Option<AbortHandle>) -> io::Result<Self> {
        let (_alive, dropped) = mpsc::channel();
        let outlives = move |pause| dropped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout);
        let watch = move || {
            while outlives(WATCHDOG_POLL) {
                if let Err(error) = status.status_ignoring_harmless_losses() {
                    if outlives(WATCHDOG_GRACE) {
                        act(&error, abort);
                    }
                    return;
                }
            }
        };
        let thread = thread::Builder::new().name("oxccl watchdog".into());
        thread.spawn(watch).map(|_| Self { _alive })
    }
}

fn act(error: &oxccl::Error, abort: Option<AbortHandle>) {
    let action = match abort {
        Some(_) => "aborts the group",
        None => "ends the process",
    };
    let line = format!("oxccl {action}, as TORCH_NCCL_ASYNC_ERROR_HANDLING asks: {error}\n");
    let _ = io::stderr().write_all(line.as_bytes());
    match abort {
        Some(handle) => handle.abort(),
        // SAFETY: it has no preconditions. Exit handlers would wait for the blocked stream.
        None => unsafe { nix::libc::_exit(1) },
    }
}
