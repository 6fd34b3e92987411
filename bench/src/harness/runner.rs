//! The timer and the check, which treat every library alike.

use anyhow::{Context, Result};
use oxccl::Settings;

use super::batch::Batch;
use super::case::{Case, Position};
use super::check::{GUARD, Trial};
use super::implementation::oxccl::Oxccl;
use super::implementation::traits::{Arguments, Driver, Implementation};
use super::machine::cpu::CpuMachine;
use super::machine::devices::{self, Allocator, Gpus};
use super::machine::gpu::GpuMachine;
use super::machine::{Events, Graphs, Machine};
use super::measurement::{Measurement, Sample, slowest};
use super::sweep::Sweep;
use crate::cli::ITERATIONS;
use crate::launch::threads::{self, Barrier};

/// The default of `--max-batch-bytes` on the CPU, where calls are far slower than on a GPU.
const CPU_BATCH_BYTES: usize = 256 << 20;

/// The most iteration times that all processes together put into one message.
const TIMES_IN_MESSAGE: usize = 1 << 14;

/// Mismatches printed for one checked call.
const MISMATCHES_SHOWN: usize = 4;

pub struct Harness<'a> {
    pub sweep: &'a Sweep,
    pub machine: Machine,
    pub rounds: usize,
    pub iterations: usize,
    pub max_batch_bytes: Option<usize>,
    /// The number of checks so far, which seeds the next, so that no earlier result looks right.
    trials: u64,
    /// Checks that found a wrong value.
    pub failed_checks: u64,
    /// With `-I`, each process's times for the iterations of the last batch that was measured.
    pub iteration_times: Vec<Vec<f64>>,
}

impl<'a> Harness<'a> {
    /// Opens the backend that the flags ask for, and allocates as they say.
    pub fn open(sweep: &'a mut Sweep, default_rounds: usize) -> Result<Self> {
        let options = sweep.options.clone();
        let gpus = Gpus::of_backend(options.backend, &sweep.team, sweep.local_ranks())?;
        let allocate = |context: &_, bytes| devices::allocate(&options, context, bytes);
        Self::new(sweep, gpus, &allocate, default_rounds)
    }

    /// Allocates for the largest row of `sweep`, after leaving out those that do not fit.
    pub fn new(
        sweep: &'a mut Sweep,
        gpus: Option<Gpus>,
        allocate: Allocator,
        default_rounds: usize,
    ) -> Result<Self> {
        sweep.fit(gpus.as_ref())?;
        let (options, settings) = (&sweep.options, &sweep.settings);
        let bytes = sweep.max_bytes + (options.unalign + GUARD) * size_of::<u64>();
        let on_gpus = |gpus| GpuMachine::new(gpus, bytes, allocate, options.null_stream, settings);
        let machine = match gpus {
            None => Machine::Cpu(CpuMachine::new(sweep.ranks_each, bytes)?),
            Some(gpus) => Machine::Gpu(on_gpus(gpus)?),
        };
        let on_cpu = machine.gpu().is_none();
        let default_limit = (on_cpu && options.iterations.is_none()).then_some(CPU_BATCH_BYTES);
        Ok(Self {
            machine,
            rounds: options.rounds.unwrap_or(default_rounds),
            iterations: options.iterations.unwrap_or(ITERATIONS),
            max_batch_bytes: options.max_batch_bytes.or(default_limit),
            trials: 0,
            failed_checks: 0,
            iteration_times: Vec::new(),
            sweep,
        })
    }

    /// Creates oxccl's communicators on this machine.
    pub fn start_oxccl(&self, settings: &Settings) -> Result<Oxccl> {
        Oxccl::new(&self.machine, self.sweep, settings)
    }

    /// Each local rank's arguments to a call at the start of the allocations.
    pub fn call(&mut self, case: &Case) -> Vec<Arguments> {
        let width = case.data_type.size();
        let arguments = |(local, rank)| {
            let (input, output) = case.buffers(rank);
            let mut address = |at| self.machine.address(Position { rank: local, ..at }, width);
            Arguments {
                rank,
                local,
                input: address(input),
                output: address(output),
                stream: self.machine.stream(local),
            }
        };
        Vec::from_iter(self.sweep.local_ranks().enumerate().map(arguments))
    }

