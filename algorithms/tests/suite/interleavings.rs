//! The verifier against an interpreter that tries every interleaving of small random schedules.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use oxccl_algorithms::{
    Block, Buffer, Dependency, Location, Schedule, StepKind, Verdict, verify, xml,
};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use crate::fixture::{seeded, sketch};
use crate::meaning::formulas;

/// Block b of each of the two ranks talks to the other rank on channel b.
const BLOCKS: usize = 3;
const CHUNKS: u32 = 2;

/// A local step, or the steps that one message passes on its way back and forth.
const ERRANDS: [&[&str]; 7] = [
    &["cpy"],
    &["re"],
    &["s", "r"],
    &["s", "rrc"],
    &["s", "rcs", "r"],
    &["s", "rrs", "rrc"],
    &["s", "rrcs", "r"],
];

/// Custom schedules whose sends and receives match, with random operands and dependencies.
fn any_schedule() -> impl Strategy<Value = Schedule> {
    let step = (["[ios]"; 2], [0..CHUNKS, 0..CHUNKS], 0..4 * BLOCKS * BLOCKS);
    let steps = prop::collection::vec(step, 3);
    let errand = (
        select(&ERRANDS[..]),
        0..2usize,
        0..BLOCKS,
        1..=CHUNKS,
        steps,
    );
    (0..2, prop::collection::vec(errand, 1..6)).prop_map(|(in_place, errands)| {
        let peers = |rank: usize, block| format!("{0} {0} {block}: nop - -", 1 - rank);
        let mut ranks = [0, 1].map(|rank| Vec::from_iter((0..BLOCKS).map(|b| peers(rank, b))));
        for (kinds, first_rank, block, count, steps) in errands {
            for (hop, (kind, ([src, dst], offsets, wait))) in kinds.iter().zip(steps).enumerate() {
                let blocks = &mut ranks[(first_rank + hop) % 2];
                let [from, to] = offsets.map(|offset| offset.min(CHUNKS - count));
                let (awaited, step) = (wait % BLOCKS, wait / BLOCKS);
                // Mostly the latest step, at times an earlier one or the one that comes next.
                let latest = blocks[awaited].matches(';').count();
                let step = if step == 0 {
                    latest + 1
                } else {
                    latest.min(step)
                };
                blocks[block] +=
                    &format!("; {kind} {src}{from} {dst}{to} x{count} @{awaited}.{step}");
            }
        }
        let ranks = ranks.map(|blocks| Vec::from_iter(blocks.into_iter().map(|b| b + "; nop - -")));
        let ranks = ranks
            .each_ref()
            .map(|blocks| Vec::from_iter(blocks.iter().map(|b| &b[..])));
        let header = format!("coll='custom' nchunksperloop='{CHUNKS}' inplace='{in_place}'");
        xml::read(&sketch(&header, &[&ranks[0], &ranks[1]])).unwrap()
    })
}

