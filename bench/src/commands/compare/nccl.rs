//! `compare` against NCCL: a line for each size and placement, then geometric means.

use anyhow::Result;
use serde_json::{Map, json};

use super::baselines::Baselines;
use crate::Status;
use crate::harness::implementation::oxccl::{Implementation, Oxccl};
use crate::harness::job::Job;
use crate::harness::runner::Harness;
use crate::output::comparison::page::{Page, way};
use crate::output::comparison::ratios::Ratios;
use crate::output::report::{self, Cell, Report, fitted};

/// One job through both libraries.
struct Comparison {
    ours: Cell,
    default: Cell,
    /// The fastest of the default and the variants, and its label.
    best: (Cell, String),
}

/// Runs the sweep and prints it. With `best`, NCCL's fastest variant gets columns too.
pub fn print(
    harness: &mut Harness,
    ours: &mut Oxccl,
    baselines: &mut Baselines,
    best: bool,
    report: &mut Report,
    page: &mut Page,
) -> Result<Status> {
    let sweep = harness.sweep;
    titles(report, best, sweep.options.cpu_time)?;
    let mut means = vec![[Ratios::default(), Ratios::default()]; sweep.placements().len()];
    sweep.for_each_row(|job| {
        let mut row = report.open_row(harness, ours, job)?;
        for (index, ratios) in means.iter_mut().enumerate() {
            let job = job.placed(sweep.placements()[index]);
            let comparison = compare(harness, ours, baselines, &job)?;
            let (fastest, variant) = &comparison.best;
            let [ratio, best_ratio] =
                [&comparison.default, fastest].map(|nccl| nccl.time() / comparison.ours.time());
            let place = job.place();
            let mut text = format!(
                "  {place:>5}{}{}  {}",
                comparison.ours.columns(),
                comparison.default.columns(),
                fitted(ratio, 6)
            );
            let mut json = json!({
                "oxccl": comparison.ours.json(&job),
                "nccl": comparison.default.json(&job),
                "ratio": ratio,
            });
            let choice = &row.choices[index];
            page.add(
                &job,
                0,
                "oxccl",
                &comparison.ours,
                format!("{}, {}", choice.algorithm, way(choice)),
            );
            page.add(
                &job,
                1,
                "NCCL",
                &comparison.default,
                "its own choice".into(),
            );
            if best {
                page.add(&job, 2, "NCCL at its best", fastest, variant.clone());
                text += &format!(
                    "{}  {}  {variant:>11}",
                    fastest.columns(),
                    fitted(best_ratio, 6)
                );
                json["nccl_best"] = fastest.json(&job);
                json["best_ratio"] = json!(best_ratio);
                json["best_variant"] = json!(variant);
            }
            report.print(&job, &text, &row.choices[index..=index])?;
            row.json[report::placement_key(job.placement)] = json;
            // An empty call runs nothing in either library.
            if job.bytes() > 0 {
                ratios[0].add(ratio);
                ratios[1].add(best_ratio);
            }
        }
        report.close_row(row);
        Ok(())
    })?;

    let status = report.print_verdict(harness)?;
    let against = [
        ("NCCL", "geometric_mean"),
        ("best NCCL", "best_geometric_mean"),
    ];
    for (index, (baseline, name)) in against.into_iter().enumerate().take(1 + usize::from(best)) {
        let mut json = Map::new();
        for (&placement, ratios) in sweep.placements().iter().zip(&means) {
            let mean = ratios[index].print([baseline, "oxccl"], placement)?;
            json.insert(report::placement_key(placement).into(), mean);
        }
        report.json[name] = json.into();
    }
    for refusal in &baselines.refused {
        say!("# NCCL refused {refusal}")?;
    }
    report.json["refused_variants"] = json!(baselines.refused);
    Ok(status)
}

fn compare(
    harness: &mut Harness,
    ours: &mut Oxccl,
    baselines: &mut Baselines,
    job: &Job,
) -> Result<Comparison> {
    let shortlist = baselines.shortlist(harness, job)?;
    let variants = baselines.variants.iter_mut().enumerate();
    let variants =
        variants.filter_map(|(index, variant)| shortlist.contains(&index).then_some(variant));
    let mut labels = vec![""];
    let mut implementations: Vec<&mut dyn Implementation> = vec![ours];
    for baseline in [&mut baselines.default].into_iter().chain(variants) {
        labels.push(&baseline.label);
        implementations.push(&mut *baseline.implementation);
    }
    let samples = harness.measure(&mut implementations, job)?;
    let cpu_time = harness.sweep.options.cpu_time;
    let mut cells: Vec<_> = samples
        .iter()
        .map(|samples| Cell::new(samples, cpu_time))
        .collect();
    let fastest = (1..cells.len()).min_by(|&a, &b| cells[a].time().total_cmp(&cells[b].time()));
    let fastest = fastest.unwrap_or(1);
    for index in (0..cells.len()).filter(|&index| index <= 1 || index == fastest) {
        cells[index].wrong = harness.check(implementations[index], job)?;
    }
    Ok(Comparison {
        ours: cells[0].clone(),
        default: cells[1].clone(),
        best: (cells[fastest].clone(), labels[fastest].into()),
    })
}

fn titles(report: &Report, best: bool, cpu_time: bool) -> Result<()> {
    let names = Cell::titles;
    let mut titles = format!("  place{}{}   ratio", names("oxccl"), names("NCCL"));
    let unit = Cell::units();
    let mut units = format!("{:7}{unit}{unit}", "");
    if best {
        titles += &format!("{}   ratio      variant", names("best"));
        units += &format!("{:8}{unit}", "");
    }
    let time = if cpu_time { "enqueue time" } else { "time" };
    say!("# A ratio is NCCL's {time} over oxccl's: above 1, oxccl is faster\n#")?;
    report.titles(&titles, &units)
}
