//! NCCL as the user set it up, and with `--best` the other ways to set it up.

use anyhow::{Context, Result};
use oxccl::Collective;

use crate::cli::Operation;
use crate::harness::machine::gpu::GpuMachine;
use crate::harness::nccl::{Api, Nccl, environment};
use crate::harness::{Case, Harness, Implementation, Sweep};

/// From this many microseconds on, one call is enough for a probe.
const LONG_CALL: f64 = 1000.0;
const PROBE_ITERATIONS: usize = 10;
/// A variant whose probe is more than this many times the fastest is not timed in full.
const CONTENDING: f64 = 1.25;

/// One way to run NCCL.
pub struct Baseline<'a> {
    pub label: String,
    pub implementation: Box<dyn Implementation + 'a>,
}

pub struct Baselines<'a> {
    pub default: Baseline<'a>,
    pub variants: Vec<Baseline<'a>>,
    /// The variants that NCCL would not run, each with its reason.
    pub refused: Vec<String>,
}

impl<'a> Baselines<'a> {
    pub fn new(api: &'a Api, machine: &GpuMachine, sweep: &Sweep, best: bool) -> Result<Self> {
        let options = &sweep.options;
        let create = |label: &str, register: usize| -> Result<Baseline<'a>> {
            let nccl = Nccl::new(api, &machine.gpus, sweep, format!("NCCL ({label})"))?;
            if register > 0 {
                nccl.register(&machine.memory, register == 2)?;
            }
            Ok(Baseline {
                label: label.into(),
                implementation: Box::new(nccl),
            })
        };
        let mut baselines = Self {
            default: create("default", options.register).context("cannot start NCCL")?,
            variants: Vec::new(),
            refused: Vec::new(),
        };
        if best {
            for algorithm in algorithms(options.operation) {
                for protocol in ["LL", "LL128", "Simple"] {
                    let label = format!("{algorithm}/{protocol}");
                    baselines.add(
                        &label,
                        environment::forcing([algorithm, protocol], || create(&label, 0)),
                    );
                }
            }
            if options.register != 2 {
                baselines.add("symmetric", create("symmetric", 2));
            }
        }
        Ok(baselines)
    }

    fn add(&mut self, label: &str, created: Result<Baseline<'a>>) {
        match created {
            Ok(baseline) => self.variants.push(baseline),
            Err(error) => self.refused.push(format!("{label}: {error:#}")),
        }
    }

    /// The default, and then the variants that may be the fastest for this case.
    pub fn shortlist(
        &mut self,
        harness: &mut Harness,
        case: &Case,
    ) -> Result<Vec<&mut Baseline<'a>>> {
        let call = harness.call(case);
        for mut variant in std::mem::take(&mut self.variants) {
            // SAFETY: the harness's buffers fit the case, and the wait below ends the call.
            let accepted = unsafe { variant.implementation.driver().enqueue(case, &call) };
            if accepted.is_ok() {
                let mut driver = variant.implementation.driver();
                let waited = harness.machine.wait(0..call.len(), || driver.status());
                waited.context(variant.label.clone())?;
            }
            let label = format!("{}, from {} bytes on", variant.label, case.bytes());
            self.add(&label, accepted.map(|()| variant));
        }
        let mut probes = Vec::new();
        for variant in &mut self.variants {
            probes.push(probe(harness, &mut *variant.implementation, case)?);
        }
        let fastest = probes.iter().copied().fold(f64::MAX, f64::min);
        let mut shortlist = vec![&mut self.default];
        for (variant, probe) in self.variants.iter_mut().zip(probes) {
            shortlist.extend((probe <= CONTENDING * fastest).then_some(variant));
        }
        Ok(shortlist)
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
fn probe(
    harness: &mut Harness,
    implementation: &mut dyn Implementation,
    case: &Case,
) -> Result<f64> {
    let one = harness.batch(case, 1);
    let mut fastest = harness.run(implementation, &one, 1)?;
    // A small call is always repeated, since the CPU can stall any one call.
    if fastest < LONG_CALL || harness.sweep.team.least(case.bytes())? < 16 << 20 {
        let few = harness.batch(case, PROBE_ITERATIONS);
        let few = harness.captured(implementation, few)?;
        fastest = fastest.min(harness.run(implementation, &few, 3)?);
    }
    Ok(fastest)
}
