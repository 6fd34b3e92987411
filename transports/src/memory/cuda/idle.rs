//! Work that needs this process's calls to have ended: loading kernels, freeing and unmapping.
//!
//! Those driver calls wait for every running kernel, and hold up all launches meanwhile. If a kernel
//! is waiting for a peer that needs one of those launches, neither ends. So they run only while no
//! call is pending, and are deferred otherwise. Deferred work runs at a time that the program cannot
//! foresee, so it also waits until no other library has a kernel on the GPU.

use std::cell::Cell;
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, TryLockError, Weak};
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, sys};

use super::driver::{Event, SetUp};
use crate::timeouts::{BUSY_GPU_PAUSE, IDLE_WORK_PAUSE};
use crate::{Error, lock, spawn};

/// Launches hold this lock for reading, and idle work for writing.
static LAUNCHES: RwLock<()> = RwLock::new(());
/// The event of each rank, also of a dropped one whose last call is still pending.
static LATEST_CALLS: Mutex<Vec<Arc<Event>>> = Mutex::new(Vec::new());
/// Since when idle work has been running, and whether it has been reported as stuck.
static RUNNING: Mutex<Option<(Instant, bool)>> = Mutex::new(None);
static PROBES: Mutex<Vec<(Weak<CudaContext>, IdleTest)>> = Mutex::new(Vec::new());
static DEFERRED: Mutex<Deferred> = Mutex::new(Deferred {
    actions: Vec::new(),
    has_thread: false,
});

thread_local! {
    static IS_IN_IDLE_WORK: Cell<bool> = const { Cell::new(false) };
}

type Action = Box<dyn FnOnce() + Send>;
/// Says whether the current context's GPU runs no kernel at all.
pub type IdleTest = Arc<dyn Fn() -> bool + Send + Sync>;

struct Deferred {
    actions: Vec<Action>,
    has_thread: bool,
}

/// An event that a rank records after each call, in graphs too. Idle work waits for it.
pub struct LatestCall(Arc<Event>);

impl LatestCall {
    /// The event of a rank that has made no call yet.
    pub fn new(context: &Arc<CudaContext>) -> Result<Self, Error> {
        let event = Arc::new(Event::new(context)?);
        lock(&LATEST_CALLS).push(event.clone());
        Ok(Self(event))
    }

    /// The driver's handle.
    pub fn event(&self) -> sys::CUevent {
        self.0.handle()
    }

    /// Whether the call has yet to end.
    pub fn is_pending(&self) -> bool {
        self.0.is_pending()
    }

    /// Waits for the call to end.
    pub fn wait(&self) -> Result<(), Error> {
        self.0.wait()
    }
}

impl Drop for LatestCall {
    fn drop(&mut self) {
        lock(&LATEST_CALLS).retain(|event| !Arc::ptr_eq(event, &self.0) || event.is_pending());
    }
}

/// Holds off idle work. Keep the guard from before a launch until its [`LatestCall`] is recorded.
pub fn launching() -> RwLockReadGuard<'static, ()> {
    LAUNCHES.read().unwrap_or_else(PoisonError::into_inner)
}

/// Whether any rank of this process has a call that has yet to end.
pub fn is_any_call_pending() -> bool {
    let mut events = lock(&LATEST_CALLS);
    let is_pending = events.iter().any(|event| event.is_pending());
    events.retain(|event| is_pending || Arc::strong_count(event) > 1);
    is_pending
}

/// Does `work` if no call is pending, and holds off launches meanwhile.
///
/// The program launches graphs unseen, so long work should ask again before each driver call.
pub fn if_idle<T>(work: impl FnOnce() -> T) -> Option<T> {
    // Idle work takes turns, so that only a launch makes `try_write` fail.
    static TURN: Mutex<()> = Mutex::new(());
    if IS_IN_IDLE_WORK.get() {
        return (!is_any_call_pending()).then(work);
    }
    let _turn = lock(&TURN);
    let _launches = match LAUNCHES.try_write() {
        Err(TryLockError::WouldBlock) => return None,
        guard => guard,
    };
    (!is_any_call_pending()).then(|| {
        IS_IN_IDLE_WORK.set(true);
        *lock(&RUNNING) = Some((Instant::now(), false));
        let result = work();
        *lock(&RUNNING) = None;
        IS_IN_IDLE_WORK.set(false);
        result
    })
}

