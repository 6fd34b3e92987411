//! The `bench` command: the table of nccl-tests.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use oxccl::Settings;
use oxccl::algorithms::Placement;
use serde_json::json;

use crate::Status;
use crate::library::Ours;
use crate::machine::Machine;
use crate::options::{OURS, Options};
use crate::report::{self, Cell, NOT_APPLICABLE, Report, fitted};
use crate::rig::Rig;
use crate::sweep::Sweep;
use crate::trace::Tracer;

#[derive(Args)]
// As getopt does for nccl-tests.
#[command(infer_long_args = true)]
pub struct BenchOptions {
    #[command(flatten)]
    shared: Options,
    /// Write when each step of the last timed call started, waited and ended, for Perfetto.
    /// That call is out of place, unless --placement is `in`
    #[arg(long, value_name = "FILE", help_heading = OURS)]
    trace: Option<PathBuf>,
}

pub fn run(bench: &BenchOptions) -> Result<Status> {
    let options = &bench.shared;
    ensure!(
        options.schedules.len() <= 1,
        "bench takes one --schedule; `oxccl compare` takes several"
    );
    let mut sweep = Sweep::new(options, Settings::from_env()?)?;
    let tracer = bench
        .trace
        .as_ref()
        .map(|path| Tracer::new(path, &mut sweep));
    let tracer = tracer.transpose()?;
    let least_bandwidth = least_bandwidth()?;
    let machine = Machine::open(&mut sweep)?;
    let mut rig = Rig::new(&sweep, machine, 1)?;
    let mut ours = Ours::new(&rig.machine, &sweep)?;
    let mut report = Report::begin(&rig, &ours)?;
    let outcome = table(&mut rig, &mut ours, &mut report, tracer)
        .and_then(|bandwidth| summary(&rig, &mut report, bandwidth, least_bandwidth));
    report.finish(&rig, &ours, outcome)
}

/// The average bus bandwidth below which nccl-tests fails a run, if the user has set one.
fn least_bandwidth() -> Result<Option<f64>> {
    const NAME: &str = "NCCL_TESTS_MIN_BW";
    let Some(text) = env::var_os(NAME) else {
        return Ok(None);
    };
    let wanted = text.to_str().and_then(|text| text.parse::<f64>().ok());
    Ok(Some(
        0.9 * wanted.with_context(|| format!("{NAME} is not a number"))?,
    ))
}

fn columns(time: &str, algorithm: &str, bus: &str, wrong: &str) -> String {
    format!("  {time:>7}  {algorithm:>6}  {bus:>6}  {wrong:>6}")
}

/// Prints the table, and returns the average bus bandwidth.
fn table(
    rig: &mut Rig,
    ours: &mut Ours,
    report: &mut Report,
    mut tracer: Option<Tracer>,
) -> Result<f64> {
    let sweep = rig.sweep;
    let cpu_time = sweep.options.cpu_time;
    say!("#\n#{:>74}{:>31}", "out-of-place", "in-place")?;
    report.titles(
        &columns(
            if cpu_time { "cputime" } else { "time" },
            "algbw",
            "busbw",
            "#wrong",
        )
        .repeat(2),
        &columns("(us)", "(GB/s)", "(GB/s)", "").repeat(2),
    )?;
    let (mut total, mut cells, mut traced) = (0.0, 0.0, None);
    sweep.for_each_row(|job| {
        let mut row = report.open_row(rig, ours, job)?;
        let mut text = String::new();
        for placement in [Placement::OutOfPlace, Placement::InPlace] {
            if !sweep.placements().contains(&placement) {
                text += &columns(
                    NOT_APPLICABLE,
                    NOT_APPLICABLE,
                    NOT_APPLICABLE,
                    NOT_APPLICABLE,
                );
                continue;
            }
            let job = job.placed(placement);
            let mut cell = Cell::new(&rig.race(&mut [ours], &job)?[0], cpu_time);
            // Only the first placement: beside the pause between two calls, both would be specks.
            if let Some(tracer) = tracer.take() {
                traced = Some(tracer.write(rig, ours, &job)?);
            }
            cell.wrong = rig.check(ours, &job)?;
            let (algorithm, bus) = cell.bandwidths(&job);
            let time = fitted(cell.time(), 7);
            text += &columns(
                &time,
                &fitted(algorithm, 6),
                &fitted(bus, 6),
                &cell.wrong_text(),
            );
            row.json[report::placement_key(placement)] = cell.json(&job);
            total += bus;
            cells += 1.0;
        }
        report.print(&job, &text, &row.choices)?;
        report.close_row(row);
        Ok(())
    })?;
    if let Some(line) = traced {
        say!("# {line}")?;
    }
    Ok(total / cells)
}

fn summary(rig: &Rig, report: &mut Report, bandwidth: f64, least: Option<f64>) -> Result<Status> {
    let status = report.print_verdict(rig)?;
    let okay = least.map(|least| bandwidth >= least);
    let verdict = okay.map_or(String::new(), |okay| format!(" {}", report::verdict(okay)));
    say!("# Avg bus bandwidth    : {bandwidth:.4}{verdict}")?;
    report.json["average_bus_bandwidth"] = json!({
        "bandwidth": bandwidth,
        "okay": okay.map_or("unchecked".into(), |okay| okay.to_string()),
    });
    Ok(if okay == Some(false) {
        Status::WrongValues
    } else {
        status
    })
}
