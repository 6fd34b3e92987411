//! The slips that a schedule's author or compiler might make.

use fastrand::Rng;
use oxccl::algorithms::{Buffer, Location, Schedule, StepKind};

/// Changes one thing in one random step, unless it hits on a block that has none.
pub fn mutate(schedule: &mut Schedule, rng: &mut Rng) {
    let blocks = schedule
        .programs
        .iter_mut()
        .flat_map(|each| &mut each.blocks);
    let blocks: Vec<_> = blocks.collect();
    let Some(steps) = rng.choice(blocks).map(|block| &mut block.steps) else {
        return;
    };
    let Some(index) = rng.choice(0..steps.len()) else {
        return;
    };
    let step = &mut steps[index];
    match rng.u8(..8) {
        0 | 1 => step.dependency = None,
        2 => step.publishes = !step.publishes,
        3 => step.kind = sibling(step.kind),
        4 | 5 => displace(&mut step.kind, rng),
        6 => steps.swap(index, index.saturating_sub(1)),
        _ => drop(steps.remove(index)),
    }
}

/// The step with a reduction more or less.
fn sibling(kind: StepKind) -> StepKind {
    match kind {
        StepKind::Recv { dst } => StepKind::RecvReduceCopy { src: dst, dst },
        StepKind::RecvReduceCopy { dst, .. } => StepKind::Recv { dst },
        StepKind::RecvCopySend { dst } => StepKind::RecvReduceCopySend { src: dst, dst },
        StepKind::RecvReduceCopySend { dst, .. } => StepKind::RecvCopySend { dst },
        StepKind::RecvReduceSend { src } => StepKind::RecvReduceCopySend { src, dst: src },
        StepKind::Copy { src, dst } => StepKind::Reduce { src, dst },
        StepKind::Reduce { src, dst } => StepKind::Copy { src, dst },
        StepKind::Send { .. } | StepKind::Nop => kind,
    }
}

/// Moves an operand to a neighbouring chunk or to another buffer.
fn displace(kind: &mut StepKind, rng: &mut Rng) {
    let operand: &mut Location = match kind {
        StepKind::Nop => return,
        StepKind::Send { src } | StepKind::RecvReduceSend { src } => src,
        StepKind::Recv { dst } | StepKind::RecvCopySend { dst } => dst,
        StepKind::RecvReduceCopy { src, dst }
        | StepKind::RecvReduceCopySend { src, dst }
        | StepKind::Copy { src, dst }
        | StepKind::Reduce { src, dst } => rng.choice([src, dst]).unwrap(),
    };
    match rng.u8(..3) {
        0 => operand.chunk += 1,
        1 => operand.chunk = operand.chunk.saturating_sub(1),
        _ => operand.buffer = rng.choice([Buffer::Input, Buffer::Output]).unwrap(),
    }
}
