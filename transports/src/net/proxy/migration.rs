//! Moves a spinning thread from a shared core to an idle one.
//!
//! On a machine that is nearly full, Linux wakes a thread without looking for an idle core, and takes
//! tens of milliseconds to part two that spin. It does start a new thread on the idlest core. So a
//! new thread finds the core. It is never joined, since its start can wait for the dynamic loader.

use std::ops::Range;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::sys::resource::{UsageWho, getrusage};
use nix::time::ClockId;
use nix::unistd::Pid;

use crate::spawn;
use crate::timeouts::{CORE_SEARCH_PAUSE, IDLE_CORE_TEST, SHARING_WINDOW, TIME_SLICE};

const THIS_THREAD: Pid = Pid::from_raw(0);

/// What the calling thread has had of its core so far.
#[derive(Clone, Copy)]
struct Usage {
    at: Instant,
    running: Duration,
    preemptions: i64,
}

impl Usage {
    fn read(at: Instant) -> nix::Result<Self> {
        Ok(Self {
            at,
            running: ClockId::CLOCK_THREAD_CPUTIME_ID.now()?.into(),
            preemptions: getrusage(UsageWho::RUSAGE_THREAD)?.involuntary_context_switches(),
        })
    }

    /// Whether other threads have taken a quarter of the time since `start`. Time lost without a
    /// preemption went to a hypervisor or a system call.
    fn has_shared_since(self, start: Self) -> bool {
        let running = self.running.saturating_sub(start.running);
        self.preemptions > start.preemptions && 4 * running < 3 * (self.at - start.at)
    }
}

/// Belongs to the thread that it moves.
pub struct Migration {
    /// When the thread began to spin, or was last judged.
    start: Option<Usage>,
    last_shared: Instant,
    next_search: Instant,
    /// The pause after a search. It grows while the core stays shared, since there may be no idle one.
    pause: Duration,
    /// Where a search that is under way will answer.
    search: Option<Receiver<usize>>,
}

impl Migration {
    pub fn new() -> Self {
        Self {
            start: None,
            last_shared: Instant::now(),
            next_search: Instant::now(),
            pause: Duration::ZERO,
            search: None,
        }
    }

    /// To be called in each round of the thread, which says whether it `will_sleep`. If anything
    /// fails, the thread only stays where it is.
    pub fn note_round(&mut self, now: Instant, will_sleep: bool) {
        match self.search.as_ref().map(Receiver::try_recv) {
            Some(Ok(core)) => (_, self.start) = (move_to(core), None),
            Some(Err(TryRecvError::Disconnected)) => self.search = None,
            _ => {}
        }
        let ended = self.start.take_if(|it| now - it.at >= SHARING_WINDOW);
        if self.start.is_none() && (ended.is_some() || !will_sleep) {
            self.start = Usage::read(now).ok();
        }
        if let Some(start) = ended
            && self.start.is_some_and(|it| it.has_shared_since(start))
            && self.is_search_due(start.at..now)
            && self.search.is_none()
        {
            let (answer, search) = mpsc::channel();
            self.search = Some(search);
            let _ = spawn("core search", move || {
                _ = idle_core().map(|it| answer.send(it))
            });
        }
        self.start.take_if(|_| will_sleep);
    }

    /// Notes a window in which the core was `shared`. For a time slice after one, it can seem not to be.
    fn is_search_due(&mut self, shared: Range<Instant>) -> bool {
        if shared.start > self.last_shared + TIME_SLICE {
            (self.pause, self.next_search) = (Duration::ZERO, shared.end);
        }
        self.last_shared = shared.end;
        let is_due = shared.end >= self.next_search;
        if is_due {
            self.pause = (2 * self.pause).clamp(SHARING_WINDOW, CORE_SEARCH_PAUSE);
            self.next_search = shared.end + self.pause;
        }
        is_due
    }
}

/// The core of a new thread, unless another thread wants it.
fn idle_core() -> Option<usize> {
    let start = Instant::now();
    while start.elapsed() < IDLE_CORE_TEST {
        std::thread::yield_now();
    }
    let usage = Usage::read(start).ok()?;
    sched_getcpu().ok().filter(|_| usage.preemptions == 0)
}

/// Moves the thread, and leaves it free to run on the same cores as before.
fn move_to(core: usize) -> nix::Result<()> {
    sched_setaffinity(THIS_THREAD, &pin_to(core)?)
}

/// Pins the thread to `core` if that is within its affinity, which it returns.
fn pin_to(core: usize) -> nix::Result<CpuSet> {
    let (allowed, mut target) = (sched_getaffinity(THIS_THREAD)?, CpuSet::new());
    if allowed.is_set(core)? {
        target.set(core)?;
        sched_setaffinity(THIS_THREAD, &target)?;
    }
    Ok(allowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_core_is_shared_only_if_other_threads_take_much_of_it() {
        let start = Usage::read(Instant::now()).unwrap();
        let is_shared = |percent: u32, preemptions: i64| {
            let end = Usage {
                at: start.at + SHARING_WINDOW,
                running: start.running + SHARING_WINDOW * percent / 100,
                preemptions: start.preemptions + preemptions,
            };
            end.has_shared_since(start)
        };
        assert!(is_shared(50, 40) && is_shared(0, 1));
        assert!(!is_shared(95, 3) && !is_shared(50, 0));
    }

    #[test]
    fn time_asleep_is_not_taken_for_sharing() {
        for has_slept in [false, true] {
            let (mut migration, now) = (Migration::new(), Instant::now());
            migration.note_round(now, false);
            migration.start.as_mut().unwrap().preemptions -= 1;
            migration.note_round(now, has_slept);
            migration.note_round(now + Duration::from_secs(60), true);
            assert_eq!(migration.search.is_some(), !has_slept);
        }
    }

    #[test]
    fn searches_grow_rare_until_the_core_has_been_free_for_a_time_slice() {
        let (mut migration, start) = (Migration::new(), Instant::now());
        let at = |window: u32| start + window * SHARING_WINDOW;
        let shared = (0..200).step_by(4).chain([220, 221]);
        let searches = shared.filter(|&it| migration.is_search_due(at(it)..at(it + 1)));
        let expected = [0, 4, 8, 12, 20, 36, 68, 132, 196, 220, 221];
        assert_eq!(Vec::from_iter(searches), expected);
    }

    #[test]
    fn a_thread_moves_only_within_its_affinity_and_keeps_that() {
        let allowed = sched_getaffinity(THIS_THREAD).unwrap();
        for core in (0..CpuSet::count()).filter(|&it| allowed.is_set(it).unwrap()) {
            move_to(core).unwrap();
            assert_eq!(pin_to(core), Ok(allowed));
            pin_to(core ^ 1).unwrap();
            assert_eq!(sched_getcpu(), Ok(core));
            sched_setaffinity(THIS_THREAD, &allowed).unwrap();
        }
    }
}
