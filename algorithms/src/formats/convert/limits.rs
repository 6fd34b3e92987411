//! The fixed tables of MSCCL's runtimes. Some are checked there, and the others overflow.

use std::collections::HashMap;

use crate::formats::xml::write::Dialect;
use crate::ir::{Program, Schedule, Step};

/// Says which limit a schedule is beyond, if any.
pub fn check(schedule: &Schedule, dialect: Dialect) -> Result<(), String> {
    let (blocks, steps) = match dialect {
        Dialect::Microsoft => (216, 256),
        Dialect::Azure => (1024, 64),
    };
    let per_rank = |measure: &dyn Fn(&Program) -> usize| most(schedule.programs.iter(), measure);
    let per_step = |measure: &dyn Fn(&Step) -> u32| {
        per_rank(&|program| most(program.steps(), |step| measure(step) as usize))
    };
    let elements =
        |program: &Program| 1 + schedule.ranks() + program.blocks.len() + program.steps().count();
    let longest = |program: &Program| most(program.blocks.iter(), |block| block.steps.len());
    let awaited = |step: &Step| step.dependency.map_or(0, |on| on.block);
    let offset = |step: &Step| step.kind.operands().map(|at| at.chunk).max().unwrap_or(0);
    for (what, found, limit) in [
        ("the number of ranks", schedule.ranks(), 1024),
        ("the number of channels", schedule.channels as usize, 32),
        (
            "the number of blocks on a rank",
            per_rank(&|program| program.blocks.len()),
            blocks,
        ),
        ("the number of steps in a block", per_rank(&longest), steps),
        (
            "the number of a rank's peers on one channel",
            per_rank(&peers_on_a_channel),
            32,
        ),
        (
            "the number of XML elements that a rank keeps",
            per_rank(&elements),
            4095,
        ),
        ("the largest cnt", per_step(&|step| step.count), 71),
        ("the largest depid", per_step(&awaited), 127),
        ("the largest offset", per_step(&offset), 32767),
    ] {
        if found > limit {
            return Err(format!("{what} is {found}, above its limit of {limit}"));
        }
    }
    Ok(())
}

fn most<T>(items: impl Iterator<Item = T>, measure: impl Fn(T) -> usize) -> usize {
    items.map(measure).max().unwrap_or(0)
}

/// The most blocks that send, or that receive, on one channel.
fn peers_on_a_channel(program: &Program) -> usize {
    let mut counts = HashMap::<u32, [usize; 2]>::new();
    for block in &program.blocks {
        let [senders, receivers] = counts.entry(block.channel).or_default();
        *senders += usize::from(block.send.is_some());
        *receivers += usize::from(block.recv.is_some());
    }
    counts.into_values().flatten().max().unwrap_or(0)
}
