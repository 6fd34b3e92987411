//! The flags that `bench`, `compare` and `tune` share.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::{ArgAction, Args, ValueEnum};
use oxccl::DataType;

use crate::job::{Operation, Operator};
use crate::parse::{self, OrAll, at_least, within};

pub const OURS: &str = "Options beyond nccl-tests";

#[derive(Args, Clone)]
pub struct Options {
    /// all_reduce, all_gather, reduce_scatter, alltoall, broadcast, reduce, gather, scatter,
    /// sendrecv, or custom (with --schedule)
    #[arg(value_name = "COLLECTIVE", value_parser = parse::operation)]
    pub operation: Operation,

    /// Ranks in this process, which is 1 under a launcher; rank i uses GPU i modulo the number of
    /// GPUs [default: 1, or the schedule's]
    #[arg(short = 'g', long = "ngpus", value_name = "N", value_parser = within::<1, 1024>)]
    pub ranks: Option<usize>,
    /// The first size
    #[arg(short = 'b', long = "minbytes", value_name = "SIZE", default_value = "32M", value_parser = parse::size)]
    pub min_bytes: usize,
    /// The largest size
    #[arg(short = 'e', long = "maxbytes", value_name = "SIZE", default_value = "32M", value_parser = parse::size)]
    pub max_bytes: usize,
    /// Added to each size to get the next
    #[arg(short = 'i', long = "stepbytes", value_name = "SIZE", default_value = "1M", value_parser = parse::size)]
    pub step_bytes: usize,
    /// Above 1, multiplies each size to get the next, in place of -i
    #[arg(short = 'f', long = "stepfactor", value_name = "N", default_value = "1", value_parser = at_least::<0>)]
    pub step_factor: usize,
    /// Timed iterations [default: 20]
    #[arg(short = 'n', long = "iters", value_name = "N", value_parser = at_least::<1>)]
    pub iterations: Option<usize>,
    /// Calls in each iteration
    #[arg(short = 'm', long = "agg_iters", value_name = "N", default_value = "1", value_parser = within::<1, 65536>)]
    pub calls_per_iteration: usize,
    /// Untimed iterations at each size
    #[arg(short = 'w', long = "warmup_iters", value_name = "N", default_value = "1", value_parser = at_least::<0>)]
    pub warm_ups: usize,
    /// Repeats of the sweep; 0 is forever
    #[arg(short = 'N', long = "run_cycles", value_name = "N", default_value = "1", value_parser = at_least::<0>)]
    pub cycles: usize,
    /// Checked calls for each size and placement
    #[arg(short = 'c', long = "check", value_name = "N", default_value = "1", value_parser = at_least::<0>)]
    pub checks: usize,
    /// sum, prod, max, min, avg, mulsum or all
    #[arg(short = 'o', long = "op", value_name = "OP", default_value = "sum", value_parser = parse::operators)]
    pub operator: OrAll<Operator>,
    /// int8, uint8, int32, uint32, int64, uint64, half, float, double, bfloat16, f8e4m3, f8e5m2
    /// or all
    #[arg(short = 'd', long = "datatype", value_name = "TYPE", default_value = "float", value_parser = parse::data_types)]
    pub data_type: OrAll<DataType>,
    /// The root; -1 or all is each in turn [default: 0, or the schedule's]
    #[arg(short = 'r', long, value_name = "RANK", allow_negative_numbers = true, value_parser = parse::root)]
    pub root: Option<OrAll<usize>>,
    /// 1, 2 or 3: wait for all ranks after each iteration
    #[arg(short = 'z', long, value_name = "MODE", default_value = "0", value_parser = within::<0, 3>)]
    pub blocking: usize,
    /// Capture the iterations in one CUDA graph for each rank, and time this many replays
    #[arg(short = 'G', long = "cudagraph", value_name = "N", default_value = "0", value_parser = at_least::<0>)]
    pub replays: usize,
    /// 1: show the time it takes to enqueue a call on all ranks
    #[arg(short = 'C', long = "report_cputime", value_name = "0|1", default_value = "0", action = ArgAction::Set, value_parser = parse::switch)]
    pub cpu_time: bool,
    /// 1: add the date and time (UTC) to each row
    #[arg(short = 'S', long = "report_timestamps", value_name = "0|1", default_value = "0", action = ArgAction::Set, value_parser = parse::switch)]
    pub timestamps: bool,
    /// 1: print the memory that oxccl holds for each rank
    #[arg(short = 'M', long, value_name = "0|1", default_value = "0", action = ArgAction::Set, value_parser = parse::switch)]
    pub memory: bool,
    /// The deadline of each wait; 0 leaves it to OXCCL_TIMEOUT
    #[arg(short = 'T', long, value_name = "SECONDS", default_value = "0", value_parser = at_least::<0>)]
    pub timeout: usize,
    /// Also write everything as JSON
    #[arg(short = 'J', long = "output_file", value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Shift the buffers by this many elements
    #[arg(short = 'u', long, value_name = "N", default_value = "0", value_parser = within::<0, 65536>)]
    pub unalign: usize,
    /// How processes' times combine: 0 first, 1 mean, 2 least, 3 most
    #[arg(short = 'a', long, value_name = "MODE", default_value = "1", value_parser = within::<0, 3>)]
    pub average: usize,
    /// 1 or 2: take the buffers from oxccl's allocator, which lets calls between processes be direct.
    /// In compare, 1 also registers them with NCCL, and 2 takes NCCL's symmetric windows instead
    #[arg(short = 'R', long = "local_register", value_name = "MODE", default_value = "0", value_parser = within::<0, 2>)]
    pub register: usize,
    #[command(flatten)]
    unimplemented: Unimplemented,

