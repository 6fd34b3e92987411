//! The thread that compiles specialised kernels while calls go on.
//!
//! NVRTC destroys its globals when the process exits, so an exit first waits for the kernel in hand.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, Once};

use oxccl_transports::{lock, spawn};

use super::Compiler;

type Job = Box<dyn FnOnce() + Send>;

struct Queue {
    jobs: VecDeque<Job>,
    has_thread: bool,
    is_exiting: bool,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue {
    jobs: VecDeque::new(),
    has_thread: false,
    is_exiting: false,
});
/// Held while a job runs.
static WORKING: Mutex<()> = Mutex::new(());
/// The process that has the thread. A forked child has only copies of the locks.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Must precede the first job. It takes some milliseconds, which no call should spend.
pub(super) fn prepare(compiler: &Compiler, sm: u32) {
    // Exit handlers run last to first, and NVRTC registers its own when it first compiles.
    static FIRST_USE: Once = Once::new();
    FIRST_USE.call_once(|| {
        compiler.warm_up(sm);
        OWNER.store(std::process::id(), Ordering::Relaxed);
        // SAFETY: the C library runs the handler before it unloads the code that holds it.
        unsafe { nix::libc::atexit(finish_job) };
    });
}

/// Runs `job` after those before it.
pub(super) fn submit(job: Job) {
    let mut queue = lock(&QUEUE);
    queue.jobs.push_back(job);
    // If no thread can start, the jobs wait for the next attempt.
    queue.has_thread = queue.has_thread || spawn("compiler", work).is_ok();
}

fn work() {
    loop {
        let _working = lock(&WORKING);
        let mut queue = lock(&QUEUE);
        let job = queue.jobs.pop_front().filter(|_| !queue.is_exiting);
        queue.has_thread = job.is_some();
        drop(queue);
        let Some(job) = job else { return };
        job();
    }
}

extern "C" fn finish_job() {
    if OWNER.load(Ordering::Relaxed) == std::process::id() {
        lock(&QUEUE).is_exiting = true;
        drop(lock(&WORKING));
    }
}
