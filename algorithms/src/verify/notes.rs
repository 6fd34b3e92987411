//! Remarks on a schedule that is right, one for each kind of oddity.

use super::run::Execution;
use super::steps::StepName;
use crate::ir::dataflow::{Dataflow, Origin};
use crate::ir::{Finding, StepKind};

pub fn collect(runs: &[Execution], flow: &Dataflow) -> Vec<Finding> {
    let steps = runs[0].steps;
    let mut notes = Vec::new();
    let mut note = |text: String| notes.push(Finding::new(0, text));

    let sizes = steps.schedule.sizes;
    if !sizes.contains(sizes.min) {
        note("no size lies between its minimum and maximum message sizes".into());
    }
    if (steps.schedule.programs.iter()).any(|program| !program.copies.is_empty()) {
        note("its <copy> elements are ignored, as in MSCCL's runtimes".into());
    }
    if !flow.idle_transfers.is_empty() {
        let idle = flow.idle_transfers.len();
        note(format!("transferred chunks that reach no output: {idle}"));
    }
    if let Some(value) = flow.values.iter().find(|v| v.origin == Origin::Undefined) {
        let rank = value.rank;
        note(format!(
            "uninitialised scratch of rank {rank} reaches an output"
        ));
    }

    let names = || steps.ids().map(|id| steps.get(id));
    if let Some(nop) = names().find(|name| name.step.kind == StepKind::Nop && name.step.publishes) {
        notes.push(nop.finding("has hasdep=1, which MSCCL's runtimes ignore on a nop"));
    }
    if let Some(shift) = names().find(|&name| runs.iter().any(|run| overlaps_itself(run, name))) {
        notes.push(shift.finding(
            "writes chunks that it also reads at another offset; \
             here it reads them all first, which MSCCL's runtimes do not promise",
        ));
    }
    notes
}

fn overlaps_itself(run: &Execution, name: StepName) -> bool {
    let kind = name.step.kind;
    kind.source()
        .zip(kind.destination())
        .is_some_and(|(src, dst)| {
            let [src, dst] = [src, dst].map(|at| run.memory.cell(name.rank, at));
            (1..name.step.count).contains(&src.abs_diff(dst))
        })
}
