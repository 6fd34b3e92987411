//! Rewrites the steps that MSCCL's loaders would refuse or misread. No step changes its number.

use crate::ir::{Block, Buffer, Location, Program, Step, StepKind};

/// Sources that the runtimes have room for when they merge `re` steps.
const MERGED_SOURCES: usize = 16;

pub fn avoid(program: &mut Program, in_place: bool) {
    name_publishers(program);
    let spare = Buffer::Scratch.at(program.scratch_used());
    for block in &mut program.blocks {
        replace_odd_nops(block, spare);
        end_wrong_merges(block, in_place);
    }
    program.scratch_chunks = program.scratch_used();
}

/// Makes each wait name the step that ends it, so that further steps may publish.
fn name_publishers(program: &mut Program) {
    let publishers = |block: &Block| {
        let positions = (0..).zip(&block.steps);
        Vec::from_iter(positions.filter_map(|(position, step)| step.publishes.then_some(position)))
    };
    let publishers: Vec<Vec<u32>> = program.blocks.iter().map(publishers).collect();
    let steps = program.blocks.iter_mut().flat_map(|block| &mut block.steps);
    for on in steps.filter_map(|step| step.dependency.as_mut()) {
        let publishers = &publishers[on.block as usize];
        on.step = publishers[publishers.partition_point(|&position| position < on.step)];
    }
}

/// The loaders take a `nop` as one more wait of the next step. So it must wait, that step must wait
/// too, and it cannot publish. Any other `nop` becomes a copy of a spare chunk onto itself.
fn replace_odd_nops(block: &mut Block, spare: Location) {
    let mut next_waits = true;
    for step in block.steps.iter_mut().rev() {
        let waits = step.dependency.is_some();
        if step.kind == StepKind::Nop && (step.publishes || !waits || !next_waits) {
            let (src, dst) = (spare, spare);
            (step.kind, step.count) = (StepKind::Copy { src, dst }, 1);
        }
        next_waits = waits;
    }
}

/// The loaders merge `re` steps with one destination unless the earlier one publishes. They do so
/// even if the counts differ, the sources are too many, or a source is the destination.
fn end_wrong_merges(block: &mut Block, in_place: bool) {
    let mut sources = 1;
    for position in 1..block.steps.len() {
        let (earlier, step) = (block.steps[position - 1], block.steps[position]);
        match merged_operands(&earlier, &step) {
            None => sources = 1,
            Some((src, dst)) => {
                let may_overlap = match src.buffer == dst.buffer {
                    true => src.chunk.abs_diff(dst.chunk) < step.count,
                    false => in_place && ![src.buffer, dst.buffer].contains(&Buffer::Scratch),
                };
                let ends = may_overlap || earlier.count != step.count || sources == MERGED_SOURCES;
                block.steps[position - 1].publishes = ends;
                sources = if ends { 1 } else { sources + 1 };
            }
        }
    }
}

/// The operands of `step`, if the loaders would merge it into `earlier`.
fn merged_operands(earlier: &Step, step: &Step) -> Option<(Location, Location)> {
    let (
        StepKind::Reduce {
            src: first,
            dst: sum,
        },
        StepKind::Reduce { src, dst },
    ) = (earlier.kind, step.kind)
    else {
        return None;
    };
    let is_unbroken = !earlier.publishes && step.dependency.is_none();
    (is_unbroken && sum == dst && first.buffer == src.buffer).then_some((src, dst))
}
