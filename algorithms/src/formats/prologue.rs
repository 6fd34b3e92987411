//! Adds local copies that come before all other steps.
//!
//! They go into a new block, the *prologue*. Each other block waits for it at the first step whose
//! result depends on them.

use std::collections::BTreeSet;

use crate::ir::{Block, Buffer, Dependency, Location, Program, Schedule, Step, StepKind};

/// Turns the `<copy>` elements of a well-formed schedule into steps.
pub(super) fn run_copies_first(schedule: &mut Schedule) {
    for program in &mut schedule.programs {
        let prologue = take_copies(program);
        add_prologue(program, &prologue, schedule.in_place);
    }
}

pub(super) fn take_copies(program: &mut Program) -> Vec<(u32, Location)> {
    (program.copies.drain(..))
        .map(|[input, output]| (input, Buffer::Output.at(output)))
        .collect()
}

pub(super) fn chunks(first: Location, count: u32) -> impl Iterator<Item = Location> {
    (first.chunk..first.chunk + count).map(move |chunk| first.buffer.at(chunk))
}

pub(super) fn add_prologue(program: &mut Program, copies: &[(u32, Location)], in_place: bool) {
    let Some(last) = copies.len().checked_sub(1) else {
        return;
    };
    let prologue = Dependency {
        block: program.blocks.len() as u32,
        step: last as u32,
    };
    let filled: BTreeSet<_> = copies.iter().map(|&(_, dst)| dst).collect();
    let could_tell = |step: &Step| {
        // In place the caller's chunks go by two names.
        let may_alias = |at: Location| in_place && at.buffer != Buffer::Scratch;
        let mut touched = step.kind.operands().flat_map(|at| chunks(at, step.count));
        touched.any(|at| may_alias(at) || filled.contains(&at))
    };
    let waits = program.blocks.iter_mut().map(|block| {
        let position = block.steps.iter().position(could_tell)?;
        if block.steps[position].dependency.is_none() {
            block.steps[position].dependency = Some(prologue);
            return None;
        }
        let nop = Step::new(StepKind::Nop, Some(prologue));
        block.steps.insert(position, nop);
        Some(position as u32)
    });
    let inserted_at: Vec<_> = waits.collect();

    let mut is_awaited = false;
    let steps = program.blocks.iter_mut().flat_map(|block| &mut block.steps);
    for on in steps.filter_map(|step| step.dependency.as_mut()) {
        match inserted_at.get(on.block as usize) {
            Some(position) => on.step += u32::from(position.is_some_and(|at| at <= on.step)),
            None => is_awaited = true,
        }
    }
    let copy = |&(input, dst): &(u32, Location)| {
        let src = Buffer::Input.at(input);
        Step::new(StepKind::Copy { src, dst }, None)
    };
    let mut steps: Vec<_> = copies.iter().map(copy).collect();
    steps[last].publishes = is_awaited;
    program.blocks.push(Block {
        steps,
        ..Block::default()
    });
    program.scratch_chunks = program.scratch_used();
}
