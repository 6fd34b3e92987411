//! Threads that work side by side, and stop waiting for each other when one fails.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use anyhow::{Context, Error, Result, anyhow, ensure};

/// A barrier that polls, so that the threads leave it at the same moment.
pub struct Barrier {
    threads: usize,
    arrivals: AtomicUsize,
    first_failure: OnceLock<Error>,
}

impl Barrier {
    pub fn wait(&self) -> Result<()> {
        let earlier = self.arrivals.fetch_add(1, Ordering::AcqRel);
        let all = (earlier + 1).next_multiple_of(self.threads);
        while self.arrivals.load(Ordering::Acquire) < all {
            ensure!(self.first_failure.get().is_none(), "a thread has failed");
            thread::yield_now();
        }
        Ok(())
    }

    fn note<T>(&self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.first_failure.set(error)).ok()
    }
}

/// Gives each item a thread, the first the caller's. Returns all results, or the earliest failure.
pub fn for_each<T: Send, R: Send>(
    items: Vec<T>,
    work: impl Fn(usize, T, &Barrier) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let barrier = Barrier {
        threads: items.len(),
        arrivals: AtomicUsize::new(0),
        first_failure: OnceLock::new(),
    };
    let run = &|(index, item)| barrier.note(work(index, item, &barrier));
    let results = thread::scope(|scope| {
        let mut items = items.into_iter().enumerate();
        let first = items.next();
        let start = |item| {
            let started = thread::Builder::new().spawn_scoped(scope, move || run(item));
            barrier.note(started.context("cannot start a thread"))
        };
        let others: Vec<_> = items.map_while(start).collect();
        let mut results = Vec::from_iter(first.and_then(run));
        for other in others {
            let ended = other.join().map_err(|_| anyhow!("a thread has panicked"));
            results.extend(barrier.note(ended).flatten());
        }
        results
    });
    barrier.first_failure.into_inner().map_or(Ok(results), Err)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_thread_leaves_the_barrier_before_all_have_come() {
        let done = AtomicUsize::new(0);
        let results = for_each(vec![10, 20, 30], |index, item, barrier| {
            for round in 1..=20 {
                done.fetch_add(1, Ordering::Relaxed);
                barrier.wait()?;
                ensure!(done.load(Ordering::Relaxed) >= 3 * round);
            }
            Ok(index + item)
        });
        assert_eq!(results.unwrap(), [10, 21, 32]);
    }

    #[test]
    fn a_failure_frees_the_others_and_is_the_one_reported() {
        let outcome = for_each(vec![(); 3], |index, (), barrier| {
            ensure!(index != 1, "the cause");
            barrier.wait()
        });
        assert_eq!(outcome.unwrap_err().to_string(), "the cause");
    }
}
