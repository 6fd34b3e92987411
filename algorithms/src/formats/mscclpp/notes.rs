//! Where a plan that is right runs otherwise here than in MSCCL++ 0.9, one note for each kind.

use super::plan::{Kind, Op, Plan};
use super::sizes::folding_size;
use crate::ir::Finding;

/// Which operations MSCCL++ runs otherwise, and how.
type Departure = (fn(&Op) -> bool, &'static str);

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
        .collect()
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
