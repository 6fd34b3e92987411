//! The timer and the check, which treat every library alike.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::check::Trial;
use crate::job::{Job, Position};
use crate::library::{Arguments, Library};
use crate::machine::{Graphs, Machine};
use crate::sweep::Sweep;

/// Keeps a default sweep short where calls are a thousand times slower than on a GPU.
const HOST_BATCH_BYTES: usize = 256 << 20;

/// Mismatches printed for one checked call.
const MISMATCHES_SHOWN: usize = 4;

pub struct Rig<'a> {
    pub sweep: &'a Sweep,
    pub machine: Machine,
    pub rounds: usize,
    pub iterations: usize,
    pub max_batch_bytes: Option<usize>,
    /// Checks so far. Each is its own seed, so that no leftover of another looks right.
    trials: u64,
    /// Checks that found a wrong value.
    pub failed_checks: u64,
}

/// Microseconds for each call of one timed batch.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Sample {
    /// Until all ranks had finished.
    pub time: f64,
    /// Until all was enqueued.
    pub cpu_time: f64,
}

impl Sample {
    /// One sample for all processes, by the `mode` of `-a`.
    fn combined(all: &[Self], mode: usize) -> Self {
        let combine = |part: fn(&Self) -> f64| {
            let times = all.iter().map(part);
            match mode {
                0 => part(&all[0]),
                1 => times.sum::<f64>() / all.len() as f64,
                2 => times.fold(f64::MAX, f64::min),
                _ => times.fold(f64::MIN, f64::max),
            }
        };
        Self {
            time: combine(|sample| sample.time),
            cpu_time: combine(|sample| sample.cpu_time),
        }
    }
}

/// Iterations that are ready to run.
pub struct Batch {
    job: Job,
    iterations: usize,
    calls_per_iteration: usize,
    /// The first call's arguments.
    call: Vec<Arguments>,
    /// How many different places in the allocations the calls cycle through.
    places: usize,
    graphs: Option<Graphs>,
}

impl Batch {
    /// Enqueues every iteration, and calls `between` after each.
    fn enqueue(
        &self,
        library: &mut dyn Library,
        mut between: impl FnMut(&mut dyn Library) -> Result<()>,
    ) -> Result<()> {
        let bytes = self.job.bytes();
        let mut shifts = (0..self.places).map(|place| (place * bytes) as u64).cycle();
        let mut calls = Vec::new();
        for _ in 0..self.iterations {
            calls.clear();
            for shift in shifts.by_ref().take(self.calls_per_iteration) {
                calls.extend(self.call.iter().map(|first| Arguments {
                    input: first.input + shift,
                    output: first.output + shift,
                    ..*first
                }));
            }
            // SAFETY: every place lies inside the allocations, which the rig touches only after a wait.
            unsafe { library.enqueue(&self.job, &calls) }?;
            between(library)?;
        }
        Ok(())
    }
}

impl<'a> Rig<'a> {
    pub fn new(sweep: &'a Sweep, machine: Machine, default_rounds: usize) -> Result<Self> {
        let (options, on_host) = (&sweep.options, machine.gpu().is_none());
        ensure!(
            !on_host || options.replays == 0,
            "-G needs the cuda backend: the host backend has no graphs"
        );
        let default_limit = (on_host && options.iterations.is_none()).then_some(HOST_BATCH_BYTES);
        Ok(Self {
            sweep,
            machine,
            rounds: options.rounds.unwrap_or(default_rounds),
            iterations: options.iterations.unwrap_or(20),
            max_batch_bytes: options.max_batch_bytes.or(default_limit),
            trials: 0,
            failed_checks: 0,
        })
    }

    /// Each local rank's arguments to a call at the start of the allocations.
    pub fn call(&mut self, job: &Job) -> Vec<Arguments> {
        let width = job.data_type.size();
        let arguments = |(local, rank)| {
            let (input, output) = job.buffers(rank);
            let mut address = |at| self.machine.address(Position { rank: local, ..at }, width);
            Arguments {
                rank,
                local,
                input: address(input),
                output: address(output),
                stream: self.machine.stream(local),
            }
        };
        self.sweep
            .local_ranks()
            .enumerate()
            .map(arguments)
            .collect()
    }

    /// As many of `wanted` iterations as `--max-batch-bytes` allows, and at least one.
    pub fn limited(&self, job: &Job, wanted: usize) -> usize {
        let bytes = job
            .bytes()
            .saturating_mul(self.sweep.options.calls_per_iteration);
        let allowed = self
            .max_batch_bytes
            .and_then(|limit| limit.checked_div(bytes));
        wanted.min(allowed.unwrap_or(wanted)).max(1)
    }

    /// Iterations that are enqueued afresh each time they run.
    pub fn direct(&mut self, job: &Job, iterations: usize) -> Batch {
        let options = &self.sweep.options;
        let places = self.sweep.max_bytes.checked_div(job.bytes());
        Batch {
            job: *job,
            iterations,
            calls_per_iteration: options.calls_per_iteration,
            call: self.call(job),
            places: places.filter(|_| !options.same_buffers).unwrap_or(1),
            graphs: None,
        }
    }

