//! `compare` against NCCL: a line for each size and placement, then geometric means.

use anyhow::Result;
use serde_json::{Map, json};

use super::rivals::Rivals;
use crate::Status;
use crate::harness::implementation::oxccl::{Library, Ours};
use crate::harness::job::Job;
use crate::harness::runner::Rig;
use crate::output::comparison::page::{Page, way};
use crate::output::comparison::ratios::Ratios;
use crate::output::report::{self, Cell, Report, fitted};

/// One job through both libraries.
struct Duel {
    ours: Cell,
    default: Cell,
    /// The fastest of the default and the variants, and its label.
    best: (Cell, String),
}

/// Runs the sweep and prints it. With `best`, NCCL's fastest variant gets columns too.
pub fn print(
    rig: &mut Rig,
    ours: &mut Ours,
    rivals: &mut Rivals,
    best: bool,
    report: &mut Report,
    page: &mut Page,
) -> Result<Status> {
    let sweep = rig.sweep;
    titles(report, best, sweep.options.cpu_time)?;
    let mut means = vec![[Ratios::default(), Ratios::default()]; sweep.placements().len()];
    sweep.for_each_row(|job| {
        let mut row = report.open_row(rig, ours, job)?;
        for (index, ratios) in means.iter_mut().enumerate() {
            let job = job.placed(sweep.placements()[index]);
            let duel = duel(rig, ours, rivals, &job)?;
            let (fastest, variant) = &duel.best;
            let [ratio, best_ratio] =
                [&duel.default, fastest].map(|nccl| nccl.time() / duel.ours.time());
            let place = job.place();
            let mut text = format!(
                "  {place:>5}{}{}  {}",
                duel.ours.columns(),
                duel.default.columns(),
                fitted(ratio, 6)
            );
            let mut json = json!({
                "oxccl": duel.ours.json(&job),
                "nccl": duel.default.json(&job),
                "ratio": ratio,
            });
            let choice = &row.choices[index];
            page.add(
                &job,
                0,
                "oxccl",
                &duel.ours,
                format!("{}, {}", choice.algorithm, way(choice)),
            );
            page.add(&job, 1, "NCCL", &duel.default, "its own choice".into());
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

    let status = report.print_verdict(rig)?;
    let against = [
        ("NCCL", "geometric_mean"),
        ("best NCCL", "best_geometric_mean"),
    ];
    for (index, (rival, name)) in against.into_iter().enumerate().take(1 + usize::from(best)) {
        let mut json = Map::new();
        for (&placement, ratios) in sweep.placements().iter().zip(&means) {
            let mean = ratios[index].print([rival, "oxccl"], placement)?;
            json.insert(report::placement_key(placement).into(), mean);
        }
        report.json[name] = json.into();
    }
    for refusal in &rivals.refused {
        say!("# NCCL refused {refusal}")?;
    }
    report.json["refused_variants"] = json!(rivals.refused);
    Ok(status)
}

fn duel(rig: &mut Rig, ours: &mut Ours, rivals: &mut Rivals, job: &Job) -> Result<Duel> {
    let shortlist = rivals.shortlist(rig, job)?;
    let variants = rivals.variants.iter_mut().enumerate();
    let variants =
        variants.filter_map(|(index, variant)| shortlist.contains(&index).then_some(variant));
    let mut labels = vec![""];
    let mut libraries: Vec<&mut dyn Library> = vec![ours];
    for rival in [&mut rivals.default].into_iter().chain(variants) {
        labels.push(&rival.label);
        libraries.push(&mut *rival.library);
    }
    let samples = rig.race(&mut libraries, job)?;
    let cpu_time = rig.sweep.options.cpu_time;
    let mut cells: Vec<_> = samples
        .iter()
        .map(|samples| Cell::new(samples, cpu_time))
        .collect();
    let fastest = (1..cells.len()).min_by(|&a, &b| cells[a].time().total_cmp(&cells[b].time()));
    let fastest = fastest.unwrap_or(1);
    for index in (0..cells.len()).filter(|&index| index <= 1 || index == fastest) {
        cells[index].wrong = rig.check(libraries[index], job)?;
    }
    Ok(Duel {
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
