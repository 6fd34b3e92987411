//! `compare` with several schedules: a line for each, with the first as the baseline.

use std::path::Path;

use anyhow::Result;
use oxccl::Settings;
use oxccl::algorithms::printable;
use serde_json::json;

use crate::cli::{COMPARE_ROUNDS, Options, Status};
use crate::commands::setup::prepare_sweep;
use crate::harness::{Harness, Implementation, Oxccl};
use crate::output::columns::{figures, protocol_and_blocks, side_by_side};
use crate::output::comparison::Ratios;
use crate::output::report::{Report, placement_key};

pub fn run(options: &Options, html: Option<&Path>) -> Result<Status> {
    let (mut sweep, mut outputs) = prepare_sweep(options, Settings::from_env()?, None)?;
    let settings = sweep.given.iter().map(|given| sweep.imposing(given));
    let settings: Vec<_> = settings.collect::<Result<_>>()?;
    outputs.page = outputs.claim_in_leader(html)?;
    // The communicators are dropped after the harness.
    let mut all = Vec::new();
    let mut harness = Harness::open(&mut sweep, COMPARE_ROUNDS)?;
    for settings in &settings {
        all.push(harness.start_oxccl(settings)?);
    }
    let mut report = Report::begin(&harness, &all[0], outputs)?;
    let outcome = table(&mut harness, &mut all, &mut report);
    if outcome.is_err() {
        all.iter().for_each(Oxccl::abort);
    }

    report.finish(&harness, &all[0], outcome)
}

fn table(harness: &mut Harness, all: &mut [Oxccl], report: &mut Report) -> Result<Status> {
    let (sweep, paths) = (harness.sweep, &harness.sweep.options.schedules);
    let files = Vec::from_iter(paths.iter().map(|path| path.display().to_string()));
    say!(
        "# A ratio is the time of {} over the line's own: above 1, the line is faster\n#",
        printable(&files[0])
    )?;
    report.titles(&[&["time"]], "")?;
    let mut means = vec![vec![Ratios::default(); all.len()]; sweep.placements().len()];
    for case in sweep.rows() {
        let mut row = report.open_row(harness, &mut all[0], case)?;
        for (&placement, ratios) in sweep.placements().iter().zip(&mut means) {
            let (case, mut lines) = (case.placed(placement), Vec::new());
            let call = harness.call(&case);
            let choices = all.iter_mut().map(|ours| ours.prepare(&case, &call));
            let choices: Vec<_> = choices.collect::<Result<_>>()?;
            let mut implementations: Vec<_> = all
                .iter_mut()
                .map(|it| it as &mut dyn Implementation)
                .collect();
            let cells = harness.measure(harness.rounds, &mut implementations, &case)?;
            let first = cells[0].time();
            for (index, (mut cell, choice)) in cells.into_iter().zip(&choices).enumerate() {
                cell.wrong = harness.check(implementations[index], &case)?;
                let ratio = first / cell.time();
                report.print(&case, &side_by_side(&[&cell], Some(ratio)), choice)?;
                let mut line = figures(&cell, &case);
                (line["schedule"], line["ratio"]) = (json!(files[index]), json!(ratio));
                (line["protocol"], line["blocks"]) =
                    (json!(choice.protocol.name()), json!(choice.blocks));
                lines.push(line);
                let ran = protocol_and_blocks(&choices[index..=index]);
                report.page.add(&case, index, &files[index], &cell, ran);
                if case.count > 0 {
                    ratios[index].add(ratio);
                }
            }
            row.json[placement_key(placement)] = json!({ "schedules": lines });
        }
        report.close_row(row);
    }
    let status = report.print_verdict(harness)?;

    for (&placement, ratios) in sweep.placements().iter().zip(&means) {
        let mut lines = Vec::new();
        for (file, ratios) in files.iter().zip(ratios).skip(1) {
            let mut line = ratios.print([&files[0], file], placement)?;
            line["schedule"] = json!(file);
            lines.push(line);
        }
        report.json["geometric_mean"][placement_key(placement)] = json!({ "schedules": lines });
    }
    Ok(status)
}
