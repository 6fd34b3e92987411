//! The flags that `bench`, `compare` and `tune` share.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::TypedValueParser;
use clap::{ArgAction, Parser, ValueEnum};
use oxccl::DataType;

use super::lenient::{self, Flag, LARGEST, count, mode};
use super::operation::{OpName, Operation};
use super::parse::{self, OrAll, within};

/// The heading in `--help` of the flags that nccl-tests lacks.
pub const OURS: &str = "Options beyond nccl-tests";
/// The default of `-n`.
pub const ITERATIONS: usize = 20;
/// The default of `--rounds` in `compare`.
pub const COMPARE_ROUNDS: usize = 5;

/// The parser of a flag that any number but 0 turns on.
fn switch() -> impl TypedValueParser<Value = bool> {
    Flag(mode::<1, 1>).map(|mode| mode == 1)
}

// The aliases are abbreviations that nccl-tests takes, and that our own flags would make ambiguous.
#[derive(Parser, Clone)]
#[command(allow_negative_numbers = true)]
pub struct Options {
    /// all_reduce, all_gather, reduce_scatter, alltoall, broadcast, reduce, gather, scatter,
    /// sendrecv, hypercube, alltoallv, or custom (with --schedule)
    #[arg(value_name = "COLLECTIVE", value_parser = parse::operation)]
    pub operation: Operation,

