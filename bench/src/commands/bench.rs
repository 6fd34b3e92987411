//! The `bench` command: the table of nccl-tests.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use oxccl::Settings;
use oxccl::algorithms::Placement;
use serde_json::json;

use super::setup::prepare_sweep;
use crate::cli::traffic::{Matrix, Traffic};
use crate::cli::{OURS, Operation, Options, Status, lenient};
use crate::harness::{Case, Harness, Oxccl};
use crate::output::columns::{NOT_APPLICABLE, comment, figures, fitted, wrong_text};
use crate::output::files::Output;
use crate::output::report::{Report, WhatRan, iterations, placement_key, verdict};
use crate::output::trace;

const PRINT_SUMMARY: &str = "NCCL_TESTS_ALLTOALLV_PRINT_SUMMARY";

#[derive(Args)]
// Long flags may be abbreviated, as in nccl-tests.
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
    let (mut sweep, mut outputs) = prepare_sweep(options, Settings::from_env()?, None)?;
    sweep.shows_iterations = true;
    let claim = |path| trace::claim(path, &mut sweep, &mut outputs);
    let trace_file = bench.trace.as_deref().map(claim).transpose()?;
    let least_bandwidth = least_bandwidth();
    let mut harness = Harness::open(&mut sweep, 1)?;
    let mut ours = harness.start_oxccl(&harness.sweep.settings)?;
    let mut report = Report::begin(&harness, &ours, outputs)?;
    let outcome = table(&mut harness, &mut ours, &mut report, trace_file)
        .and_then(|bandwidth| summary(&harness, &mut report, bandwidth, least_bandwidth));
    report.finish(&harness, &ours, outcome)
}

/// The average bus bandwidth below which nccl-tests fails a run, if the user has set one.
fn least_bandwidth() -> Option<f64> {
    let wanted = lenient::variable("NCCL_TESTS_MIN_BW", lenient::real);
    wanted.filter(|&wanted| wanted != -1.0).map(|it| 0.9 * it)
}

/// The fields of one placement, with those of `-I` if there are any.
fn columns<T: AsRef<str>>(figures: [T; 4], iterations: Option<[T; 4]>) -> String {
    let fields = figures.into_iter().chain(iterations.into_iter().flatten());
    let fields = fields.zip([7, 6, 6, 6, 7, 7, 7, 7]);
    String::from_iter(fields.map(|(field, width)| format!("  {:>width$}", field.as_ref())))
}

fn titles(report: &Report, options: &Options) -> Result<()> {
    let time = if options.cpu_time { "cputime" } else { "time" };
    let more = |fields| options.times_iterations.then_some(fields);
    let names = columns([time, "algbw", "busbw", "#wrong"], more(iterations::TITLES));
    let units = columns(["(us)", "(GB/s)", "(GB/s)", ""], more(iterations::UNITS));
    let width = names.len() - 2;
    say!("#\n#{:>74}{:>width$}", "out-of-place", "in-place")?;
    // nccl-tests ends this line with a blank too.
    report.titles_with(&names.repeat(2), &units.repeat(2), " ")
}

/// What the rows so far have left for the lines below them.
struct Footer {
    trace_file: Option<Output>,
    /// The footer's line about the trace.
    traced: Option<String>,
    ran: WhatRan,
    /// Whether each row of `alltoallv` is followed by each rank's figures.
    lists_ranks: bool,
    bus_total: f64,
    cells: f64,
}

/// Prints the table, and returns the average bus bandwidth.
fn table(
    harness: &mut Harness,
    ours: &mut Oxccl,
    report: &mut Report,
    trace_file: Option<Output>,
) -> Result<f64> {
    let sweep = harness.sweep;
    titles(report, &sweep.options)?;
    let read = |text: &str| lenient::integer(text, 10);
    let summary = lenient::variable(PRINT_SUMMARY, read);
    let mut table = Footer {
        trace_file,
        traced: None,
        ran: WhatRan::default(),
        lists_ranks: summary.unwrap_or(0) != 0,
        bus_total: 0.0,
        cells: 0.0,
    };
    for _ in sweep.cycles() {
        for mut series in sweep.series() {
            let outcome = series.try_for_each(|case| table.row(harness, ours, report, case));
            outcome.and(table.ran.print())?;
        }
    }
    table.traced.map(comment).transpose()?;
    Ok(table.bus_total / table.cells.max(1.0))
}

