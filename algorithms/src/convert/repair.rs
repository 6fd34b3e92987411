//! Mends two faults that producers make and that can have only one meaning.
//!
//! Both need some local copies before all else. Those go into a new block, the *prologue*, and each
//! other block waits for it at its first step that could tell.

use std::collections::BTreeSet;

use crate::{
    Block, Buffer, Dependency, Location, Program, Schedule, Step, StepKind, Verified, verify,
};

/// A schedule that was wrong and now is right.
#[derive(Debug)]
pub struct Repaired {
    /// The new schedule.
    pub verified: Verified,
    /// What was done, in words that can follow "it".
    pub remedy: String,
}

/// For a schedule whose verdict is `wrong-result`. `None` if the repairs do not make it right.
pub fn repair(schedule: &Schedule) -> Option<Repaired> {
    let programs = || schedule.programs.iter();
    let has_copies = programs().any(|program| !program.copies.is_empty());
    let spoils_input =
        schedule.out_of_place && programs().any(|program| written_inputs(program).next().is_some());
    let remedies = [
        has_copies.then_some("turns the <copy> elements, which no runtime executes, into steps"),
        spoils_input.then_some("moves what the steps write to the caller's input into scratch"),
    ];
    let remedy = Vec::from_iter(remedies.into_iter().flatten()).join(", and ");
    if remedy.is_empty() {
        return None;
    }

    let mut schedule = schedule.clone();
    for program in &mut schedule.programs {
        let mut prologue = take_copies(program);
        if spoils_input {
            prologue.extend(shadow_input(program));
        }
        add_prologue(program, &prologue, schedule.in_place);
    }
    let verified = verify(schedule).ok()?;
    Some(Repaired { verified, remedy })
}

/// Turns the `<copy>` elements of a well-formed schedule into steps.
pub fn run_copies_first(schedule: &mut Schedule) {
    for program in &mut schedule.programs {
        let prologue = take_copies(program);
        add_prologue(program, &prologue, schedule.in_place);
    }
}

fn take_copies(program: &mut Program) -> Vec<(u32, Location)> {
    (program.copies.drain(..))
        .map(|[input, output]| (input, Buffer::Output.at(output)))
        .collect()
}

fn chunks(first: Location, count: u32) -> impl Iterator<Item = Location> {
    (first.chunk..first.chunk + count).map(move |chunk| first.buffer.at(chunk))
}

fn written_inputs(program: &Program) -> impl Iterator<Item = Location> {
    let steps = program.blocks.iter().flat_map(|block| &block.steps);
    let written = steps.filter_map(|step| Some(chunks(step.kind.destination()?, step.count)));
    written.flatten().filter(|at| at.buffer == Buffer::Input)
}

/// Points every operand that covers a written input chunk at a copy of the input in scratch.
/// Gives each input chunk that must be copied, with its place.
fn shadow_input(program: &mut Program) -> Vec<(u32, Location)> {
    let written: BTreeSet<u32> = written_inputs(program).map(|at| at.chunk).collect();
    let base = program.scratch_used();
    let shadow = |chunk| Buffer::Scratch.at(base + chunk);
    let mut shadowed = BTreeSet::new();
    for step in program.blocks.iter_mut().flat_map(|block| &mut block.steps) {
        step.kind = step.kind.map_operands(|at| {
            let covered = at.chunk..at.chunk + step.count;
            if at.buffer != Buffer::Input || written.range(covered.clone()).next().is_none() {
                return at;
            }
            shadowed.extend(covered);
            shadow(at.chunk)
        });
    }
    shadowed.into_iter().map(|c| (c, shadow(c))).collect()
}

fn add_prologue(program: &mut Program, copies: &[(u32, Location)], in_place: bool) {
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
