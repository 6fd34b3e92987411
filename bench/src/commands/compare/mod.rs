//! The `compare` command: one sweep through oxccl and stock NCCL, or through several schedules.

mod baselines;
mod nccl;
mod schedules;
#[cfg(test)]
mod tests;

use std::mem::ManuallyDrop;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use oxccl::{Collective, Settings};
use serde_json::{Map, json};

use self::baselines::Baselines;
use crate::Status;
use crate::cli::options::{Backend, Options};
use crate::harness::implementation::nccl::{Api, ensure_usable, environment};
use crate::harness::implementation::oxccl::Oxccl;
use crate::harness::job::Operation;
use crate::harness::machine::gpu::{self, Gpus};
use crate::harness::machine::{Devices, Machine};
use crate::harness::runner::Harness;
use crate::harness::sweep::Sweep;
use crate::output::comparison::page::Page;
use crate::output::report::{Report, comment};

const ROUNDS: usize = 5;

#[derive(Args)]
// As getopt does for nccl-tests.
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
    let options = &compare.shared;
    ensure!(
        options.operation != Operation::Collective(Collective::Custom),
        "a custom schedule has no rival that computes the same; `oxccl bench` runs it"
    );
    ensure!(
        compare.html.is_none() || (options.cycles > 0 && !options.cpu_time),
        "--html draws the times of whole calls when the run ends: leave out -C and -N 0"
    );
    if options.schedules.len() > 1 {
        return schedules::run(compare);
    }
    ensure!(
        options.backend != Backend::Host,
        "NCCL runs only on GPUs: with --backend host, compare needs several --schedule flags"
    );
    let library = compare.nccl.as_deref().map(Api::file_at);
    let mut sweep = Sweep::reading(library, options, Settings::from_env()?)?;
    let gpus = Gpus::open(&sweep)
        .context("compare needs an NVIDIA GPU and its driver, or else several --schedule flags");
    let variables = gpus.as_ref().map(|gpus| environment::adapt(gpus, &sweep));
    let variables = variables.unwrap_or_default();
    let (gpus, api) = match (gpus, Api::find(compare.nccl.as_deref())) {
        (Err(no_gpu), Err(no_nccl)) => bail!("{no_gpu:#}\n{no_nccl:#}"),
        (gpus, api) => (gpus?, api?),
    };
    ensure_usable(&api, &gpus)?;
    let mut page = Page::new(compare.html.as_deref(), &mut sweep.outputs)?;

    // Both libraries get the same buffers, and NCCL's windows need its own.
    let has_windows = options.register == 2 || (compare.best && api.register_window.is_some());
    let allocate = |context: &_, bytes| {
        if has_windows {
            api.allocate(bytes)
        } else {
            gpu::allocate(options, context, bytes)
        }
    };
    let machine = Machine::new(Devices::Gpus(gpus), &mut sweep, &allocate)?;
    // Freeing memory or code waits for the GPU, where a failure may have left NCCL spinning.
    let mut harness = ManuallyDrop::new(Harness::new(&sweep, machine, ROUNDS)?);
    let mut ours = ManuallyDrop::new(Oxccl::new(&harness.machine, &sweep)?);
    let mut report = Report::begin(&harness, &ours)?;
    let outcome = describe(&api, &variables, &mut report).and_then(|()| {
        let machine = harness.machine.gpu().context("NCCL runs only on GPUs")?;
        let mut baselines = Baselines::new(&api, machine, &sweep, compare.best)?;
        nccl::print(
            &mut harness,
            &mut ours,
            &mut baselines,
            compare.best,
            &mut report,
            &mut page,
        )
    });
    let outcome = page.finish(&report.json, outcome);
    report.finish(&harness, &ours, outcome)
}

fn describe(api: &Api, variables: &[(&str, String)], report: &mut Report) -> Result<()> {
    let (version, path) = (api.version_text(), api.path.display().to_string());
    comment(format!("NCCL {version}: {path}"))?;
    let mut seen = Map::new();
    for (name, value) in variables {
        comment(format!("NCCL sees {name}={value}"))?;
        seen.insert((*name).into(), json!(value));
    }
    report.json["nccl_version"] = json!(api.version);
    report.json["nccl"] = json!({ "version": version, "path": path, "variables": seen });
    Ok(())
}
