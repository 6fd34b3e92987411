//! Mends two faults that producers make and that can have only one meaning.

use std::collections::BTreeSet;

use crate::formats::prologue::{add_prologue, chunks, take_copies};
use crate::ir::{Buffer, Location, Program, Schedule};
use crate::verify::{Verified, verify};

/// A schedule that was wrong and now is right.
#[derive(Debug)]
pub struct Repaired {
    /// The new schedule.
    pub verified: Verified,
    /// What was done, in words that can follow "it".
    pub remedy: String,
}

/// Repairs a schedule whose verdict is `wrong-result`. `None` if the repairs do not make it right.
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

fn written_inputs(program: &Program) -> impl Iterator<Item = Location> {
    let steps = program.steps();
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
