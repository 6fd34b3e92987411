//! Iterations of one call that are ready to run, and how a thread times its ranks' part of them.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::case::Case;
use super::implementation::traits::{Arguments, Driver};
use super::machine::{Events, Graphs, Machine};
use super::measurement::{Sample, slowest};

pub struct Batch {
    pub case: Case,
    pub iterations: usize,
    pub calls_per_iteration: usize,
    /// Each local rank's arguments to the first call.
    pub call: Vec<Arguments>,
    /// How many different places in the allocations the calls cycle through.
    pub places: usize,
    /// The mode of `-z`.
    pub blocking: usize,
    pub graphs: Option<Graphs>,
    /// For `-I`. Without `events` the host's clock times each iteration, which needs `blocking`.
    pub times_iterations: bool,
    pub events: Option<Events>,
}

impl Batch {
    /// Enqueues one iteration on the local `ranks`, which are those of `driver`.
    pub fn enqueue(
        &self,
        iteration: usize,
        ranks: Range<usize>,
        driver: &mut dyn Driver,
    ) -> Result<()> {
        let (bytes, count) = (self.case.bytes(), self.calls_per_iteration);
        let mut calls = Vec::with_capacity(count * ranks.len());
        for call in iteration * count..(iteration + 1) * count {
            let shift = (call % self.places * bytes) as u64;
            calls.extend(self.call[ranks.clone()].iter().map(|first| Arguments {
                input: first.input + shift,
                output: first.output + shift,
                ..*first
            }));
        }
        // SAFETY: every place lies inside the allocations, which the harness touches only after a wait.
        unsafe { driver.enqueue(&self.case, &calls) }
    }

    /// Runs the batch on `ranks`, its graphs `replays` times. `synchronize` waits for all other
    /// threads, and is not timed. With `-I`, it also gives each iteration's microseconds for a call.
    pub fn time(
        &self,
        machine: &Machine,
        (ranks, driver): (Range<usize>, &mut dyn Driver),
        replays: usize,
        synchronize: impl Fn() -> Result<()>,
    ) -> Result<(Sample, Vec<f64>)> {
        let events = self.events.as_ref();
        let (mut earlier, mut times) = (Duration::ZERO, Vec::new());
        synchronize()?;
        let mut start = Instant::now();
        let iterations = match &self.graphs {
            Some(graphs) => {
                (0..replays).try_for_each(|_| graphs.launch(ranks.clone()))?;
                replays * self.iterations
            }
            None => {
                for iteration in 0..self.iterations {
                    if iteration > 0 && matches!(self.blocking, 1 | 3) {
                        earlier += start.elapsed();
                        synchronize()?;
                        start = Instant::now();
                    }
                    let began = (self.times_iterations && events.is_none()).then(Instant::now);
                    let mut enqueue = || self.enqueue(iteration, ranks.clone(), driver);
                    match events {
                        Some(events) => events.around(iteration, ranks.clone(), enqueue),
                        None => enqueue(),
                    }?;
                    if self.blocking > 0 {
                        machine.wait(ranks.clone(), || driver.status())?;
                    }
                    times.extend(began.map(|began| began.elapsed().as_secs_f64() * 1e6));
                }
                self.iterations
            }
        };
        let enqueued = earlier + start.elapsed();
        machine.wait(ranks.clone(), || driver.status())?;
        let finished = earlier + start.elapsed();

        if let Some(events) = events {
            times = slowest(&events.microseconds(ranks)?);
        }
        let calls = self.calls_per_iteration as f64;
        let each = |time: Duration| time.as_secs_f64() * 1e6 / (iterations as f64 * calls);
        let sample = Sample {
            time: each(finished),
            cpu_time: each(enqueued),
        };
        Ok((sample, times.into_iter().map(|time| time / calls).collect()))
    }
}