    /// With `-G`, turns the batch into graphs. The library must have run this job before.
    pub fn captured(&self, library: &mut dyn Library, mut batch: Batch) -> Result<Batch> {
        if let Some(machine) = self
            .machine
            .gpu()
            .filter(|_| self.sweep.options.replays > 0)
        {
            let enqueue = || batch.enqueue(library, |_| Ok(()));
            batch.graphs = Some(Graphs::capture(&machine.memory.streams, enqueue)?);
        }
        Ok(batch)
    }

    /// Runs a batch `repeats` times on idle ranks, and waits for it.
    pub fn run(&self, library: &mut dyn Library, batch: &Batch, repeats: usize) -> Result<Sample> {
        let wait = |library: &mut dyn Library| self.machine.wait(library);
        let blocking = self.sweep.options.blocking > 0;
        let team = &self.sweep.team;
        team.line_up()?;
        let start = Instant::now();
        let mut run = || -> Result<_> {
            for _ in 0..repeats {
                match &batch.graphs {
                    Some(graphs) => graphs.launch()?,
                    None if blocking => batch.enqueue(library, wait)?,
                    None => batch.enqueue(library, |_| Ok(()))?,
                }
            }
            let enqueued = start.elapsed();
            wait(library)?;
            Ok((enqueued, start.elapsed()))
        };
        let (enqueued, finished) = run().with_context(|| label(library, &batch.job))?;
        let calls = repeats as f64 * batch.iterations as f64 * batch.calls_per_iteration as f64;
        let own = Sample {
            time: finished.as_secs_f64() * 1e6 / calls,
            cpu_time: enqueued.as_secs_f64() * 1e6 / calls,
        };
        let all = team.gather("to finish its calls", own)?;
        Ok(Sample::combined(&all, self.sweep.options.average))
    }

    /// Times the libraries in alternating rounds. Returns each one's samples.
    pub fn race(
        &mut self,
        libraries: &mut [&mut dyn Library],
        job: &Job,
    ) -> Result<Vec<Vec<Sample>>> {
        self.race_for(self.rounds, libraries, job)
    }

    /// As [`Self::race`], with rounds of the same length but another number of them.
    pub fn race_for(
        &mut self,
        rounds: usize,
        libraries: &mut [&mut dyn Library],
        job: &Job,
    ) -> Result<Vec<Vec<Sample>>> {
        let options = &self.sweep.options;
        let mut batches = Vec::new();
        for library in &mut *libraries {
            // A library may connect or load on its first call, so that one runs alone.
            let first = self.direct(job, 1);
            self.run(*library, &first, 1)?;
            if options.warm_ups > 1 {
                let rest = self.direct(job, self.limited(job, options.warm_ups - 1));
                self.run(*library, &rest, 1)?;
            }
            let batch = self.direct(job, self.limited(job, self.iterations));
            batches.push(self.captured(*library, batch)?);
        }
        let mut order: Vec<_> = (0..libraries.len()).collect();
        if options.replays > 0 && rounds * libraries.len() > 1 {
            for &index in &order {
                self.run(libraries[index], &batches[index], 1)?;
            }
        }
        let repeats = options.replays.div_ceil(self.rounds).max(1);
        let mut samples = vec![Vec::new(); libraries.len()];
        for _ in 0..rounds {
            for &index in &order {
                samples[index].push(self.run(libraries[index], &batches[index], repeats)?);
            }
            // Whoever goes first finds the other's data in the caches.
            order.reverse();
        }
        Ok(samples)
    }

    /// Counts the wrong elements of `-c` calls on fresh data, and prints the first few.
    pub fn check(&mut self, library: &mut dyn Library, job: &Job) -> Result<Option<u64>> {
        let checks = self.sweep.options.checks;
        if checks == 0 || !library.defines(job) {
            return Ok(None);
        }
        let mut batch = self.direct(job, 1);
        batch.calls_per_iteration = 1;
        let batch = self.captured(library, batch)?;
        let mut wrong = 0;
        for _ in 0..checks {
            self.trials += 1;
            let trial = Trial::new(job, self.sweep.schedule.as_deref(), self.trials);
            let trial = trial.of_ranks(self.sweep.local_ranks());
            self.machine.fill(&trial)?;
            self.run(library, &batch, 1)?;
            let differences = self.machine.compare(&trial)?;
            for difference in differences.iter().take(MISMATCHES_SHOWN) {
                eprintln!(
                    "wrong value: {}: {}",
                    label(library, job),
                    trial.describe(difference)
                );
            }
            let own: u64 = differences.iter().map(|difference| difference.wrong).sum();
            let all: u64 = self
                .sweep
                .team
                .gather("to check its results", own)?
                .iter()
                .sum();
            self.failed_checks += u64::from(all > 0);
            wrong += all;
        }
        Ok(Some(wrong))
    }
}

fn label(library: &dyn Library, job: &Job) -> String {
    let placement = job.placement;
    let (name, operation, data_type) = (library.name(), job.operation, job.data_type);
    format!(
        "{name} {operation}, {} bytes of {data_type}, {placement}",
        job.bytes()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_combine_as_in_nccl_tests() {
        let all = [2.0, 1.0, 6.0].map(|time| Sample {
            time,
            cpu_time: time / 2.0,
        });
        let combined = [0, 1, 2, 3].map(|mode| Sample::combined(&all, mode));
        assert_eq!(combined.map(|sample| sample.time), [2.0, 3.0, 1.0, 6.0]);
        assert_eq!(combined[3].cpu_time, 3.0);
    }
}
