//! Reduces a run to the values that reach its outputs.

use super::result::has_output;
use super::run::Execution;
use crate::ir::dataflow::{Dataflow, Origin, Value, ValueId};
use crate::ir::{Buffer, Rank};

pub fn dataflow(run: &Execution, root: Option<Rank>) -> Dataflow {
    let mut flow = Dataflow {
        collective: run.steps.schedule.collective,
        chunks: run.steps.schedule.chunks,
        values: Vec::with_capacity(run.values.len()),
        outputs: outputs(run, root),
        idle_transfers: Vec::new(),
    };
    let live = live(run, &flow.outputs);
    let mut new_ids: Vec<ValueId> = Vec::with_capacity(live.len());
    for (&Value { rank, origin }, live) in run.values.iter().zip(live) {
        new_ids.push(ValueId(flow.values.len() as u32));
        if live {
            let origin = origin.renumbered(&new_ids);
            flow.values.push(Value { rank, origin });
        } else if let Origin::Received(sent) = origin {
            let sender = run.values[sent.index()].rank;
            flow.idle_transfers.push((sender, rank));
        }
    }
    for output in flow.outputs.iter_mut().flatten().flatten() {
        *output = new_ids[output.index()];
    }
    flow
}

/// Whether each value reaches one of the outputs.
pub fn live(run: &Execution, outputs: &[Vec<Option<ValueId>>]) -> Vec<bool> {
    let mut live = vec![false; run.values.len()];
    for output in outputs.iter().flatten().flatten() {
        live[output.index()] = true;
    }
    for (id, value) in run.values.iter().enumerate().rev() {
        for operand in value.origin.operands() {
            live[operand.index()] |= live[id];
        }
    }
    live
}

pub fn outputs(run: &Execution, root: Option<Rank>) -> Vec<Vec<Option<ValueId>>> {
    let schedule = run.steps.schedule;
    let output = |rank, chunk| {
        let value = run.last_move(rank, Buffer::Output.at(chunk))?.value;
        let left_alone = run.values[value.index()].origin == Origin::PriorOutput(chunk);
        (has_output(schedule.collective, root, rank) && !left_alone).then_some(value)
    };
    let chunks = 0..schedule.output_chunks();
    (0..schedule.ranks() as u32)
        .map(|rank| chunks.clone().map(|c| output(Rank(rank), c)).collect())
        .collect()
}