    /// As many of `wanted` iterations as `--max-batch-bytes` allows, and at least one.
    pub fn limited(&self, case: &Case, wanted: usize) -> Result<usize> {
        let bytes = case
            .bytes()
            .saturating_mul(self.sweep.options.calls_per_iteration);
        let allowed = self
            .max_batch_bytes
            .and_then(|limit| limit.checked_div(bytes));
        (self.sweep.team).least(wanted.min(allowed.unwrap_or(wanted)).max(1))
    }

    /// Iterations that are enqueued afresh each time they run.
    pub fn batch(&mut self, case: &Case, iterations: usize) -> Batch {
        let options = &self.sweep.options;
        let places = self.sweep.max_bytes.checked_div(case.bytes());
        Batch {
            case: *case,
            iterations,
            calls_per_iteration: options.calls_per_iteration,
            call: self.call(case),
            places: places.filter(|_| !options.same_buffers).unwrap_or(1),
            blocking: options.blocking,
            graphs: None,
            times_iterations: false,
            events: None,
        }
    }

    /// With `-G`, turns the batch into graphs. The library must have run this case before.
    pub fn captured(
        &self,
        implementation: &mut dyn Implementation,
        mut batch: Batch,
    ) -> Result<Batch> {
        let has_graphs = self.sweep.options.replays > 0;
        if let Some(machine) = self.machine.gpu().filter(|_| has_graphs) {
            let (mut driver, ranks) = (implementation.driver(), 0..self.sweep.ranks_each);
            let each = |iteration| batch.enqueue(iteration, ranks.clone(), &mut *driver);
            let enqueue = || (0..batch.iterations).try_for_each(each);
            batch.graphs = Some(Graphs::capture(&machine.memory.streams, enqueue)?);
        }
        Ok(batch)
    }

    /// Runs a batch `runs` times on idle ranks, and gives the least time of a call, in microseconds.
    pub fn run(
        &self,
        implementation: &mut dyn Implementation,
        batch: &Batch,
        runs: usize,
    ) -> Result<f64> {
        (0..runs).try_fold(f64::MAX, |least, _| {
            Ok(least.min(self.time(implementation, batch, 1)?.0.time))
        })
    }

