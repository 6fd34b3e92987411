//! NCCL as the user set it up, and with `--best` the other ways to set it up.

use anyhow::{Context, Result};
use oxccl::Collective;

use crate::harness::implementation::nccl::{Api, Nccl, environment};
use crate::harness::implementation::oxccl::Library;
use crate::harness::job::{Job, Operation};
use crate::harness::machine::gpu::GpuMachine;
use crate::harness::runner::Rig;
use crate::harness::sweep::Sweep;

/// A call that takes this many microseconds says enough by itself.
const LONG_CALL: f64 = 1000.0;
const PROBE_ITERATIONS: usize = 10;
/// A variant whose probe is more than this many times the fastest is not timed in full.
const CONTENDING: f64 = 1.25;

/// One way to run NCCL.
pub struct Rival<'a> {
    pub label: String,
    pub library: Box<dyn Library + 'a>,
}

pub struct Rivals<'a> {
    pub default: Rival<'a>,
    pub variants: Vec<Rival<'a>>,
    /// The variants that NCCL would not run, each with its reason.
    pub refused: Vec<String>,
}

impl<'a> Rivals<'a> {
    pub fn new(api: &'a Api, machine: &GpuMachine, sweep: &Sweep, best: bool) -> Result<Self> {
        let options = &sweep.options;
        let create = |label: &str, register: usize| -> Result<Rival<'a>> {
            let nccl = Nccl::new(api, &machine.gpus, sweep, format!("NCCL ({label})"))?;
            if register > 0 {
                nccl.register(&machine.memory, register == 2)?;
            }
            Ok(Rival {
                label: label.into(),
                library: Box::new(nccl),
            })
        };
        let mut rivals = Self {
            default: create("default", options.register).context("cannot start NCCL")?,
            variants: Vec::new(),
            refused: Vec::new(),
        };
        if best {
            for algorithm in algorithms(options.operation) {
                for protocol in ["LL", "LL128", "Simple"] {
                    let label = format!("{algorithm}/{protocol}");
                    rivals.add(
                        &label,
                        environment::forcing([algorithm, protocol], || create(&label, 0)),
                    );
                }
            }
            if options.register != 2 {
                rivals.add("symmetric", create("symmetric", 2));
            }
        }
        Ok(rivals)
    }

    fn add(&mut self, label: &str, created: Result<Rival<'a>>) {
        match created {
            Ok(rival) => self.variants.push(rival),
            Err(error) => self.refused.push(format!("{label}: {error:#}")),
        }
    }

    /// The indices of the variants that may be the fastest for this job.
    pub fn shortlist(&mut self, rig: &mut Rig, job: &Job) -> Result<Vec<usize>> {
        if self.variants.is_empty() {
            return Ok(Vec::new());
        }
        let call = rig.call(job);
        for mut variant in std::mem::take(&mut self.variants) {
            // SAFETY: the rig's buffers fit the job, and the wait below ends the call.
            let accepted = unsafe { variant.library.driver().enqueue(job, &call) };
            if accepted.is_ok() {
                rig.machine
                    .wait(0..call.len(), &mut *variant.library.driver())
                    .context(variant.label.clone())?;
            }
            let label = format!("{}, from {} bytes on", variant.label, job.bytes());
            self.add(&label, accepted.map(|()| variant));
        }
        let mut probes = Vec::new();
        for variant in &mut self.variants {
            probes.push(probe(rig, &mut *variant.library, job)?);
        }
        let fastest = probes.iter().copied().fold(f64::MAX, f64::min);
        Ok((0..probes.len())
            .filter(|&index| probes[index] <= CONTENDING * fastest)
            .collect())
    }
}

/// NCCL's algorithms for an operation. It builds the rest from sends and receives.
fn algorithms(operation: Operation) -> &'static [&'static str] {
    use Collective::{AllGather, AllReduce, Broadcast, Reduce, ReduceScatter};
    match operation {
        Operation::Collective(AllReduce) => &["Ring", "Tree"],
        Operation::Collective(AllGather | ReduceScatter | Broadcast | Reduce) => &["Ring"],
        _ => &[],
    }
}

/// A cheap estimate of a call's time, in microseconds.
fn probe(rig: &mut Rig, library: &mut dyn Library, job: &Job) -> Result<f64> {
    let one = rig.direct(job, 1);
    let mut fastest = rig.run(library, &one)?.time;
    // The size is asked too, since the host can stall any one call.
    if fastest < LONG_CALL || rig.sweep.team.least(job.bytes())? < 16 << 20 {
        let few = rig.direct(job, PROBE_ITERATIONS);
        let few = rig.captured(library, few)?;
        for _ in 0..3 {
            fastest = fastest.min(rig.run(library, &few)?.time);
        }
    }
    Ok(fastest)
}
