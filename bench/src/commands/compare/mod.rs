//! The `compare` command: one sweep through oxccl and stock NCCL, or through several schedules.

mod baselines;
mod nccl;
mod schedules;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use oxccl::Collective;

use crate::cli::{Backend, Operation, Options, Status};

#[derive(Args)]
// Long flags may be abbreviated, as in nccl-tests.
#[command(infer_long_args = true)]
pub struct CompareOptions {
    #[command(flatten)]
    shared: Options,
    /// Also write a page with charts, which needs nothing but a browser
    #[arg(long, value_name = "PAGE")]
    html: Option<PathBuf>,
    /// Stock NCCL's library, or its folder [default: the loader's, or else a pip wheel's]
    #[arg(long, value_name = "PATH", help_heading = "NCCL")]
    nccl: Option<PathBuf>,
    /// Also find NCCL's fastest among its algorithms, protocols and symmetric windows
    #[arg(long, help_heading = "NCCL")]
    best: bool,
}

pub fn run(compare: &CompareOptions) -> Result<Status> {
    let (options, html) = (&compare.shared, compare.html.as_deref());
    ensure!(
        options.operation != Operation::Collective(Collective::Custom),
        "a custom schedule has no rival that computes the same; `oxccl bench` runs it"
    );
    ensure!(
        html.is_none() || (options.cycles > 0 && !options.cpu_time),
        "--html draws the times of whole calls when the run ends: leave out -C and -N 0"
    );
    if options.schedules.len() > 1 {
        ensure!(
            !compare.best && compare.nccl.is_none(),
            "several schedules are set against each other, not against NCCL: leave out --best and --nccl"
        );
        return schedules::run(options, html);
    }
    ensure!(
        options.backend != Backend::Host,
        "NCCL runs only on GPUs: with --backend host, compare needs several --schedule flags"
    );
    nccl::run(options, html, compare.nccl.as_deref(), compare.best)
}