    /// Threads in each process. There are processes x -t x -g ranks
    #[arg(short = 't', long = "nthreads", value_name = "N", default_value = "1", value_parser = Flag(lenient::within::<1, 1024>))]
    pub threads: usize,
    /// Ranks of each thread; a node's rank i uses GPU i modulo the number of GPUs
    /// [default: 1, or what the schedule needs]
    #[arg(short = 'g', long = "ngpus", value_name = "N", value_parser = Flag(lenient::within::<1, 1024>))]
    pub ranks_per_thread: Option<usize>,
    /// The first size
    #[arg(short = 'b', long = "minbytes", value_name = "SIZE", default_value = "32M", value_parser = parse::size)]
    pub min_bytes: usize,
    /// The largest size
    #[arg(short = 'e', long = "maxbytes", aliases = ["ma", "max"], value_name = "SIZE", default_value = "32M", value_parser = parse::size)]
    pub max_bytes: usize,
    /// Added to each size to get the next
    #[arg(short = 'i', long = "stepbytes", value_name = "SIZE", default_value = "1M", value_parser = parse::size)]
    pub step_bytes: usize,
    /// Above 1, multiplies each size to get the next, in place of -i
    #[arg(short = 'f', long = "stepfactor", value_name = "N", default_value = "1", value_parser = Flag(count))]
    pub step_factor: usize,
    /// Timed iterations [default: 20]
    #[arg(short = 'n', long = "iters", value_name = "N", value_parser = Flag(lenient::within::<1, LARGEST>))]
    pub iterations: Option<usize>,
    /// Calls in each iteration
    #[arg(short = 'm', long = "agg_iters", value_name = "N", default_value = "1", value_parser = Flag(lenient::within::<1, 65536>))]
    pub calls_per_iteration: usize,
    /// Untimed iterations at each size
    #[arg(short = 'w', long = "warmup_iters", value_name = "N", default_value = "1", value_parser = Flag(count))]
    pub warm_ups: usize,
    /// Repeats of the sweep; 0 is forever
    #[arg(short = 'N', long = "run_cycles", value_name = "N", default_value = "1", value_parser = Flag(count))]
    pub cycles: usize,
    /// Checked calls for each size and placement
    #[arg(short = 'c', long = "check", value_name = "N", default_value = "1", value_parser = Flag(count))]
    pub checks: usize,
    /// sum, prod, max, min, avg, mulsum or all
    #[arg(short = 'o', long = "op", value_name = "OP", default_value = "sum", value_parser = Flag(|text| Ok(parse::or_all(text, &OpName::ALL, OpName::Sum))))]
    pub operator: OrAll<OpName>,
    /// int8, uint8, int32, uint32, int64, uint64, half, float, double, bfloat16, f8e4m3, f8e5m2
    /// or all
    #[arg(short = 'd', long = "datatype", value_name = "TYPE", default_value = "float", value_parser = Flag(|text| Ok(parse::or_all(text, &DataType::ALL, DataType::F32))))]
    pub data_type: OrAll<DataType>,
    /// The root; -1 or all is each in turn [default: 0, or the schedule's]
    #[arg(short = 'r', long, alias = "ro", value_name = "RANK", value_parser = Flag(parse::root))]
    pub root: Option<OrAll<usize>>,
    /// 2: wait for the ranks after each iteration; 1 or 3: then also for all threads and processes
    #[arg(short = 'z', long, alias = "b", value_name = "MODE", default_value = "0", value_parser = Flag(mode::<3, 2>))]
    pub blocking: usize,
    /// Capture the iterations in one CUDA graph for each rank, and time this many replays
    #[arg(short = 'G', long = "cudagraph", value_name = "N", default_value = "0", value_parser = Flag(count))]
    pub replays: usize,
    /// 1: show the time it takes to enqueue a call on a thread's ranks
    #[arg(short = 'C', long = "report_cputime", value_name = "0|1", default_value = "0", action = ArgAction::Set, value_parser = switch())]
    pub cpu_time: bool,
    /// 1: add the date and time (UTC) to each row
    #[arg(short = 'S', long = "report_timestamps", value_name = "0|1", default_value = "0", action = ArgAction::Set, value_parser = switch())]
    pub timestamps: bool,
    /// 1: print the memory that oxccl holds for each rank
    #[arg(short = 'M', long, value_name = "0|1", default_value = "0", action = ArgAction::Set, value_parser = switch())]
    pub memory: bool,
    /// The deadline of each wait; 0 leaves it to OXCCL_TIMEOUT
    #[arg(short = 'T', long, alias = "t", value_name = "SECONDS", default_value = "0", value_parser = Flag(count))]
    pub timeout: usize,
    /// Also write everything as JSON
    #[arg(short = 'J', long = "output_file", value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Shift the buffers by this many elements
    #[arg(short = 'u', long, value_name = "N", default_value = "0", value_parser = Flag(lenient::within::<0, 65536>))]
    pub unalign: usize,
    /// How the threads' and processes' times combine: 0 first, 1 mean, 2 least, 3 most
    #[arg(short = 'a', long, value_name = "MODE", default_value = "1", value_parser = Flag(mode::<3, 1>))]
    pub average: usize,
    /// 1 or 2: take the buffers from oxccl's allocator, which lets calls between processes be direct.
    /// In compare, 1 also registers them with NCCL, and 2 takes NCCL's symmetric windows instead
    #[arg(short = 'R', long = "local_register", alias = "l", value_name = "MODE", default_value = "0", value_parser = Flag(mode::<2, 1>))]
    pub register: usize,
    /// 1: create each rank from a thread of its own, as happens under a launcher
    #[arg(short = 'p', long = "parallel_init", value_name = "0|1", default_value = "0", action = ArgAction::Set, value_parser = switch())]
    pub parallel_init: bool,
    /// 1: use CUDA's null stream
    #[arg(short = 'y', long = "stream_null", value_name = "0|1", default_value = "0", action = ArgAction::Set, value_parser = switch())]
    pub null_stream: bool,
    /// 1: time each iteration, and add the least, the greatest, the 99th percentile and the
    /// variation to the rows of bench
    #[arg(short = 'I', long = "per_iter_timing", value_name = "0|1", default_value = "0", action = ArgAction::Set, value_parser = Flag(mode::<1, 0>).map(|mode| mode == 1))]
    pub times_iterations: bool,
    /// Leave this many iterations out of the figures of -I
    #[arg(short = 'K', long = "per_iter_skip", value_name = "N", default_value = "0", value_parser = Flag(count))]
    pub skipped_iterations: usize,
    /// Stock NCCL's CTA policy, in compare: 0 default, 1 efficiency, 2 zero
    #[arg(short = 'x', long = "cta_policy", value_name = "POLICY", value_parser = Flag(mode::<2, 0>))]
    pub cta_policy: Option<usize>,
    /// Ignored: it selects a kernel of nccl-tests' own in place of the library
    #[arg(short = 'D', long = "device_implementation", value_name = "N", default_value = "0", value_parser = Flag(count))]
    pub device_kernel: usize,
    /// Ignored: it sets the blocks of that kernel
    #[arg(short = 'V', long = "device_cta_count", value_name = "N", value_parser = Flag(count))]
    pub device_blocks: Option<usize>,

