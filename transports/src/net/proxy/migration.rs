//! Moves a spinning thread from a shared core to an idle one.
//!
//! On a machine that is nearly full, Linux wakes a thread without looking for an idle core, and takes
//! tens of milliseconds to part two that spin. It does start a new thread on the idlest core. So a
//! new thread finds the core, and moves the spinning one there.

use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::sys::resource::{UsageWho, getrusage};
use nix::time::ClockId;
use nix::unistd::{Pid, gettid};

use crate::Joined;
use crate::timeouts::{CORE_SEARCH_PAUSE, IDLE_CORE_TEST, SHARING_WINDOW};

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
    /// The pause after a search. It grows while the core stays shared, since there may be no idle one.
    pause: Duration,
    /// The latest search, and when it began.
    search: Option<(Joined, Instant)>,
}

impl Migration {
    pub fn new() -> Self {
        Self {
            start: None,
            pause: SHARING_WINDOW,
            search: None,
        }
    }

    /// To be called in each round of the thread, which says whether it `will_sleep`.
    pub fn note_round(&mut self, now: Instant, will_sleep: bool) {
        if let Some(start) = self.start.take_if(|it| now - it.at >= SHARING_WINDOW) {
            match Usage::read(now).is_ok_and(|it| it.has_shared_since(start)) {
                true => self.search(now),
                false => self.pause = SHARING_WINDOW,
            }
        }
        self.start = match will_sleep {
            true => None,
            false => self.start.or_else(|| Usage::read(now).ok()),
        };
    }

    /// Waits for nothing. If the search fails, the thread only stays where it is.
    fn search(&mut self, now: Instant) {
        if let Some((latest, began)) = &self.search
            && (now - *began < self.pause || !latest.is_finished())
        {
            return;
        }
        self.pause = CORE_SEARCH_PAUSE.min(2 * self.pause);
        let thread = gettid();
        let search = move || {
            if let Some(core) = idle_core() {
                let _ = move_to(thread, core);
            }
        };
        self.search = Joined::spawn("migration", search).ok().zip(Some(now));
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

/// Leaves `thread` free to run on the same cores as before.
fn move_to(thread: Pid, core: usize) -> nix::Result<()> {
    let (allowed, mut target) = (sched_getaffinity(thread)?, CpuSet::new());
    target.set(core)?;
    sched_setaffinity(thread, &target)?;
    sched_setaffinity(thread, &allowed)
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
    fn searches_grow_rare_while_the_core_stays_shared() {
        let (mut migration, start) = (Migration::new(), Instant::now());
        let searches = (0..200).filter(|&window| {
            let now = start + window * SHARING_WINDOW;
            migration.search(now);
            let (search, began) = migration.search.as_ref().unwrap();
            while !search.is_finished() {
                std::thread::yield_now();
            }
            *began == now
        });
        assert_eq!(Vec::from_iter(searches), [0, 2, 6, 14, 30, 62, 126, 190]);
    }

    #[test]
    fn a_moved_thread_keeps_its_affinity() {
        let allowed = sched_getaffinity(gettid()).unwrap();
        move_to(gettid(), sched_getcpu().unwrap()).unwrap();
        assert_eq!(sched_getaffinity(gettid()).unwrap(), allowed);
    }
}
