//! Busy waiting that stops where it would take a core from the program.
//!
//! A thread that yields to one that spins, as a stream's synchronisation does, waits for a whole
//! time slice. A thread that sleeps is run as soon as it wakes.

use std::time::{Duration, Instant};

use crate::timeouts::{FIRST_LOST_CORE_PAUSE, LOST_CORE, LOST_CORE_PAUSE, YIELD_INTERVAL};

/// For a thread that calls wait for. Each of its sleeps would otherwise last 50 microseconds longer.
pub fn reduce_timer_slack() {
    let _ = nix::sys::prctl::set_timerslack(1000);
}

/// Tells one thread whether it has a core to itself.
pub struct Spinner {
    /// When the thread may spin again.
    resume: Instant,
    /// How long before that it had to stop.
    pause: Duration,
    last_yield: Instant,
}

impl Spinner {
    pub fn new() -> Self {
        Self {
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
            self.pause = match start < self.resume + self.pause {
                true => LOST_CORE_PAUSE.min(4 * self.pause),
                false => FIRST_LOST_CORE_PAUSE,
            };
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
}
