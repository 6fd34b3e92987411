//! `compare` with several schedules: a line for each, with the first as the yardstick.

use anyhow::{Result, ensure};
use oxccl::Settings;
use oxccl::algorithms::printable;
use serde_json::{Map, json};

use super::{CompareOptions, ROUNDS};
use crate::Status;
use crate::harness::implementation::oxccl::{Implementation, Oxccl};
use crate::harness::machine::Machine;
use crate::harness::runner::Harness;
use crate::harness::sweep::Sweep;
use crate::output::comparison::page::Page;
use crate::output::comparison::ratios::Ratios;
use crate::output::report::{self, Cell, Report, fitted};

pub fn run(compare: &CompareOptions) -> Result<Status> {
    let options = &compare.shared;
    ensure!(
        !compare.best && compare.nccl.is_none(),
        "several schedules are set against each other, not against NCCL: leave out --best and --nccl"
    );
    let mut sweep = Sweep::new(options, Settings::from_env()?)?;
    let settings = options
        .schedules
        .iter()
        .map(|path| Ok(sweep.imposing(path)?.1));
    let settings: Vec<_> = settings.collect::<Result<_>>()?;
    let mut page = Page::new(compare.html.as_deref(), &mut sweep.outputs)?;
    let machine = Machine::open(&mut sweep)?;
    let start = |settings| Oxccl::with_settings(&machine, &sweep, settings);
    let mut all: Vec<_> = settings.iter().map(start).collect::<Result<_>>()?;
    let mut harness = Harness::new(&sweep, machine, ROUNDS)?;
    let mut report = Report::begin(&harness, &all[0])?;
    let outcome = table(&mut harness, &mut all, &mut report, &mut page);
    if outcome.is_err() {
        all.iter().for_each(Oxccl::abort);
    }
    let outcome = page.finish(&report.json, outcome);
    report.finish(&harness, &all[0], outcome)
}

fn table(
    harness: &mut Harness,
    all: &mut [Oxccl],
    report: &mut Report,
    page: &mut Page,
) -> Result<Status> {
    let (sweep, options) = (harness.sweep, &harness.sweep.options);
    let files: Vec<_> = (options
        .schedules
        .iter()
        .map(|path| path.display().to_string()))
    .collect();
    say!(
        "# A ratio is the time of {} over the line's own: above 1, the line is faster\n#",
        printable(&files[0])
    )?;
    let titles = format!("  place{}   ratio", Cell::titles("time"));
    report.titles(&titles, &format!("{:7}{}", "", Cell::units()))?;
    let mut means = vec![vec![Ratios::default(); all.len()]; sweep.placements().len()];
    sweep.for_each_row(|job| {
        let mut row = report.open_row(harness, &mut all[0], job)?;
        for (&placement, ratios) in sweep.placements().iter().zip(&mut means) {
            let (job, mut lines) = (job.placed(placement), Vec::new());
            let call = harness.call(&job);
            let choices = all.iter_mut().map(|ours| Ok(ours.prepare(&job, &call)?.0));
            let choices: Vec<_> = choices.collect::<Result<_>>()?;
            let mut implementations: Vec<_> = all
                .iter_mut()
                .map(|it| it as &mut dyn Implementation)
                .collect();
            let samples = harness.measure(&mut implementations, &job)?;
            let yardstick = Cell::new(&samples[0], options.cpu_time).time();
            for (index, choice) in choices.iter().enumerate() {
                let mut cell = Cell::new(&samples[index], options.cpu_time);
                cell.wrong = harness.check(implementations[index], &job)?;
                let ratio = yardstick / cell.time();
                let text = format!(
                    "  {:>5}{}  {}",
                    job.place(),
                    cell.columns(),
                    fitted(ratio, 6)
                );
                report.print(&job, &text, &choices[index..=index])?;
                let mut line = cell.json(&job);
                (line["schedule"], line["ratio"]) = (json!(files[index]), json!(ratio));
                (line["protocol"], line["blocks"]) =
                    (json!(choice.protocol.name()), json!(choice.blocks));
                lines.push(line);
                page.add(
                    &job,
                    index,
                    &files[index],
                    &cell,
                    crate::output::comparison::page::way(choice),
                );
                if job.count > 0 {
                    ratios[index].add(ratio);
                }
            }
            row.json[report::placement_key(placement)] = json!({ "schedules": lines });
        }
        report.close_row(row);
        Ok(())
    })?;
    let status = report.print_verdict(harness)?;
    let mut json = Map::new();
    for (&placement, ratios) in sweep.placements().iter().zip(&means) {
        let mut lines = Vec::new();
        for (file, ratios) in files.iter().zip(ratios).skip(1) {
            let mut line = ratios.print([&files[0], file], placement)?;
            line["schedule"] = json!(file);
            lines.push(line);
        }
        let key = report::placement_key(placement);
        json.insert(key.into(), json!({ "schedules": lines }));
    }
    report.json["geometric_mean"] = json.into();
    Ok(status)
}