/// A chunk's formula, and the same with every step that handled it.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Content {
    formula: String,
    history: String,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Machine {
    finished: [[usize; BLOCKS]; 2],
    written: BTreeMap<(usize, &'static str, u32), Content>,
    /// What waits to be received by each rank and block.
    inboxes: [[Vec<Content>; BLOCKS]; 2],
}

/// The memory that a location stands for.
fn cell(schedule: &Schedule, rank: usize, at: Location, offset: u32) -> (usize, &'static str, u32) {
    let is_input = schedule.in_place && at.buffer == Buffer::Output;
    let buffer = if is_input { Buffer::Input } else { at.buffer };
    (rank, buffer.name(), at.chunk + offset)
}

impl Machine {
    fn read(&self, cell: (usize, &'static str, u32)) -> Content {
        let history = format!("r{}{}{}", cell.0, cell.1, cell.2);
        let formula = if cell.1 == "s" { "?" } else { &history }.to_owned();
        let initial = Content { formula, history };
        self.written.get(&cell).cloned().unwrap_or(initial)
    }

    /// The machine after the next step of a block, if that can run.
    fn advance(&self, schedule: &Schedule, rank: usize, block: usize) -> Option<Self> {
        let position = self.finished[rank][block];
        let step = schedule.programs[rank].blocks[block].steps.get(position)?;
        let is_pending =
            |on: Dependency| self.finished[rank][on.block as usize] <= on.step as usize;
        let starves = step.kind.receives() && self.inboxes[rank][block].is_empty();
        if starves || step.dependency.is_some_and(is_pending) {
            return None;
        }
        let mut next = self.clone();
        next.finished[rank][block] += 1;
        for offset in 0..step.count {
            let cell = |at| cell(schedule, rank, at, offset);
            let mut terms = Vec::new();
            if step.kind.receives() {
                terms.push(next.inboxes[rank][block].remove(0));
                terms[0].formula.insert(0, '>');
            } else if let StepKind::Reduce { dst, .. } = step.kind {
                terms.push(self.read(cell(dst)));
            }
            terms.extend(step.kind.source().map(|src| self.read(cell(src))));
            let mut result = terms.into_iter().reduce(|a, b| Content {
                formula: format!("({}+{})", a.formula, b.formula),
                history: format!("({}+{})", a.history, b.history),
            })?;
            if !copies_onto_itself(schedule, step.kind) {
                result.history += &format!("/{rank}.{block}.{position}");
            }
            if step.kind.sends() {
                next.inboxes[1 - rank][block].push(result.clone());
            }
            next.written
                .extend(step.kind.destination().map(|dst| (cell(dst), result)));
        }
        Some(next)
    }
}

fn copies_onto_itself(schedule: &Schedule, kind: StepKind) -> bool {
    let cell = |at| cell(schedule, 0, at, 0);
    matches!(kind, StepKind::Copy { src, dst } if cell(src) == cell(dst))
}

fn blocks(schedule: &Schedule) -> impl Iterator<Item = &Block> {
    schedule.programs.iter().flat_map(|program| &program.blocks)
}

/// The outputs of each way to finish.
fn every_ending(schedule: &Schedule) -> BTreeSet<Vec<Content>> {
    let lengths: Vec<_> = blocks(schedule).map(|block| block.steps.len()).collect();
    let (mut seen, mut endings) = (HashSet::new(), BTreeSet::new());
    let mut pending = vec![Machine::default()];
    while let Some(machine) = pending.pop() {
        if machine.finished.concat() == lengths {
            let output =
                |rank, chunk| machine.read(cell(schedule, rank, Buffer::Output.at(chunk), 0));
            let outputs = (0..2).flat_map(|rank| (0..CHUNKS).map(move |c| output(rank, c)));
            endings.insert(outputs.collect());
        }
        let advance = |index| {
            Some((
                index,
                machine.advance(schedule, index / BLOCKS, index % BLOCKS)?,
            ))
        };
        let mut choices: Vec<_> = (0..2 * BLOCKS).filter_map(advance).collect();
        // A nop touches nothing, so running one at once loses no ending.
        let is_nop = |index: usize| {
            let steps = &blocks(schedule).nth(index).unwrap().steps;
            steps[machine.finished.concat()[index]].kind == StepKind::Nop
        };
        if let Some(nop) = choices.iter().position(|choice| is_nop(choice.0)) {
            choices = vec![choices.swap_remove(nop)];
        }
        let choices = choices.into_iter().map(|choice| choice.1);
        pending.extend(choices.filter(|next| seen.insert(next.clone())));
    }
    endings
}

#[test]
fn verdicts_and_data_flow_agree_with_every_interleaving() {
    let mut runner = TestRunner::new(seeded(1));
    let strategy = any_schedule();
    let mut verdicts = HashSet::new();
    for _ in 0..4000 {
        let schedule = strategy.new_tree(&mut runner).unwrap().current();
        let (endings, text) = (every_ending(&schedule), xml::write(&schedule));
        let outcome = verify(schedule.clone());
        verdicts.insert(outcome.as_ref().err().map(|refusal| refusal.verdict()));
        match outcome {
            Ok(verified) => {
                assert_eq!(endings.len(), 1, "{text}");
                let found = formulas(verified.dataflow()).concat();
                for (index, (found, expected)) in
                    (0..).zip(found.iter().zip(endings.first().unwrap()))
                {
                    let left_alone = format!("r{}o{}", index / CHUNKS, index % CHUNKS);
                    assert_eq!(found.replace('-', &left_alone), expected.formula, "{text}");
                }
            }
            Err(refusal) if refusal.verdict() == Verdict::Race => {
                // Here a step is atomic, so a copy onto itself cannot undo a write as a real one can.
                let mut steps = blocks(&schedule).flat_map(|block| &block.steps);
                let is_hidden = steps.any(|step| copies_onto_itself(&schedule, step.kind));
                assert!(endings.len() > 1 || is_hidden, "{refusal}\n{text}");
            }
            Err(refusal) => {
                let found = (refusal.verdict(), endings.len());
                assert_eq!(found, (Verdict::Deadlock, 0), "{refusal}\n{text}");
            }
        }
    }
    assert_eq!(
        verdicts,
        [None, Some(Verdict::Race), Some(Verdict::Deadlock)].into()
    );
}
