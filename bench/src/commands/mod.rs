//! One module for each subcommand, and `setup` for what the measuring ones share.

mod bench;
mod chart;
mod check;
mod compare;
mod completions;
mod convert;
mod doctor;
mod emit;
mod generate;
mod run;
mod setup;
mod show;
mod simulate;
mod synth;
mod tune;

use anyhow::Result;
use clap::{CommandFactory, Parser};

pub use self::show::page;
use crate::cli::Status;

/// GPU collectives from verified, compiled schedules.
#[derive(Parser)]
#[command(
    name = "oxccl",
    version,
    args_override_self = true,
    after_help = "Examples:
  oxccl doctor
  oxccl gen ring all_reduce --ranks 4 > ring.xml
  oxccl check ring.xml
  oxccl bench all_reduce --schedule ring.xml -b 1K -e 16M -f 4

`oxccl COMMAND --help` has more."
)]
pub enum Command {
    /// Time and check a collective, with the flags and the table of nccl-tests
    #[command(after_help = "Examples:
  oxccl bench all_reduce -b 8 -e 128M -f 2 -g 8
  oxccl bench all_reduce --schedule ring.xml --sizes 1K,1M -d half -J out.json
  oxccl bench all_reduce --schedule ring.xml --sizes 1M --trace ring.json
  oxccl bench alltoall -g 4 -b 1K -e 1M -f 4 --backend host
  mpirun -np 8 oxccl bench all_reduce -b 8 -e 128M -f 2")]
    Bench(bench::BenchOptions),
    /// Run one sweep through oxccl and stock NCCL, or through several schedules
    #[command(after_help = "Examples:
  oxccl compare all_reduce -b 1K -e 1G -f 4 -g 8 -n 100 -G 5 --max-batch-bytes 2G
  oxccl compare all_gather -g 4 --sizes 32K,16M -G 5 --best --nccl /opt/nccl/lib
  MSCCL_XML_FILES=pairs.xml oxccl compare all_reduce -b 128 -e 32M -f 2 -g 8 -G 5
  oxccl compare all_reduce --schedule ring --schedule mine.xml -b 1K -e 16M -f 4 --html out.html")]
    Compare(compare::CompareOptions),
    /// Start a program with oxccl in place of NCCL
    #[command(after_help = "Examples:
  oxccl run -- torchrun --nproc-per-node 8 train.py
  MSCCL_XML_FILES=pairs.xml mpirun -np 8 oxccl run -- all_reduce_perf -b 128 -e 32M -f 2")]
    Run(run::Run),
    /// Find the fastest schedule, protocol and block count by size, and write them for MSCCL_CONFIG
    #[command(after_help = "Examples:
  oxccl tune all_reduce -g 8 -G 5
  oxccl tune all_gather mine.xml theirs.xml -b 64K -e 1G -f 2 -d half -G 5 --folder gather
  MSCCL_CONFIG=tuned/config.xml oxccl bench all_reduce -b 1K -e 64M -f 4 -g 8 -G 5")]
    Tune(tune::TuneOptions),
    /// Verify MSCCL XML and MSCCL++ plans, and say how their sums round
    #[command(after_help = "Examples:
  oxccl check ring.xml schedules/*.xml
  python3 program.py | oxccl check --json -")]
    Check(check::Check),
    /// Print a built-in algorithm as MSCCL XML
    #[command(after_help = "Examples:
  oxccl gen ring all_reduce --ranks 8 --channels 2 > ring.xml
  oxccl gen tree broadcast --ranks 7 --root 3
  oxccl gen hierarchical all_gather --ranks 16 --ranks-per-node 8")]
    Gen(generate::Generate),
    /// Print the schedule with the best bandwidth on a topology, as MSCCL XML
    #[command(after_help = "Examples:
  oxccl synth all_gather --topology dgx-1 > gather.xml
  oxccl synth all_reduce --topology torus --ranks 32 > reduce.xml
  oxccl synth reduce_scatter --topology cluster.toml --max-chunks 2")]
    Synth(synth::Synth),
    /// Print the CUDA source that a schedule compiles to
    #[command(after_help = "Examples:
  oxccl emit ring.xml
  oxccl emit ring.xml --protocol Direct -d bfloat16 -o max")]
    Emit(emit::Emit),
    /// Describe a schedule, or draw it and its faults on a page
    #[command(after_help = "Examples:
  oxccl show ring.xml --size 64M
  oxccl show ring.xml --html ring.html
  oxccl show ring.xml --html ring.html --topology dgx-1")]
    Show(show::Show),
    /// Print a schedule mended, or in the dialect of another runtime
    #[command(after_help = "Examples:
  oxccl convert ring.xml --dialect microsoft --placement out > msccl.xml
  oxccl convert synthesized.xml --repair > mended.xml")]
    Convert(convert::Convert),
    /// Predict schedules' times on a topology, beside the built-ins and the optimum
    #[command(after_help = "Examples:
  oxccl simulate ring.xml
  oxccl simulate ring.xml --topology pcie --ranks-per-node 4 --sizes 1M,1G
  oxccl simulate mine.xml ring allpairs --topology cluster.toml
  oxccl simulate ring tree --collective broadcast --topology dgx-1 --json")]
    Simulate(simulate::Simulate),
    /// Check this machine, and say how to mend what is amiss
    #[command(after_help = "Examples:
  oxccl doctor
  oxccl doctor --nccl /opt/nccl/lib
  oxccl doctor --graph --nodes 4 > cluster.toml")]
    Doctor(doctor::Doctor),
    /// Print a shell's completions
    #[command(after_help = "Examples:
  oxccl completions bash > ~/.local/share/bash-completion/completions/oxccl
  oxccl completions zsh > ~/.zfunc/_oxccl")]
    Completions {
        /// The shell that is to load them
        shell: clap_complete::Shell,
    },
    /// Print an SVG chart of the JSON points on standard input
    #[command(hide = true)]
    Chart,
}

impl Command {
    pub fn run(&self) -> Result<Status> {
        match self {
            Self::Bench(options) => bench::run(options),
            Self::Compare(options) => compare::run(options),
            Self::Run(run) => run.run(),
            Self::Check(check) => check.run(),
            Self::Gen(generate) => generate.run(),
            Self::Synth(synth) => synth.run(),
            Self::Emit(emit) => emit.run(),
            Self::Show(show) => show.run(),
            Self::Convert(convert) => convert.run(),
            Self::Simulate(simulate) => simulate.run(),
            Self::Tune(options) => tune::run(options),
            Self::Doctor(doctor) => doctor.run(),
            Self::Completions { shell } => completions::run(*shell, Self::command()),
            Self::Chart => chart::run(),
        }
    }
}
