//! Busy waiting that stops where it would take a core from the program.
//!
//! A thread that yields to one that spins, as a stream's synchronisation does, waits for a whole
//! time slice. A thread that sleeps is run as soon as it wakes.

use std::time::{Duration, Instant};

use crate::timeouts::{
    FIRST_LOST_CORE_PAUSE, LOST_CORE, LOST_CORE_PAUSE, TIME_SLICE, YIELD_INTERVAL,
};

/// For a thread that calls wait for. Each of its sleeps would otherwise last 50 microseconds longer.
pub fn reduce_timer_slack() {
    let _ = nix::sys::prctl::set_timerslack(1000);
}

/// Spins in a way that leaves the physical core to its other hardware thread.
pub fn pause_for(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {
        (0..8).for_each(|_| std::hint::spin_loop());
    }
}

/// Tells one thread whether it has a core to itself.
pub struct Spinner {
    /// When the thread may spin again.
    resume: Instant,
    /// How long before that it had to stop.
    pause: Duration,
    last_yield: Instant,
    /// Since when the core has been shared, and for how long the thread spins on all the same.
    shared_since: Instant,
    patience: Duration,
}

impl Spinner {
    pub fn new() -> Self {
        Self::with_patience(Duration::ZERO)
    }

    /// For a thread that has a core somewhere. It is moved there only while it spins.
    pub fn with_patience(patience: Duration) -> Self {
        Self {
            shared_since: Instant::now(),
            patience,
            resume: Instant::now(),
            pause: Duration::ZERO,
            last_yield: Instant::now(),
        }
    }

    pub fn may_spin(&self, now: Instant) -> bool {
        now >= self.resume
    }

    /// Lets other threads run now and then, and notes whether one keeps the core.
    pub fn yield_now(&mut self) {
        let start = Instant::now();
        if start - self.last_yield > YIELD_INTERVAL {
            std::thread::yield_now();
            self.last_yield = Instant::now();
            self.note_yield(start, self.last_yield);
        }
    }

    /// One slow yield may be chance. Each that soon follows another lengthens the pause.
    fn note_yield(&mut self, start: Instant, end: Instant) {
        if end - start > LOST_CORE {
            let soon = if self.pause.is_zero() {
                TIME_SLICE
            } else {
                self.pause
            };
            if start >= self.resume + soon {
                (self.shared_since, self.pause) = (start, Duration::ZERO);
            }
            if end - self.shared_since >= self.patience {
                self.pause = (4 * self.pause).clamp(FIRST_LOST_CORE_PAUSE, LOST_CORE_PAUSE);
            }
            self.resume = end + self.pause;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_grows_while_the_core_stays_shared() {
        let mut spinner = Spinner::new();
        let mut pause_after = |free_for: Duration, lost_for: Duration| {
            let start = spinner.resume + free_for;
            spinner.note_yield(start, start + lost_for);
            spinner.resume.saturating_duration_since(start + lost_for)
        };
        let (none, slice) = (Duration::ZERO, 6 * LOST_CORE);
        assert_eq!(pause_after(none, LOST_CORE / 2), none);
        let pauses = [(); 8].map(|()| pause_after(none, slice));
        assert_eq!(pauses[..2], [1, 4].map(|it| it * FIRST_LOST_CORE_PAUSE));
        assert_eq!(pauses[7], LOST_CORE_PAUSE);
        let much_later = 2 * LOST_CORE_PAUSE;
        assert_eq!(pause_after(much_later, slice), FIRST_LOST_CORE_PAUSE);
    }

    #[test]
    fn a_patient_thread_pauses_only_once_the_sharing_has_lasted() {
        let slice = TIME_SLICE / 2;
        let mut spinner = Spinner::with_patience(5 * slice);
        let pauses = [4, 1, 4, 1, 1, 0].map(|free_slices| {
            let start = spinner.resume + free_slices * slice;
            spinner.note_yield(start, start + slice);
            spinner.pause
        });
        assert_eq!(
            pauses,
            [0, 0, 0, 0, 1, 4].map(|it| it * FIRST_LOST_CORE_PAUSE)
        );
    }
}
