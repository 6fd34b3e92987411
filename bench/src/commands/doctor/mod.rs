//! The `doctor` command: what oxccl finds on this machine, and how to mend what is amiss.

mod gpus;
mod graph;
mod observation;
mod p2p_level;
mod rdma;
mod services;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::{Args, Parser};
use oxccl::{Settings, tools};

use self::observation::{Observation, Severity};
use super::setup::prepare_sweep;
use crate::cli::{Options, Status};
use crate::harness::Harness;
use crate::harness::nccl::{self, Api};
use crate::launch::Launched;

#[derive(Args)]
pub struct Doctor {
    /// Stock NCCL's library, or its folder, as for `compare`
    #[arg(long, value_name = "PATH")]
    nccl: Option<PathBuf>,
    /// Only print the links between this machine's GPUs, as a file for `--topology`
    #[arg(long, conflicts_with = "nccl")]
    graph: bool,
    /// Put so many such machines in the graph, on one network switch [default: 1]
    #[arg(long, value_name = "N", requires = "graph")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    nodes: Option<u32>,
}

impl Doctor {
    /// Prints each topic as soon as it is known, since a faulty driver can stall the next.
    pub fn run(&self) -> Result<Status> {
        ensure!(
            Launched::from_env()?.is_none(),
            "doctor looks at one machine: run it without a launcher"
        );
        if self.graph {
            return graph::print(self.nodes.unwrap_or(1)).map(|()| Status::Success);
        }
        let mut problems = 0;
        let mut tell = |topic: &str, observation: Observation| {
            problems += usize::from(observation.severity == Severity::Problem);
            let severity = format!("{:?}", observation.severity).to_lowercase();
            let remedy = observation
                .remedy
                .map(|remedy| format!("\nRemedy: {remedy}"));
            let text = observation.text + &remedy.unwrap_or_default();
            say!(
                "{severity:8}{topic:16}{}",
                text.replace('\n', &format!("\n{:24}", ""))
            )
        };
        let (read, proc) = (Settings::from_env(), Path::new("/proc"));
        let settings = read.as_ref().cloned().unwrap_or_default();
        settings.use_topology_file();
        let driver = tools::driver_version().map_err(|error| error.to_string());
        let (found, gpus) = gpus::find(driver.is_ok());
        tell("Driver", gpus::driver())?;
        tell(
            "NVRTC",
            gpus::nvrtc(&settings, driver.as_ref().ok().copied(), &gpus),
        )?;
        tell("GPUs", found)?;
        tell("P2P", gpus::paths(&gpus))?;
        if gpus::are_too_far(&gpus, &settings) {
            tell("P2P level", p2p_level::compare(gpus.len()))?;
        }
        let state = tools::Probe::system().fabric_manager();
        tell(
            "Fabric Manager",
            services::fabric_manager(proc, state, driver.as_ref().err()),
        )?;
        tell("MPS", services::mps(proc, gpus.first()))?;
        let ports = tools::rdma_ports();
        tell("RDMA", rdma::ports(&ports))?;
        tell(
            "Locked memory",
            rdma::locked_memory(rdma::lock_limit()?, ports.is_ok()),
        )?;
        tell("Stock NCCL", self.stock_nccl())?;
        tell(
            "Settings",
            match &read {
                Ok(settings) => variables(settings),
                Err(error) => Observation::problem(error, "correct it or unset it"),
            },
        )?;
        let trial = trial(gpus.len(), settings).unwrap_or_else(|error| {
            let mut remedy = String::from("mend what this names, and the problems above");
            if gpus.len() > 1 {
                remedy += "\nIf GPUs wait for each other in vain, turn off PCIe ACS and the IOMMU, \
                           or set NCCL_P2P_DISABLE=1";
            }
            Observation::problem(format!("{error:#}"), remedy)
        });
        tell("Trial", trial)?;
        say!("\nProblems: {problems}")?;
        Ok(Status::Success)
    }

    fn stock_nccl(&self) -> Observation {
        match Api::search(self.nccl.as_deref()) {
            Ok(api) => Observation::ok(format!(
                "{} from {}",
                api.version_text(),
                api.path.display()
            )),
            Err(error) => Observation::note(
                format!("{error:#}\nOnly `compare` needs it"),
                nccl::HOW_TO_GET,
            ),
        }
    }
}

fn variables(settings: &Settings) -> Observation {
    let set = settings.variables().iter();
    let mut lines: Vec<_> = set.map(|(name, value)| format!("{name}={value}")).collect();
    if lines.is_empty() {
        lines.push("the defaults".into());
    }
    if let ignored @ [_, ..] = settings.ignored_variables() {
        lines.push(format!("No effect on oxccl: {}", ignored.join(", ")));
    }
    Observation::ok(lines.join("\n"))
}

/// A checked all-reduce over all GPUs, which alone shows that their paths carry data.
fn trial(gpus: usize, settings: Settings) -> Result<Observation> {
    let words = format!("trial all_reduce --sizes 1M -T 10 -g {}", gpus.max(2));
    let options = Options::try_parse_from(words.split(' '))?;
    let (mut sweep, _) = prepare_sweep(&options, settings, None)?;
    let mut harness = Harness::open(&mut sweep, 1)?;
    let mut ours = harness.start_oxccl(&harness.sweep.settings)?;
    let outcome = harness.sweep.rows().try_for_each(|job| {
        ours.prepare(&job, &harness.call(&job))?;
        harness.check(&mut ours, &job).map(drop)
    });
    outcome.inspect_err(|_| ours.abort())?;
    ensure!(
        harness.failed_checks == 0,
        "an all-reduce has given wrong values"
    );
    let backend = harness.machine.gpu().map_or("CPU", |_| "GPU");
    Ok(Observation::ok(format!(
        "an all-reduce on {} {backend} ranks is right, over {} links",
        harness.sweep.ranks,
        ours.ranks[0].link_kinds().join(" and ")
    )))
}
