//! Threads that take over the proxy's long reads and writes.
//!
//! TCP's cost is the system's work within each call, so more threads carry more.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::time::Instant;

use crate::net::tcp::Connection;
use crate::spinner::Spinner;
use crate::timeouts::BRIEF_SPIN;
use crate::{Error, Joined, lock};

/// The proxy moves fewer bytes than this sooner than it could hand them to a worker.
pub const WORKER_BYTES: usize = 32 << 10;

/// The sending or the receiving half of a link.
pub trait IoTask: Send + 'static {
    /// Moves what it can, for a bounded time.
    fn run(&mut self, connection: &Connection);
}

/// A task that a worker may have. A worker holds a clone for just so long.
pub type Locked<T> = Arc<Mutex<T>>;
type QueuedTask = (Locked<dyn IoTask>, Arc<Connection>);

/// The task, unless a worker has it.
pub fn if_idle<T>(task: &Locked<T>) -> Option<MutexGuard<'_, T>> {
    (Arc::strong_count(task) == 1).then(|| lock(task))
}

/// A thread that runs [`IoTask`]s. It sleeps when it has had none for a while.
pub struct SocketWorker {
    /// Closing it ends the thread.
    tasks: mpsc::Sender<QueuedTask>,
    is_busy: Arc<AtomicBool>,
    _thread: Joined,
}

/// Gives `task` to an idle worker. Returns whether there was one.
pub fn dispatch(
    workers: &[SocketWorker],
    task: &Locked<impl IoTask>,
    connection: &Arc<Connection>,
) -> bool {
    let is_idle = |worker: &&SocketWorker| !worker.is_busy.load(Ordering::Relaxed);
    workers.iter().find(is_idle).is_some_and(|worker| {
        worker.is_busy.store(true, Ordering::Relaxed);
        let queued: QueuedTask = (task.clone(), connection.clone());
        worker.tasks.send(queued).is_ok()
    })
}

impl SocketWorker {
    pub fn start() -> Result<Self, Error> {
        let (tasks, queue) = mpsc::channel::<QueuedTask>();
        let mut spinner = Spinner::new();
        let mut next = move || {
            let start = Instant::now();
            while start.elapsed() < BRIEF_SPIN && spinner.may_spin(start) {
                match queue.try_recv() {
                    Err(mpsc::TryRecvError::Empty) => spinner.yield_now(),
                    queued => return queued.ok(),
                }
            }
            queue.recv().ok()
        };
        let is_busy = Arc::new(AtomicBool::new(false));
        let own = is_busy.clone();
        let serve = move || {
            while let Some((task, connection)) = next() {
                lock(&task).run(&connection);
                own.store(false, Ordering::Relaxed);
            }
        };
        Ok(Self {
            tasks,
            is_busy,
            _thread: Joined::spawn("socket", serve)?,
        })
    }
}
