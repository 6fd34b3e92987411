//! Runs a schedule's steps as written, on real values, one at a time.
//!
//! It shares nothing with the verifier's data flow or with the compiler, so it can judge both.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use oxccl::Collective;
use oxccl::algorithms::{Block, Buffer, Location, Schedule, Step, StepKind};

use crate::Case;

/// Each rank's output, given its input and what its output held before.
pub(crate) fn by_steps(
    schedule: &Schedule,
    case: &Case,
    inputs: &[Vec<u8>],
    prior_outputs: &[Vec<u8>],
) -> Vec<Vec<u8>> {
    let chunks = schedule.share_chunks() as usize;
    let chunk_bytes = match schedule.collective {
        Collective::Custom => case.count.div_ceil(chunks) * case.data_type.size(),
        _ => case.share_bytes().div_ceil(chunks).next_multiple_of(16),
    };
    let mut machine = Machine {
        schedule,
        case,
        chunk_bytes,
        memory: Vec::new(),
        in_flight: HashMap::new(),
    };
    for (rank, program) in schedule.programs.iter().enumerate() {
        let all_chunks = 2 * schedule.chunks + program.scratch_chunks;
        let mut memory = vec![0; all_chunks as usize * chunk_bytes];
        // In place, the input takes the output's memory.
        for (buffer, data) in [(Buffer::Output, prior_outputs), (Buffer::Input, inputs)] {
            for (index, share) in data[rank].chunks(case.share_bytes()).enumerate() {
                memory[machine.share(rank, buffer, index)].copy_from_slice(share);
            }
        }
        machine.memory.push(memory);
    }
    machine.run();
    let output = |(rank, memory): (usize, &Vec<u8>)| {
        let shares = 0..schedule.collective.output_shares(schedule.ranks());
        let shares = shares.map(|index| &memory[machine.share(rank, Buffer::Output, index)]);
        shares.collect::<Vec<_>>().concat()
    };
    machine.memory.iter().enumerate().map(output).collect()
}

struct Machine<'a> {
    schedule: &'a Schedule,
    case: &'a Case,
    chunk_bytes: usize,
    /// For each rank: input, output and scratch. Each share is padded to whole chunks.
    memory: Vec<Vec<u8>>,
    /// Messages by sender, receiver and channel.
    in_flight: HashMap<(usize, usize, u32), VecDeque<Vec<u8>>>,
}

impl Machine<'_> {
    fn bytes(&self, rank: usize, first: Location, count: u32) -> Range<usize> {
        let schedule = self.schedule;
        let (input_share, output_share) = schedule.collective.in_place_starts(rank);
        let start = match (first.buffer, schedule.out_of_place) {
            (Buffer::Input, true) => 0,
            (Buffer::Output, true) => schedule.chunks,
            (Buffer::Input, false) => input_share as u32 * schedule.share_chunks(),
            (Buffer::Output, false) => output_share as u32 * schedule.share_chunks(),
            (Buffer::Scratch, _) => 2 * schedule.chunks,
        };
        let start = (start + first.chunk) as usize * self.chunk_bytes;
        start..start + count as usize * self.chunk_bytes
    }

    /// A share without its padding.
    fn share(&self, rank: usize, buffer: Buffer, index: usize) -> Range<usize> {
        let chunk = index as u32 * self.schedule.share_chunks();
        let start = self.bytes(rank, Location { buffer, chunk }, 0).start;
        start..start + self.case.share_bytes()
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
        let read =
            |machine: &Self, at| machine.memory[rank][machine.bytes(rank, at, step.count)].to_vec();
        let mut value = match step.kind {
            StepKind::Nop => return Some(()),
            StepKind::Send { src } | StepKind::Copy { src, .. } => read(self, src),
            StepKind::Reduce { dst, .. } => read(self, dst),
            _ => {
                let connection = (block.recv?.index(), rank, block.channel);
                self.in_flight.get_mut(&connection)?.pop_front()?
            }
        };
        if let StepKind::Reduce { src, .. }
        | StepKind::RecvReduceSend { src }
        | StepKind::RecvReduceCopy { src, .. }
        | StepKind::RecvReduceCopySend { src, .. } = step.kind
        {
            let Case { op, data_type, .. } = *self.case;
            op.combine(data_type, &mut value, &read(self, src));
        }
        if let Some(dst) = step.kind.destination() {
            let bytes = self.bytes(rank, dst, step.count);
            self.memory[rank][bytes].copy_from_slice(&value);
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
