//! Threads that take long reads and writes of `tcp` links off the proxy's hands.
//!
//! Most of TCP's cost is the copy within each system call, so more threads carry more.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Instant;

use crate::net::proxy::progress::SPIN;
use crate::{Error, spawn};

/// Fewer bytes than this are moved sooner than a courier could be told of them.
pub(in crate::net) const ERRAND_BYTES: usize = 32 << 10;

/// One half of a channel.
pub(in crate::net) trait IoTask: Send + Sync + 'static {
    /// Moves what it can, for a bounded while.
    fn run(&self);

    /// Set while a courier has it.
    fn claim(&self) -> &AtomicBool;

    fn is_with_courier(&self) -> bool {
        self.claim().load(Ordering::Acquire)
    }
}

/// A thread that runs errands. It sleeps when it has had none for a while.
pub(in crate::net) struct SocketWorker {
    /// Nothing tells it to stop.
    errands: mpsc::Sender<Option<Arc<dyn IoTask>>>,
    is_out: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

/// Gives `errand` to a courier that has none. Returns whether there was one.
pub(in crate::net) fn dispatch(couriers: &[SocketWorker], errand: &Arc<impl IoTask>) -> bool {
    let is_free = |courier: &&SocketWorker| !courier.is_out.load(Ordering::Relaxed);
    couriers.iter().find(is_free).is_some_and(|courier| {
        courier.is_out.store(true, Ordering::Relaxed);
        errand.claim().store(true, Ordering::Relaxed);
        courier.errands.send(Some(errand.clone())).is_ok()
    })
}

impl SocketWorker {
    pub(in crate::net) fn start() -> Result<Self, Error> {
        let (errands, list) = mpsc::channel::<Option<Arc<dyn IoTask>>>();
        let next = move || {
            let start = Instant::now();
            while start.elapsed() < SPIN {
                match list.try_recv() {
                    Ok(errand) => return errand,
                    Err(_) => std::thread::yield_now(),
                }
            }
            list.recv().ok().flatten()
        };
        let is_out = Arc::new(AtomicBool::new(false));
        let own = is_out.clone();
        let serve = move || {
            while let Some(errand) = next() {
                errand.run();
                own.store(false, Ordering::Relaxed);
                errand.claim().store(false, Ordering::Release);
            }
        };
        let thread = Some(spawn("courier", serve)?);
        Ok(Self {
            errands,
            is_out,
            thread,
        })
    }
}

impl Drop for SocketWorker {
    fn drop(&mut self) {
        let _ = self.errands.send(None);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