impl Footer {
    fn row(
        &mut self,
        harness: &mut Harness,
        ours: &mut Oxccl,
        report: &mut Report,
        case: Case,
    ) -> Result<()> {
        let (sweep, options) = (harness.sweep, &harness.sweep.options);
        let mut row = report.open_row(harness, ours, case)?;
        let (mut text, mut times) = (String::new(), Vec::new());
        for placement in [Placement::OutOfPlace, Placement::InPlace] {
            if !sweep.placements().contains(&placement) {
                let absent = [NOT_APPLICABLE; 4];
                text += &columns(absent, options.times_iterations.then_some(absent));
                continue;
            }
            let (case, key) = (case.placed(placement), placement_key(placement));
            let mut cell = (harness.measure(harness.rounds, &mut [ours], &case)?).remove(0);
            let (more_fields, per_iteration) = (options.times_iterations)
                .then(|| iterations::figures(&harness.iteration_times, options.skipped_iterations))
                .unzip();
            // Only the first placement is traced: the pause before the second would dwarf both.
            if let Some(file) = self.trace_file.take() {
                self.traced = Some(trace::write(&file, harness, ours, &case)?);
            }
            cell.wrong = harness.check(ours, &case)?;
            let (algorithm, bus) = cell.bandwidths(&case);
            let [algorithm, bus_text] = [algorithm, bus].map(|rate| fitted(rate, 6));
            let fields = [
                fitted(cell.time(), 7),
                algorithm,
                bus_text,
                wrong_text(&cell),
            ];
            text += &columns(fields, more_fields);
            row.json[key] = figures(&cell, &case);
            if let Some(per_iteration) = per_iteration {
                row.json[format!("{key}_per_iter")] = per_iteration;
            }
            times.push(cell.median.time);
            self.bus_total += bus;
            self.cells += 1.0;
        }
        report.print_with(&case, &text, "")?;
        if let (Operation::AllToAllV(traffic), true) = (case.operation, self.lists_ranks) {
            times
                .into_iter()
                .try_for_each(|time| list_ranks(&case, traffic, time))?;
        }
        self.ran.note(&case, &row.choices);
        report.close_row(row);
        Ok(())
    }
}

/// Prints what each rank of an `alltoallv` has moved, with the keys of nccl-tests.
fn list_ranks(case: &Case, traffic: Traffic, microseconds: f64) -> Result<()> {
    let (ranks, share) = (case.ranks, case.count * case.data_type.size());
    let (mode, facts) = match traffic {
        Traffic::Spread(spread) => (
            "generated",
            format!("total_bytes={} spread={spread:.3}", ranks * share),
        ),
        Traffic::Matrix(Matrix { bytes, scale, .. }) => (
            "matrix",
            format!("matrix_dim={} scale={scale:.3}", bytes.len()),
        ),
    };
    say!("# {PRINT_SUMMARY}: mode={mode} nranks={ranks} {facts} time_usec={microseconds:.2}")?;
    for rank in 0..ranks {
        let bytes = |pair| traffic.bytes(pair, ranks, share);
        let sent: usize = (0..ranks).map(|peer| bytes((rank, peer))).sum();
        let received: usize = (0..ranks).map(|peer| bytes((peer, rank))).sum();
        let (algorithm, bus) = case.bandwidths(sent.max(received), microseconds);
        say!(
            "#   rank={rank} send_bytes={sent} recv_bytes={received} alg_bw={algorithm:.2} bus_bw={bus:.2}"
        )?;
    }
    Ok(())
}

fn summary(
    harness: &Harness,
    report: &mut Report,
    bandwidth: f64,
    least: Option<f64>,
) -> Result<Status> {
    let status = report.print_verdict(harness)?;
    let okay = least.map(|least| bandwidth >= least);
    let verdict = okay.map_or(String::new(), |okay| format!(" {}", verdict(okay)));
    say!("# Avg bus bandwidth    : {bandwidth:.4}{verdict}")?;
    report.json["average_bus_bandwidth"] = json!({
        "bandwidth": bandwidth,
        "okay": okay.map_or("unchecked".into(), |okay| okay.to_string()),
    });
    Ok(match okay {
        Some(false) => Status::WrongValues,
        _ => status,
    })
}