    /// Where the ranks run; auto is cuda if there is a GPU
    #[arg(long, default_value = "auto", help_heading = OURS)]
    pub backend: Backend,
    /// Use this MSCCL XML file at every size. compare takes several, and sets them against each other
    #[arg(long = "schedule", value_name = "FILE", help_heading = OURS)]
    pub schedules: Vec<PathBuf>,
    /// Keep each schedule's protocol and block count, stage every transfer and fuse nothing
    #[arg(long, help_heading = OURS)]
    pub literal: bool,
    /// These sizes, in place of -b, -e, -i and -f
    #[arg(long, value_name = "SIZE,...", value_delimiter = ',', value_parser = parse::size, help_heading = OURS,
          conflicts_with_all = ["min_bytes", "max_bytes", "step_bytes", "step_factor"])]
    pub sizes: Vec<usize>,
    /// Which placements to run
    #[arg(long, default_value = "both", help_heading = OURS)]
    pub placement: Placements,
    /// Report the median of this many timings, which share the replays of -G
    /// [default: 1 in bench, 5 in compare, 15 in tune]
    #[arg(long, value_name = "N", value_parser = within::<1, 10000>, help_heading = OURS)]
    pub rounds: Option<usize>,
    /// Run fewer iterations where their sizes would add up to more than this
    /// [default: 256M on the host backend without -n, else no limit]
    #[arg(long, value_name = "SIZE", value_parser = parse::size, help_heading = OURS)]
    pub max_batch_bytes: Option<usize>,
    /// Give every call the same addresses, where nccl-tests moves through the buffers
    #[arg(long, help_heading = OURS)]
    pub same_buffers: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Backend {
    Auto,
    Cuda,
    Host,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Placements {
    Out,
    In,
    Both,
}

/// Flags of nccl-tests that are known only so that the error can name them.
#[derive(Args, Clone)]
struct Unimplemented {
    #[arg(short = 't', long, hide = true)]
    nthreads: Option<String>,
    #[arg(short = 'p', long = "parallel_init", hide = true)]
    parallel_init: Option<String>,
    #[arg(short = 'y', long = "stream_null", hide = true)]
    stream_null: Option<String>,
    #[arg(short = 'x', long = "cta_policy", hide = true)]
    cta_policy: Option<String>,
    #[arg(short = 'D', long = "device_implementation", hide = true)]
    device_implementation: Option<String>,
    #[arg(short = 'V', long = "device_cta_count", hide = true)]
    device_cta_count: Option<String>,
    #[arg(short = 'I', long = "per_iter_timing", hide = true)]
    per_iter_timing: Option<String>,
    #[arg(short = 'K', long = "per_iter_skip", hide = true)]
    per_iter_skip: Option<String>,
}

impl Unimplemented {
    /// Lets a flag through only with its default value, which asks for what happens anyway.
    fn refuse(&self) -> Result<()> {
        for (flag, value, default) in [
            ("-t (--nthreads)", &self.nthreads, "1"),
            ("-p (--parallel_init)", &self.parallel_init, "0"),
            ("-y (--stream_null)", &self.stream_null, "0"),
            ("-x (--cta_policy)", &self.cta_policy, "0"),
            (
                "-D (--device_implementation)",
                &self.device_implementation,
                "0",
            ),
            ("-V (--device_cta_count)", &self.device_cta_count, "16"),
            ("-I (--per_iter_timing)", &self.per_iter_timing, "0"),
            ("-K (--per_iter_skip)", &self.per_iter_skip, "0"),
        ] {
            if value.as_ref().is_some_and(|value| value != default) {
                bail!("{flag} is not implemented for any value but {default}");
            }
        }
        Ok(())
    }
}

impl Options {
    /// Refuses flags that are not implemented, or that contradict each other.
    pub fn validate(&self) -> Result<()> {
        self.unimplemented.refuse()?;
        let (min, max) = (self.min_bytes, self.max_bytes);
        ensure!(min <= max, "-b ({min} bytes) is above -e ({max} bytes)");
        ensure!(
            self.step_factor > 1 || self.step_bytes > 0 || min == max,
            "with -i 0 the sizes never reach -e"
        );
        ensure!(
            self.blocking == 0 || self.replays == 0,
            "-z cannot be combined with -G: nothing can wait inside a graph"
        );
        ensure!(
            self.cycles > 0 || self.json.is_none(),
            "-J cannot be combined with -N 0: the report would never be written"
        );
        Ok(())
    }
}
