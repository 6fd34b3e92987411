//! Threads that take over the proxy's long reads and writes.
//!
//! Most of TCP's cost is the copy within each system call, so more threads carry more.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::thread::JoinHandle;
use std::time::Instant;

use crate::net::tcp::Connection;
use crate::timeouts::PROXY_SPIN;
use crate::{Error, lock, spawn};

/// The proxy moves fewer bytes than this sooner than it could hand them to a worker.
pub const WORKER_BYTES: usize = 32 << 10;

/// The sending or the receiving half of a link.
pub trait IoTask: Send + 'static {
    /// Moves what it can, for a bounded time.
    fn run(&mut self, connection: &Connection);
}

/// A task that a worker may have. A worker holds a clone for just so long.
pub type Shared<T> = Arc<Mutex<T>>;
type Job = (Shared<dyn IoTask>, Arc<Connection>);

/// The task, unless a worker has it.
pub fn if_idle<T>(task: &Shared<T>) -> Option<MutexGuard<'_, T>> {
    (Arc::strong_count(task) == 1).then(|| lock(task))
}

/// A thread that runs [`IoTask`]s. It sleeps when it has had none for a while.
pub struct SocketWorker {
    /// Sending `None` stops the thread.
    jobs: mpsc::Sender<Option<Job>>,
    is_busy: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

/// Gives `task` to an idle worker. Returns whether there was one.
pub fn dispatch(
    workers: &[SocketWorker],
    task: &Shared<impl IoTask>,
    connection: &Arc<Connection>,
) -> bool {
    let is_idle = |worker: &&SocketWorker| !worker.is_busy.load(Ordering::Relaxed);
    workers.iter().find(is_idle).is_some_and(|worker| {
        worker.is_busy.store(true, Ordering::Relaxed);
        let job: Job = (task.clone(), connection.clone());
        worker.jobs.send(Some(job)).is_ok()
    })
}

impl SocketWorker {
    pub fn start() -> Result<Self, Error> {
        let (jobs, queue) = mpsc::channel::<Option<Job>>();
        let next = move || {
            let start = Instant::now();
            while start.elapsed() < PROXY_SPIN {
                match queue.try_recv() {
                    Ok(job) => return job,
                    Err(_) => std::thread::yield_now(),
                }
            }
            queue.recv().ok().flatten()
        };
        let is_busy = Arc::new(AtomicBool::new(false));
        let own = is_busy.clone();
        let serve = move || {
            while let Some((task, connection)) = next() {
                lock(&task).run(&connection);
                own.store(false, Ordering::Relaxed);
            }
        };
        let thread = Some(spawn("socket", serve)?);
        Ok(Self {
            jobs,
            is_busy,
            thread,
        })
    }
}

impl Drop for SocketWorker {
    fn drop(&mut self) {
        let _ = self.jobs.send(None);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
