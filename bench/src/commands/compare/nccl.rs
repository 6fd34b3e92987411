//! `compare` against NCCL: a line for each size and placement, then geometric means.

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::path::Path;

use anyhow::{Context, Result, bail};
use oxccl::Settings;
use serde_json::json;

use super::baselines::Baselines;
use crate::cli::{COMPARE_ROUNDS, Options, Status};
use crate::commands::setup::prepare_sweep;
use crate::harness::machine::devices::{self, Gpus};
use crate::harness::nccl::{Api, ensure_usable, environment};
use crate::harness::{Case, Harness, Implementation, Measurement, Oxccl};
use crate::output::columns::{comment, figures, protocol_and_blocks, side_by_side};
use crate::output::comparison::Ratios;
use crate::output::report::{Report, placement_key};

/// Compares oxccl with the stock NCCL at `nccl`, or else with the one that is found.
pub fn run(
    options: &Options,
    html: Option<&Path>,
    nccl: Option<&Path>,
    best: bool,
) -> Result<Status> {
    let library = nccl.map(Api::file_at);
    let (mut sweep, mut outputs) = prepare_sweep(options, Settings::from_env()?, library)?;
    let gpus = Gpus::open(&sweep.team, sweep.local_ranks())
        .context("compare needs an NVIDIA GPU and its driver, or else several --schedule flags");
    let variables = gpus.as_ref().map(|gpus| environment::adapt(gpus, &sweep));
    let variables = variables.unwrap_or_default();
    let (gpus, api) = match (gpus, Api::find(nccl)) {
        (Err(no_gpu), Err(no_nccl)) => bail!("{no_gpu:#}\n{no_nccl:#}"),
        (gpus, api) => (gpus?, api?),
    };
    ensure_usable(&api, &gpus)?;
    outputs.page = outputs.claim_in_leader(html)?;

    // Both libraries get the same buffers, and NCCL's windows need them from its allocator.
    let has_windows = options.register == 2 || (best && api.register_window.is_some());
    let allocate = |context: &_, bytes| match has_windows {
        true => api.allocate(bytes),
        false => devices::allocate(options, context, bytes),
    };
    let harness = Harness::new(&mut sweep, Some(gpus), &allocate, COMPARE_ROUNDS)?;
    // Freeing memory or code waits for the GPU, where a failure may have left NCCL spinning.
    let mut harness = ManuallyDrop::new(harness);
    let mut ours = ManuallyDrop::new(harness.start_oxccl(&harness.sweep.settings)?);
    let mut report = Report::begin(&harness, &ours, outputs)?;
    let outcome = describe(&api, &variables, &mut report).and_then(|()| {
        let machine = harness.machine.gpu().context("NCCL runs only on GPUs")?;
        let mut baselines = Baselines::new(&api, machine, harness.sweep, best)?;
        print(&mut harness, &mut ours, &mut baselines, best, &mut report)
    });

    report.finish(&harness, &ours, outcome)
}

/// Adds NCCL's version and variables to the header.
fn describe(api: &Api, variables: &[(&str, String)], report: &mut Report) -> Result<()> {
    let (version, path) = (api.version_text(), api.path.display().to_string());
    comment(format!("NCCL {version}: {path}"))?;

    for (name, value) in variables {
        comment(format!("NCCL sees {name}={value}"))?;
    }
    let seen = BTreeMap::from_iter(variables.iter().cloned());
    report.json["nccl_version"] = json!(api.version);
    report.json["nccl"] = json!({ "version": version, "path": path, "variables": seen });
    Ok(())
}

