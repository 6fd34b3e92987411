//! Recognises a right program that MSCCLang's `instances` has laid out wrongly.
//!
//! MSCCLang gives each instance a run of channels and its own scratch, and moves its steps within
//! the input and the output by one of two rules. Neither is checked, and each fails for some
//! programs. A hint needs every instance to pass the verifier once that move is undone, so nothing
//! but the layout can be at fault.

use foldhash::HashSet;

use super::prove;
use crate::ir::{
    Block, Buffer, Collective, Finding, Location, Program, Refusal, Schedule, Verdict,
};

/// Where instance i of n has a step on `count` chunks from `index`, in a buffer of `length` chunks.
#[derive(Clone, Copy)]
enum Layout {
    /// At `index * n + i * count`. Steps of different counts then give one chunk to two instances.
    Interleaved,
    /// At `i * length + index`, which runs across the shares of different ranks.
    Batched,
}

/// Advice for a refused schedule, if the layout of its instances is its only fault.
pub fn hint(schedule: &Schedule, refusal: &Refusal) -> Option<Finding> {
    if !matches!(refusal.verdict(), Verdict::Race | Verdict::WrongResult) {
        return None;
    }
    let blocks = || schedule.programs.iter().map(|program| &program.blocks);
    let channels = blocks().flatten().map(|block| block.channel).max()? + 1;
    let fewest_blocks = blocks().map(Vec::len).min()? as u32;
    let divides = |&count: &u32| {
        channels.is_multiple_of(count) && schedule.share_chunks().is_multiple_of(count)
    };
    let counts = (2..=fewest_blocks.min(channels)).rev().filter(divides);
    let mut guesses = counts.flat_map(|count| {
        [Layout::Interleaved, Layout::Batched].map(|layout| Instances {
            schedule,
            count,
            channels: channels / count,
            layout,
        })
    });
    let found = guesses.find(|guess| guess.prove_each().is_some())?;
    Some(Finding::new(0, found.advice()))
}

/// A guess at how a schedule was replicated.
struct Instances<'a> {
    schedule: &'a Schedule,
    count: u32,
    /// The channels of each.
    channels: u32,
    layout: Layout,
}

impl Instances<'_> {
    fn prove_each(&self) -> Option<()> {
        let (mut taken, mut root) = (HashSet::default(), None);
        for instance in 0..self.count {
            let mut programs = Vec::new();
            for (rank, program) in self.schedule.programs.iter().enumerate() {
                let (program, scratch) = self.program(program, instance)?;
                let mut scratch = scratch.into_iter();
                scratch.all(|at| taken.insert((rank, at))).then_some(())?;
                programs.push(program);
            }
            let alone = Schedule {
                name: String::new(),
                chunks: self.schedule.chunks / self.count,
                programs,
                ..*self.schedule
            };
            let own = prove(&alone).ok()?.root;
            (*root.get_or_insert(own) == own).then_some(())?;
        }
        Some(())
    }

    /// One instance's part of a rank as it was before replication, and the scratch that it has now.
    fn program(&self, whole: &Program, instance: u32) -> Option<(Program, Vec<u32>)> {
        let is_own = |(_, block): &(u32, &Block)| block.channel / self.channels == instance;
        let own = (0..).zip(&whole.blocks).filter(is_own);
        let (ids, mut blocks): (Vec<u32>, Vec<_>) = own.map(|(id, it)| (id, it.clone())).unzip();
        (blocks.len() * self.count as usize == whole.blocks.len()).then_some(())?;

        let mut scratch = Vec::new();
        for step in blocks.iter().flat_map(|block| &block.steps) {
            let operands = step.kind.operands();
            let in_scratch = operands.filter(|at| at.buffer == Buffer::Scratch);
            scratch.extend(in_scratch.flat_map(|at| at.chunk..at.chunk + step.count));
        }
        scratch.sort_unstable();
        scratch.dedup();

        for step in blocks.iter_mut().flat_map(|block| &mut block.steps) {
            if let Some(dependency) = &mut step.dependency {
                dependency.block = ids.binary_search(&dependency.block).ok()? as u32;
            }
            let mut fits = true;
            step.kind = step.kind.map_operands(|at| {
                let chunk = match at.buffer {
                    Buffer::Scratch => Some(scratch.partition_point(|&it| it < at.chunk) as u32),
                    _ => self.index(at, step.count, instance),
                };
                fits &= chunk.is_some();
                at.buffer.at(chunk.unwrap_or(0))
            });
            fits.then_some(())?;
        }
        let program = Program {
            scratch_chunks: scratch.len() as u32,
            blocks,
            copies: Vec::new(),
        };
        Some((program, scratch))
    }

    /// The index that the layout has turned into `at`.
    fn index(&self, at: Location, count: u32, instance: u32) -> Option<u32> {
        match self.layout {
            Layout::Interleaved => {
                let first = at.chunk.checked_sub(instance.checked_mul(count)?)?;
                (first.is_multiple_of(self.count)).then_some(first / self.count)
            }
            Layout::Batched => {
                let length = match at.buffer {
                    Buffer::Input => self.schedule.input_chunks(),
                    _ => self.schedule.output_chunks(),
                };
                at.chunk.checked_sub(instance * (length / self.count))
            }
        }
    }

    fn advice(&self) -> String {
        let (count, collective) = (self.count, self.schedule.collective);
        let single = "move one chunk at a time in the input and the output";
        let can_batch = collective != Collective::Custom
            && self.schedule.share_chunks() == self.schedule.chunks;
        let (cause, remedy) = match self.layout {
            Layout::Interleaved => (
                "interleaved_replication=True, its default, misplaces steps of several chunks"
                    .into(),
                match can_batch {
                    true => "Pass interleaved_replication=False".into(),
                    false => format!("Use one instance, or {single}"),
                },
            ),
            Layout::Batched => (
                format!("interleaved_replication=False mixes up the ranks' shares of {collective}"),
                format!("Use one instance, or pass True and {single}"),
            ),
        };
        format!(
            "hint: each of its {count} instances is right alone, but MSCCLang's {cause}. {remedy}"
        )
    }
}