    /// Times `replays` of the batch's graphs, or one run of its calls. Also gives each process's
    /// iteration times.
    fn time(
        &self,
        implementation: &mut dyn Implementation,
        batch: &Batch,
        replays: usize,
    ) -> Result<(Sample, Vec<Vec<f64>>)> {
        let (team, options) = (&self.sweep.team, &self.sweep.options);
        let each = self.sweep.ranks_each / options.threads;
        let drive = |thread: usize, mut driver: Box<dyn Driver + '_>, barrier: &Barrier| {
            let ranks = thread * each..(thread + 1) * each;
            if thread > 0 {
                // A thread's first call of the CUDA driver is slow, so it comes before the clock starts.
                self.machine.wait(ranks.clone(), || driver.status())?;
            }
            let synchronize = || {
                barrier.wait()?;
                if thread == 0 {
                    team.synchronize()?;
                }
                barrier.wait()
            };
            batch.time(&self.machine, (ranks, &mut *driver), replays, synchronize)
        };
        let own = threads::for_each(implementation.drivers(options.threads), drive);
        let own = own.with_context(|| label(implementation, &batch.case))?;
        let (samples, times): (Vec<_>, Vec<_>) = own.into_iter().unzip();
        let samples = team.gather("to finish its calls", samples)?.concat();
        let mut by_process = vec![Vec::new(); team.processes()];
        // The times go in pieces, since a message's size is limited.
        for piece in slowest(&times).chunks(TIMES_IN_MESSAGE.div_ceil(team.processes())) {
            let pieces = team.gather("to time its iterations", piece.to_vec())?;
            (by_process.iter_mut().zip(pieces)).for_each(|(times, piece)| times.extend(piece));
        }
        Ok((Sample::combined(&samples, options.average), by_process))
    }

    /// Times the libraries in alternating `rounds`, each as long as one of [`Self::rounds`].
    pub fn measure(
        &mut self,
        rounds: usize,
        implementations: &mut [&mut dyn Implementation],
        case: &Case,
    ) -> Result<Vec<Measurement>> {
        let options = &self.sweep.options;
        let mut batches = Vec::new();
        for implementation in &mut *implementations {
            // A library may connect or load on its first call, so that one runs alone.
            let first = self.batch(case, 1);
            self.run(*implementation, &first, 1)?;
            if options.warm_ups > 1 {
                let rest = self.batch(case, self.limited(case, options.warm_ups - 1)?);
                self.run(*implementation, &rest, 1)?;
            }
            let mut batch = self.batch(case, self.limited(case, self.iterations)?);
            batch.times_iterations = options.times_iterations;
            if let Some(gpu) = self.machine.gpu().filter(|_| batch.times_iterations) {
                let (streams, has_pauses) = (&gpu.memory.streams, batch.blocking > 0);
                batch.events = Some(Events::new(streams, batch.iterations, has_pauses)?);
            }
            batches.push(self.captured(*implementation, batch)?);
        }
        let mut order: Vec<_> = (0..implementations.len()).collect();
        if options.replays > 0 && rounds * implementations.len() > 1 {
            for &index in &order {
                self.run(implementations[index], &batches[index], 1)?;
            }
        }
        let repeats = options.replays.div_ceil(self.rounds).max(1);
        let mut samples = vec![Vec::new(); implementations.len()];
        let mut latest = implementations.len() - 1;
        for _ in 0..rounds {
            for &index in &order {
                let before = &implementations[std::mem::replace(&mut latest, index)];
                if before.name() != implementations[index].name() {
                    before.await_idle();
                    // Either library's threads may have gone to sleep since its last turn. A replay is
                    // left alone, since NCCL must order one behind any plain call.
                    if options.replays == 0 {
                        let waking = self.batch(case, 1);
                        self.run(implementations[index], &waking, 1)?;
                    }
                }
                let (sample, times) =
                    self.time(implementations[index], &batches[index], repeats)?;
                samples[index].push(sample);
                self.iteration_times = times;
            }
            // The order alternates, since each library finds the data of the one before in the caches.
            order.reverse();
        }
        let measurement = |samples: &Vec<_>| Measurement::new(samples, options.cpu_time);
        Ok(samples.iter().map(measurement).collect())
    }

    /// Counts the wrong elements of `-c` calls on fresh data, and prints the first few.
    pub fn check(
        &mut self,
        implementation: &mut dyn Implementation,
        case: &Case,
    ) -> Result<Option<u64>> {
        let checks = self.sweep.options.checks;
        if checks == 0 || !implementation.defines(case) {
            return Ok(None);
        }
        let mut batch = self.batch(case, 1);
        batch.calls_per_iteration = 1;
        let batch = self.captured(implementation, batch)?;
        let mut wrong = 0;
        for _ in 0..checks {
            self.trials += 1;
            let schedule = (self.sweep.schedule.as_deref()).zip(Some(self.sweep.settings.literal));
            let trial = Trial::new(case, schedule, self.trials);
            let trial = trial.of_ranks(self.sweep.local_ranks());
            self.machine.fill(&trial)?;
            self.run(implementation, &batch, 1)?;
            let differences = self.machine.compare(&trial)?;
            for difference in differences.iter().take(MISMATCHES_SHOWN) {
                warn!(
                    "wrong value: {}: {}",
                    label(implementation, case),
                    trial.describe(difference)
                );
            }
            let own: u64 = differences.iter().map(|difference| difference.wrong).sum();
            let all = self.sweep.team.gather("to check its results", own)?;
            let all: u64 = all.iter().sum();
            self.failed_checks += u64::from(all > 0);
            wrong += all;
        }
        Ok(Some(wrong))
    }
}

fn label(implementation: &dyn Implementation, case: &Case) -> String {
    let placement = case.placement;
    let (name, operation, data_type) = (implementation.name(), case.operation, case.data_type);
    format!(
        "{name} {operation}, {} bytes of {data_type}, {placement}",
        case.bytes()
    )
}