    /// Where the ranks run; auto is cuda if there is a GPU
    #[arg(long, default_value = "auto", help_heading = OURS)]
    pub backend: Backend,
    /// Use this at every size: a file, - for standard input, or a built-in (ring, tree, allpairs,
    /// oneshot or hierarchical). compare takes several, and sets them against each other
    #[arg(long = "schedule", value_name = "FILE|NAME", help_heading = OURS)]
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

impl Options {
    /// Refuses flags that contradict each other.
    pub fn validate(&self) -> Result<()> {
        let (min, max) = (self.min_bytes, self.max_bytes);
        ensure!(min <= max, "-b ({min} bytes) is above -e ({max} bytes)");
        ensure!(
            self.step_factor > 1 || self.step_bytes > 0 || min == max,
            "with -i 0 the sizes never reach -e"
        );
        ensure!(
            self.device_kernel == 0 || self.register == 2,
            "-D needs -R 2, as in nccl-tests"
        );
        Ok(())
    }

    /// Turns off the flags that cannot apply, and returns a notice for each. `has_stream_each` says
    /// whether the null streams would keep the ranks of a process apart.
    pub fn settle(&mut self, has_gpus: bool, has_stream_each: bool) -> Vec<String> {
        let mut notices = Vec::new();
        let mut ignores = |applies: bool, flag: &str, reason: &str| {
            notices.extend(applies.then(|| format!("{flag} is ignored: {reason}")));
            applies
        };
        let no_gpu = "it needs a GPU, and this is the host backend";
        if ignores(!has_gpus && self.replays > 0, "-G", no_gpu) {
            self.replays = 0;
        }
        ignores(!has_gpus && self.register > 0, "-R", no_gpu);
        let has_graphs = self.replays > 0;
        for (is_unfit, reason) in [
            (!has_gpus, no_gpu),
            (has_graphs, "-G cannot capture the null stream"),
            (!has_stream_each, "ranks on one stream would deadlock"),
        ] {
            self.null_stream &= !ignores(self.null_stream && is_unfit, "-y", reason);
        }
        let reason = "nothing can wait inside the graphs of -G";
        if ignores(has_graphs && self.blocking > 0, "-z", reason) {
            self.blocking = 0;
        }
        let reason = "the graphs of -G are timed as a whole";
        self.times_iterations &= !ignores(has_graphs && self.times_iterations, "-I", reason);
        let skips_all = self.skipped_iterations >= self.iterations.unwrap_or(ITERATIONS);
        let is_unfit = self.skipped_iterations > 0 && (skips_all || !self.times_iterations);
        if ignores(is_unfit, "-K", "it needs -I 1, and must be below -n") {
            self.skipped_iterations = 0;
        }
        let reason = "the library's calls are timed, not a kernel of nccl-tests' own";
        ignores(self.device_kernel > 0, "-D", reason);
        ignores(self.device_blocks.is_some(), "-V", reason);
        if self.cta_policy.is_some() {
            notices.push("-x has no effect on oxccl, which has no CTA policy".into());
        }
        if !has_gpus && self.times_iterations && self.blocking == 0 {
            self.blocking = 2;
            notices.push("-I turns on -z 2: the host backend has no CUDA events".into());
        }
        notices
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    fn on_gpus(flags: &str, has_stream_each: bool) -> (Options, String) {
        let words = ["bench", "all_reduce"].into_iter().chain(flags.split(' '));
        let mut options = Options::parse_from(words);
        let notices = options.settle(true, has_stream_each);
        let flags = notices.iter().map(|notice| &notice[..2]);
        (options, flags.collect())
    }

    #[test]
    fn on_gpus_a_flag_gives_way_only_to_graphs_or_to_a_shared_stream() {
        let state = |it: &Options| (it.null_stream, it.blocking, it.times_iterations);
        let (options, ignored) = on_gpus("-y 1 -z 3 -I 1 -K 2 -R 1", true);
        assert_eq!((state(&options), &ignored[..]), ((true, 3, true), ""));
        let (options, ignored) = on_gpus("-y 1 -z 3 -I 1 -K 2 -G 5", true);
        assert_eq!((state(&options), options.replays), ((false, 0, false), 5));
        assert_eq!(ignored, "-y-z-I-K");
        let (options, ignored) = on_gpus("-y 1 -I 1", false);
        assert_eq!((state(&options), &ignored[..]), ((false, 0, true), "-y"));
    }
}