/// Says once if idle work has been running for `limit`. It then waits for something that no probe sees.
pub fn take_stuck(limit: Duration) -> bool {
    let mut running = lock(&RUNNING);
    let stuck = running.as_mut().filter(|it| it.0.elapsed() >= limit);
    stuck.is_some_and(|(_, is_reported)| !std::mem::replace(is_reported, true))
}

/// Does `work` now if no call is pending, and otherwise [`defer`]s it.
pub fn when_idle(work: impl FnOnce() + Send + 'static) {
    if let Some(work) = unless_done(work) {
        defer(work);
    }
}

fn unless_done<F: FnOnce()>(work: F) -> Option<F> {
    let mut work = Some(work);
    if_idle(|| work.take().map(|work| work()));
    work
}

/// Does `work` on another thread, when no call is pending and no other kernel runs.
pub fn defer(work: impl FnOnce() + Send + 'static) {
    let mut deferred = lock(&DEFERRED);
    deferred.actions.push(Box::new(work));
    // If no thread can start, the actions wait for the next attempt.
    deferred.has_thread = deferred.has_thread || spawn("idle work", run_deferred).is_ok();
}

/// Makes deferred work wait until `probe`, which runs in `context`, finds no kernel on its GPU.
pub fn watch(context: &Arc<CudaContext>, probe: IdleTest) {
    let mut probes = lock(&PROBES);
    probes.retain(|(other, _)| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(context));
    probes.push((Arc::downgrade(context), probe));
}

/// Whether a probe finds no kernel at all on the GPU of `context`.
pub fn is_gpu_idle(context: &Arc<CudaContext>) -> bool {
    let is_own = |it: &&(Weak<_>, IdleTest)| it.0.as_ptr() == Arc::as_ptr(context);
    let probe = lock(&PROBES).iter().find(is_own).map(|it| it.1.clone());
    (probe.zip(SetUp::enter(context).ok())).is_none_or(|(probe, _set_up)| probe())
}

fn are_gpus_idle() -> bool {
    let mut contexts: Vec<_> = lock(&PROBES)
        .iter()
        .filter_map(|it| it.0.upgrade())
        .collect();
    contexts.sort_by_key(|context| context.cu_ctx());
    contexts.dedup_by_key(|context| context.cu_ctx());
    contexts.iter().all(is_gpu_idle)
}

fn run_deferred() {
    let mut pause = IDLE_WORK_PAUSE;
    loop {
        std::thread::sleep(pause);
        if is_any_call_pending() {
            continue;
        }
        if !are_gpus_idle() {
            pause = BUSY_GPU_PAUSE.min(2 * pause);
            continue;
        }
        // Actions may add actions, and the program may launch a kernel while they run.
        let (actions, start) = (std::mem::take(&mut lock(&DEFERRED).actions), Instant::now());
        let attempt = |action| match start.elapsed() < IDLE_WORK_PAUSE {
            true => unless_done(action),
            false => Some(action),
        };
        let left: Vec<_> = actions.into_iter().filter_map(attempt).collect();
        let mut deferred = lock(&DEFERRED);
        deferred.actions.splice(..0, left);
        if deferred.actions.is_empty() {
            deferred.has_thread = false;
            return;
        }
        pause = IDLE_WORK_PAUSE;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn work_is_deferred_during_a_launch_and_then_runs_with_what_it_defers() {
        let (done, results) = mpsc::channel();
        let launch = launching();
        assert_eq!(if_idle(|| ()), None);
        when_idle(move || {
            done.send(1).unwrap();
            defer(move || done.send(2).unwrap());
        });
        assert!(results.recv_timeout(10 * IDLE_WORK_PAUSE).is_err());
        drop(launch);
        assert_eq!(results.iter().collect::<Vec<_>>(), [1, 2]);
        let limits = [Duration::MAX, Duration::ZERO, Duration::ZERO];
        assert_eq!(
            if_idle(|| limits.map(take_stuck)),
            Some([false, true, false])
        );
        assert!(!take_stuck(Duration::ZERO));
    }
}
