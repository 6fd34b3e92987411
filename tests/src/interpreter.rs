//! Runs a schedule's steps as written, one at a time, and notes what each chunk comes to hold.
//!
//! It shares nothing with the verifier's data flow or with the compiler, so it can judge both.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use oxccl::Collective;
use oxccl::algorithms::{Block, Buffer, Location, Schedule, Step, StepKind};

use crate::Case;
use crate::rounding::{Rounding, Term, Terms};

/// Each rank's output, given its input and what its output held before.
pub(crate) fn by_steps(
    schedule: &Schedule,
    case: &Case,
    inputs: &[Vec<u8>],
    prior_outputs: &[Vec<u8>],
    rounding: Rounding,
) -> Vec<Vec<u8>> {
    let chunks = schedule.share_chunks() as usize;
    let chunk_bytes = match schedule.collective {
        Collective::Custom => case.count.div_ceil(chunks) * case.data_type.size(),
        _ => case.share_bytes().div_ceil(chunks).next_multiple_of(16),
    };
    let mut machine = Interpreter {
        schedule,
        terms: Terms::default(),
        memory: Vec::new(),
        in_flight: HashMap::new(),
    };
    let zeros = machine.terms.add(Term::Given(vec![0; chunk_bytes]));
    for (rank, program) in schedule.programs.iter().enumerate() {
        let mut memory = vec![zeros; (2 * schedule.chunks + program.scratch_chunks) as usize];
        // In place, the input takes the output's memory.
        for (buffer, data) in [(Buffer::Output, prior_outputs), (Buffer::Input, inputs)] {
            for (index, share) in data[rank].chunks(case.share_bytes()).enumerate() {
                let mut padded = share.to_vec();
                padded.resize(chunks * chunk_bytes, 0);
                for (at, bytes) in
                    (machine.share(rank, buffer, index)).zip(padded.chunks(chunk_bytes))
                {
                    memory[at] = machine.terms.add(Term::Given(bytes.to_vec()));
                }
            }
        }
        machine.memory.push(memory);
    }
    machine.run();
    let shares_of = |rank: usize| -> Vec<&[usize]> {
        let shares = schedule.collective.output_shares(schedule.ranks());
        let share = |index| &machine.memory[rank][machine.share(rank, Buffer::Output, index)];
        (0..shares)
            .filter(|_| case.uses(rank).1)
            .map(share)
            .collect()
    };
    let outputs: Vec<_> = (0..schedule.ranks()).map(shares_of).collect();
    let values = (machine.terms).evaluate(case, rounding, &outputs.concat().concat());
    let bytes_of = |share: &&[usize]| {
        let chunks: Vec<_> = share.iter().map(|&term| &values[term][..]).collect();
        chunks.concat()[..case.share_bytes()].to_vec()
    };
    let output = |shares: &Vec<&[usize]>| shares.iter().map(bytes_of).collect::<Vec<_>>().concat();
    outputs.iter().map(output).collect()
}

struct Interpreter<'a> {
    schedule: &'a Schedule,
    terms: Terms,
    /// For each rank, the term in each chunk of input, output and scratch.
    memory: Vec<Vec<usize>>,
    /// Messages by sender, receiver and channel.
    in_flight: HashMap<(usize, usize, u32), VecDeque<Vec<usize>>>,
}

impl Interpreter<'_> {
    fn chunks(&self, rank: usize, first: Location, count: u32) -> Range<usize> {
        let schedule = self.schedule;
        let (input_share, output_share) = schedule.collective.in_place_starts(rank);
        let start = match (first.buffer, schedule.out_of_place) {
            (Buffer::Input, true) => 0,
            (Buffer::Output, true) => schedule.chunks,
            (Buffer::Input, false) => input_share as u32 * schedule.share_chunks(),
            (Buffer::Output, false) => output_share as u32 * schedule.share_chunks(),
            (Buffer::Scratch, _) => 2 * schedule.chunks,
        };
        let start = (start + first.chunk) as usize;
        start..start + count as usize
    }

    fn share(&self, rank: usize, buffer: Buffer, index: usize) -> Range<usize> {
        let count = self.schedule.share_chunks();
        let chunk = index as u32 * count;
        self.chunks(rank, Location { buffer, chunk }, count)
    }

    fn run(&mut self) {
        let programs = &self.schedule.programs;
        let no_steps_done = programs.iter().map(|each| vec![0; each.blocks.len()]);
        let mut done: Vec<Vec<usize>> = no_steps_done.collect();
        loop {
            let (mut moved, mut finished) = (false, true);
            for (rank, program) in programs.iter().enumerate() {
                for (id, block) in program.blocks.iter().enumerate() {
                    while let Some(step) = block.steps.get(done[rank][id])
                        && may_start(step, &program.blocks, &done[rank])
                        && self.try_step(rank, block, step).is_some()
                    {
                        done[rank][id] += 1;
                        moved = true;
                    }
                    finished &= done[rank][id] == block.steps.len();
                }
            }
            if finished {
                return;
            }
            assert!(moved, "{} deadlocks", self.schedule.name);
        }
    }

    /// Does nothing if the step's message has not come.
    fn try_step(&mut self, rank: usize, block: &Block, step: &Step) -> Option<()> {
        let read = |machine: &Self, at| {
            machine.memory[rank][machine.chunks(rank, at, step.count)].to_vec()
        };
        let mut value = match step.kind {
            StepKind::Nop => return Some(()),
            StepKind::Send { src } | StepKind::Copy { src, .. } => read(self, src),
            StepKind::Reduce { dst, .. } => read(self, dst),
            _ => {
                let connection = (block.recv?.index(), rank, block.channel);
                let sent = self.in_flight.get_mut(&connection)?.pop_front()?;
                let received = |term| self.terms.add(Term::Received(term));
                sent.into_iter().map(received).collect()
            }
        };
        if let StepKind::Reduce { src, .. }
        | StepKind::RecvReduceSend { src }
        | StepKind::RecvReduceCopy { src, .. }
        | StepKind::RecvReduceCopySend { src, .. } = step.kind
        {
            for (term, other) in value.iter_mut().zip(read(self, src)) {
                *term = self.terms.add(Term::Sum(*term, other));
            }
        }
        if let Some(dst) = step.kind.destination() {
            let chunks = self.chunks(rank, dst, step.count);
            self.memory[rank][chunks].copy_from_slice(&value);
        }
        if step.kind.sends() {
            let connection = (rank, block.send?.index(), block.channel);
            let queue = self.in_flight.entry(connection).or_default();
            queue.push_back(value);
        }
        Some(())
    }
}

/// A wait ends once the other block has finished a step that publishes, at or after the one named.
fn may_start(step: &Step, blocks: &[Block], done: &[usize]) -> bool {
    step.dependency.is_none_or(|awaited| {
        let other = awaited.block as usize;
        let finished = blocks[other].steps[..done[other]].iter();
        finished
            .skip(awaited.step as usize)
            .any(|step| step.publishes)
    })
}