/// Runs the sweep and prints it. With `best`, NCCL's fastest variant gets columns too.
pub fn print(
    harness: &mut Harness,
    ours: &mut Oxccl,
    baselines: &mut Baselines,
    best: bool,
    report: &mut Report,
) -> Result<Status> {
    let sweep = harness.sweep;
    titles(report, best, sweep.options.cpu_time)?;
    let mut means = vec![[Ratios::default(), Ratios::default()]; sweep.placements().len()];
    for case in sweep.rows() {
        let mut row = report.open_row(harness, ours, case)?;
        for (index, ratios) in means.iter_mut().enumerate() {
            let case = case.placed(sweep.placements()[index]);
            let ([oxccl, default, fastest], variant) = compare(harness, ours, baselines, &case)?;
            let [ratio, best_ratio] = [&default, &fastest].map(|nccl| nccl.time() / oxccl.time());
            let mut text = side_by_side(&[&oxccl, &default], Some(ratio));
            let mut json = json!({
                "oxccl": figures(&oxccl, &case),
                "nccl": figures(&default, &case),
                "ratio": ratio,
            });
            let choice = &row.choices[index];
            let how = protocol_and_blocks(&row.choices[index..=index]);
            let ran = format!("{}, {how}", choice.algorithm);
            report.page.add(&case, 0, "oxccl", &oxccl, ran);
            report
                .page
                .add(&case, 1, "NCCL", &default, "its own choice".into());
            if best {
                report
                    .page
                    .add(&case, 2, "NCCL at its best", &fastest, variant.clone());
                text += &side_by_side(&[&fastest], Some(best_ratio));
                text += &format!("  {variant:>11}");
                json["nccl_best"] = figures(&fastest, &case);
                json["best_ratio"] = json!(best_ratio);
                json["best_variant"] = json!(variant);
            }
            report.print(&case, &text, choice)?;
            row.json[placement_key(case.placement)] = json;
            // An empty call runs nothing in either library.
            if case.bytes() > 0 {
                ratios[0].add(ratio);
                ratios[1].add(best_ratio);
            }
        }
        report.close_row(row);
    }

    let status = report.print_verdict(harness)?;
    let against = [
        ("NCCL", "geometric_mean"),
        ("best NCCL", "best_geometric_mean"),
    ];
    for (index, (baseline, name)) in against.into_iter().enumerate().take(1 + usize::from(best)) {
        for (&placement, ratios) in sweep.placements().iter().zip(&means) {
            report.json[name][placement_key(placement)] =
                ratios[index].print([baseline, "oxccl"], placement)?;
        }
    }
    for refusal in &baselines.refused {
        say!("# NCCL refused {refusal}")?;
    }
    report.json["refused_variants"] = json!(baselines.refused);
    Ok(status)
}

/// Times one case in oxccl, NCCL as the user has set it up, and the fastest of that and its variants.
/// Also gives the label of the fastest.
fn compare(
    harness: &mut Harness,
    ours: &mut Oxccl,
    baselines: &mut Baselines,
    case: &Case,
) -> Result<([Measurement; 3], String)> {
    let mut labels = vec![""];
    let mut implementations: Vec<&mut dyn Implementation> = vec![ours];
    for baseline in baselines.shortlist(harness, case)? {
        labels.push(&baseline.label);
        implementations.push(&mut *baseline.implementation);
    }
    let mut cells = harness.measure(harness.rounds, &mut implementations, case)?;
    let fastest = (1..cells.len()).min_by(|&a, &b| cells[a].time().total_cmp(&cells[b].time()));
    let fastest = fastest.unwrap_or(1);
    for index in (0..cells.len()).filter(|&index| index <= 1 || index == fastest) {
        cells[index].wrong = harness.check(implementations[index], case)?;
    }
    let timed = [0, 1, fastest].map(|index| cells[index].clone());
    Ok((timed, labels[fastest].into()))
}

fn titles(report: &Report, best: bool, cpu_time: bool) -> Result<()> {
    let time = if cpu_time { "enqueue time" } else { "time" };
    say!("# A ratio is NCCL's {time} over oxccl's: above 1, oxccl is faster\n#")?;
    match best {
        true => report.titles(&[&["oxccl", "NCCL"], &["best"]], "      variant"),
        false => report.titles(&[&["oxccl", "NCCL"]], ""),
    }
}
