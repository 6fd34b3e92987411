//! The thread that compiles specialised kernels while calls go on.
//!
//! NVRTC destroys its globals when the process exits, so an exit first waits for the kernel in hand.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, Once};

use oxccl_transports::{lock, spawn};

use super::Compiler;

type Compilation = Box<dyn FnOnce() + Send>;

struct Queue {
    compilations: VecDeque<Compilation>,
    has_thread: bool,
    is_exiting: bool,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue {
    compilations: VecDeque::new(),
    has_thread: false,
    is_exiting: false,
});
/// Held while a compilation runs.
static WORKING: Mutex<()> = Mutex::new(());
/// The process that has the thread. A forked child has only copies of the locks.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Must precede the first compilation. It takes some milliseconds, which no call should spend.
pub(super) fn prepare(compiler: &Compiler, sm: u32) {
    // Exit handlers run last to first, and NVRTC registers its own when it first compiles.
    static FIRST_USE: Once = Once::new();
    FIRST_USE.call_once(|| {
        compiler.warm_up(sm);
        OWNER.store(std::process::id(), Ordering::Relaxed);
        // SAFETY: the C library runs the handler before it unloads the code that holds it.
        unsafe { nix::libc::atexit(finish_compilation) };
    });
}

/// Runs `compilation` after those before it.
pub(super) fn submit(compilation: Compilation) {
    let mut queue = lock(&QUEUE);
    queue.compilations.push_back(compilation);
    // If no thread can start, the compilations wait for the next attempt.
    queue.has_thread = queue.has_thread || spawn("compiler", work).is_ok();
}

fn work() {
    loop {
        let _working = lock(&WORKING);
        let mut queue = lock(&QUEUE);
        let compilation = queue.compilations.pop_front().filter(|_| !queue.is_exiting);
        queue.has_thread = compilation.is_some();
        drop(queue);
        let Some(compilation) = compilation else {
            return;
        };
        compilation();
    }
}

extern "C" fn finish_compilation() {
    if OWNER.load(Ordering::Relaxed) == std::process::id() {
        lock(&QUEUE).is_exiting = true;
        drop(lock(&WORKING));
    }
}
