//! Where a plan that is right runs otherwise here than in MSCCL++ 0.9, one note for each kind.

use super::plan::{Block, Flow, Kind, Op, Operand, Plan};
use super::sizes::folding_size;
use crate::ir::Finding;

/// Which operations MSCCL++ runs otherwise, and how.
type Departure = (fn(&Op) -> bool, &'static str);

/// The most of something that MSCCL++ takes, its name, and how to count it.
type Limit<T> = (usize, &'static str, fn(&T) -> usize);

/// What oxccl does in place of what the plan says.
pub fn remarks(plan: &Plan) -> Option<Finding> {
    let (op, ..) = plan.operands().find(|it| it.2.is_multicast)?;
    Some(
        op.name.finding(
            "needs NVLS in MSCCL++; here it runs over ordinary links, and adds in rank order",
        ),
    )
}

/// Where MSCCL++'s executor departs from the meaning that was checked.
pub fn notes(plan: &Plan) -> Vec<Finding> {
    let departures: [Departure; 4] = [
        (
            is_flush,
            "is taken to await its port's puts, but in MSCCL++ 0.9 it does nothing",
        ),
        (
            gets_at_another_index,
            "has different indices at its two ends, which MSCCL++ 0.9 swaps",
        ),
        (
            puts_from_several_buffers,
            "has sources in several buffers, but MSCCL++ 0.9 takes all from the first one's",
        ),
        (
            outlasts_an_operand,
            "has more rounds than an operand fills, and MSCCL++ 0.9 then runs past its end",
        ),
    ];
    let first =
        |(applies, text): Departure| Some(plan.ops().find(|op| applies(op))?.name.finding(text));
    let folding = folding_size(plan).map(|bytes| {
        let text = format!(
            "MSCCL++ folds chunks of more than {bytes} bytes into its shared scratch, \
             and that is not checked"
        );
        Finding::new(0, text)
    });
    departures
        .into_iter()
        .filter_map(first)
        .chain(folding)
        .chain(beyond_limits(plan))
        .collect()
}

/// What does not fit the fixed tables of MSCCL++'s executor.
fn beyond_limits(plan: &Plan) -> impl Iterator<Item = Finding> {
    let of_blocks: [Limit<Block>; 2] = [
        (64, "operations", |it| {
            it.ops.iter().map(|op| 1 + op.inner().len()).sum()
        }),
        (16, "channels or remote buffers of one type", |it| {
            it.longest_table
        }),
    ];
    let of_ops: [Limit<Op>; 3] = [
        (8, "channels", |op| {
            if op.name.word.starts_with("sem") {
                0
            } else {
                op.threads()
            }
        }),
        (10, "sources or destinations", longest_operand_list),
        (16, "barriers", |op| match op.kind {
            Kind::Barrier { id, .. } => id as usize + 1,
            _ => 0,
        }),
    ];
    let text = |most: usize, what: &str, found: usize| {
        format!("needs room for {found} {what}, but MSCCL++ 0.9 has it for {most}")
    };
    let blocks = of_blocks.map(|(most, what, count)| {
        let block = (plan.blocks.iter()).find(|it| !it.ops.is_empty() && count(it) > most)?;
        let (name, text) = (block.ops[0].name, text(most, what, count(block)));
        Some(Finding::new(
            name.line,
            format!("GPU {} block {} {text}", name.rank, name.block),
        ))
    });
    let ops = of_ops.map(|(most, what, count)| {
        let op = plan.ops().find(|op| count(op) > most)?;
        Some(op.name.finding(text(most, what, count(op))))
    });
    let beyond = (plan.counters.iter()).filter(|it| it.channel.is_none() && it.number >= 16);
    let semaphore = beyond.min_by_key(|it| (it.to, u32::MAX - it.number));
    let semaphore = semaphore.map(|it| {
        let text = text(16, "semaphores", it.number as usize + 1);
        Finding::new(0, format!("GPU {} {text}", it.to))
    });
    blocks.into_iter().chain(ops).flatten().chain(semaphore)
}

/// A multicast is one entry in the file, so its operands are left out.
fn longest_operand_list(op: &Op) -> usize {
    let count = |list: fn(&Flow) -> &[Operand]| {
        (op.flows().iter().flat_map(list))
            .filter(|it| !it.is_multicast)
            .count()
    };
    count(|it| &it.sources).max(count(|it| &it.destinations))
}

fn is_flush(op: &Op) -> bool {
    matches!(op.kind, Kind::Flush(_))
}

fn gets_at_another_index(op: &Op) -> bool {
    op.name.word == "get"
        && (op.flows().iter()).any(|it| it.sources[0].first.chunk != it.destinations[0].first.chunk)
}

fn puts_from_several_buffers(op: &Op) -> bool {
    matches!(op.name.word, "put" | "ppkt")
        && (op.flows().windows(2)).any(|two| {
            two[0].port.is_none()
                && two[0].sources[0].first.buffer != two[1].sources[0].first.buffer
        })
}

fn outlasts_an_operand(op: &Op) -> bool {
    let Kind::Pipeline(pipeline, inner) = &op.kind else {
        return false;
    };
    let mut extents = inner.iter().flat_map(Op::flows).map(|flow| flow.extent);
    extents.any(|it| !it.has_packets && it.chunks / it.slices < pipeline.chunks)
}
