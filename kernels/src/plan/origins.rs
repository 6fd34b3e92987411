//! Finds the schedule's steps that each task has taken over, for traces.

use std::collections::{BTreeSet, HashMap};

use oxccl_algorithms::dataflow::{Dataflow, Origin, ValueId};
use oxccl_algorithms::tools::Handled;
use oxccl_algorithms::{Rank, StepKind, Verified};

use super::passes::form::Form;

/// A step of the schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourceStep {
    /// Its rank. In a direct call, one rank does both ends of a transfer.
    pub rank: Rank,
    /// Its block's id.
    pub block: u32,
    /// Its place in the block.
    pub step: u32,
    /// Its `type`.
    pub kind: &'static str,
    /// Its line in the file, or 0.
    pub line: u32,
}

/// A rank, and a place in its table.
type TaskId = (usize, usize);

/// The steps of each task that has any.
pub(crate) type Origins = HashMap<TaskId, BTreeSet<SourceStep>>;

/// The task that makes each value of a leading column.
fn makers(form: &Form, flow: &Dataflow) -> Vec<Option<TaskId>> {
    let mut makers = vec![None; flow.values.len()];
    for (rank, table) in form.tables.iter().enumerate() {
        for (task, result) in table.results.iter().enumerate() {
            if let Some(value) = result {
                makers[value.index()] = Some((rank, task));
            }
        }
    }
    // A sum's task also makes the operands that were fused into it.
    for (index, value) in flow.values.iter().enumerate().rev() {
        if let Origin::Sum(a, b) = value.origin {
            for operand in [a, b].map(ValueId::index) {
                let is_made = flow.values[operand].origin.operands().next().is_some();
                makers[operand] = makers[operand].or(makers[index].filter(|_| is_made));
            }
        }
    }
    // What is left has been pushed by its sender.
    for (index, value) in flow.values.iter().enumerate() {
        if let Origin::Received(from) = value.origin {
            makers[index] = makers[index].or(makers[from.index()]);
        }
    }
    makers
}

pub(super) fn origins(
    form: &Form,
    verified: &Verified,
    handled: &[Handled],
    leaders: &[ValueId],
) -> Origins {
    let flow = verified.dataflow();
    let makers = makers(form, flow);
    let mut receivers = HashMap::new();
    for (value, &maker) in flow.values.iter().zip(&makers) {
        if let (Origin::Received(from), Some(maker)) = (value.origin, maker) {
            receivers.insert((from, value.rank), maker);
        }
    }
    let mut origins = Origins::new();
    for &Handled {
        rank,
        block,
        step,
        value,
    } in handled
    {
        let owner = &verified.schedule().programs[rank.index()].blocks[block as usize];
        let (written, value) = (owner.steps[step as usize], leaders[value.index()]);
        let is_send = matches!(written.kind, StepKind::Send { .. });
        let puller = || {
            receivers
                .get(&(value, owner.send.filter(|_| is_send)?))
                .copied()
        };
        if let Some(task) = makers[value.index()].or_else(puller) {
            let (kind, line) = (written.kind.name(), written.line);
            let step = SourceStep {
                rank,
                block,
                step,
                kind,
                line,
            };
            origins.entry(task).or_default().insert(step);
        }
    }
    origins
}

#[cfg(test)]
mod tests {
    use oxccl_algorithms::{Algorithm, Collective, Request, verify};

    use super::*;
    use crate::Plan;

    #[test]
    fn every_transfer_and_sum_is_some_tasks_and_staged_ones_stay_on_their_rank() {
        for algorithm in [Algorithm::Ring, Algorithm::Tree, Algorithm::AllPairs] {
            let request = Request::new(Collective::AllReduce, 5).with_channels(2);
            let verified = verify(algorithm.generate(&request).unwrap()).unwrap();
            let mut written = BTreeSet::new();
            for (rank, program) in (0..).map(Rank).zip(&verified.schedule().programs) {
                for (id, block) in (0..).zip(&program.blocks) {
                    let works = |(_, step): &(u32, &oxccl_algorithms::Step)| {
                        !matches!(step.kind, StepKind::Nop | StepKind::Copy { .. })
                    };
                    let steps = (0..).zip(&block.steps).filter(works);
                    written.extend(steps.map(|(step, _)| (rank, id, step)));
                }
            }
            for literal in [false, true] {
                let mut plan = Plan::new(&verified, literal);
                plan.trace(&verified);
                let [staged, direct] = plan.traced.as_ref().unwrap();
                for origins in [staged, direct] {
                    let steps = origins.values().flatten().filter(|step| step.kind != "cpy");
                    let found: BTreeSet<_> = steps.map(|it| (it.rank, it.block, it.step)).collect();
                    assert_eq!(found, written, "{algorithm}, literal: {literal}");
                }
                for ((rank, _), steps) in staged {
                    assert!(steps.iter().all(|step| step.rank.index() == *rank));
                }
            }
        }
    }
}
