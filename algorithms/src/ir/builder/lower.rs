//! Turns one rank's actions into steps, with the dependencies that keep their order.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashMapExt};

use super::blocks::{Action, assign, forwards};
use crate::ir::{Block, Buffer, Dependency, Location, Program, Step, StepKind};

/// `starts` are the chunks of the larger buffer at which input and output begin in place.
pub fn program(actions: &[Action], starts: [u32; 2]) -> Program {
    let (blocks, homes) = assign(actions);
    let mut lowering = Lowering {
        blocks,
        starts,
        uses: HashMap::new(),
        awaited: HashMap::new(),
    };
    let is_kept = kept_results(actions);
    let mut index = 0;
    while let Some(action) = actions.get(index) {
        let is_fused = (actions.get(index + 1))
            .is_some_and(|next| forwards(action, next) && homes[index] == homes[index + 1]);
        let kind = match action.kind {
            StepKind::Recv { dst } if is_fused => StepKind::RecvCopySend { dst },
            StepKind::RecvReduceCopy { src, dst } if is_fused && is_kept[index + 1] => {
                StepKind::RecvReduceCopySend { src, dst }
            }
            StepKind::RecvReduceCopy { src, .. } if is_fused => StepKind::RecvReduceSend { src },
            unfused => unfused,
        };
        lowering.append(homes[index] as u32, kind);
        index += 1 + usize::from(is_fused);
    }
    let mut program = Program {
        blocks: lowering.blocks,
        ..Program::default()
    };
    program.scratch_chunks = program.scratch_used();
    program
}

/// For each action, whether a later one or the caller still needs the chunk that it reads.
fn kept_results(actions: &[Action]) -> Vec<bool> {
    let mut is_needed = HashMap::new();
    let mut is_kept = vec![false; actions.len()];
    for (action, is_kept) in actions.iter().zip(&mut is_kept).rev() {
        if let Some(dst) = action.kind.destination() {
            is_needed.insert(dst, matches!(action.kind, StepKind::Reduce { .. }));
        }
        if let Some(src) = action.kind.source() {
            *is_kept = (is_needed.insert(src, true)).unwrap_or(src.buffer != Buffer::Scratch);
        }
    }
    is_kept
}

/// The steps that have touched a chunk since it was last written, that write included.
#[derive(Default)]
struct ChunkHistory {
    writer: Option<Dependency>,
    readers: Vec<Dependency>,
}

struct Lowering {
    blocks: Vec<Block>,
    starts: [u32; 2],
    uses: HashMap<Location, ChunkHistory>,
    /// For a block and another, the latest step of the other that it has waited for.
    awaited: HashMap<(u32, u32), u32>,
}

impl Lowering {
    fn append(&mut self, block: u32, kind: StepKind) {
        let mut waits = self.waits(block, kind);
        let last_wait = waits.pop();
        for wait in waits {
            self.push(block, StepKind::Nop, Some(wait));
        }
        let this = self.push(block, kind, last_wait);
        if let Some(src) = kind.source() {
            self.uses.entry(src).or_default().readers.push(this);
        }
        if let Some(dst) = kind.destination() {
            let uses = self.uses.entry(dst).or_default();
            uses.writer = Some(this);
            uses.readers.clear();
        }
    }

    /// The steps of other blocks that a new step of `block` conflicts with, in either placement.
    fn waits(&self, block: u32, kind: StepKind) -> Vec<Dependency> {
        let mut latest = BTreeMap::new();
        let mut follow = |location: Option<Location>, readers_too: bool| {
            let Some(uses) = location.and_then(|at| self.uses.get(&at)) else {
                return;
            };
            let readers = if readers_too { &uses.readers[..] } else { &[] };
            for earlier in uses.writer.iter().chain(readers) {
                let awaited = self.awaited.get(&(block, earlier.block));
                if earlier.block != block && awaited < Some(&earlier.step) {
                    let step = latest.entry(earlier.block).or_default();
                    *step = earlier.step.max(*step);
                }
            }
        };
        let (src, dst) = (kind.source(), kind.destination());
        let [src_alias, dst_alias] = [src, dst].map(|at| self.alias(at?));
        let copies_onto_itself = matches!(kind, StepKind::Copy { .. }) && dst_alias == src;
        follow(src, false);
        follow(src_alias, false);
        follow(dst, true);
        follow(dst_alias, !copies_onto_itself);
        let waits = latest.into_iter();
        waits
            .map(|(block, step)| Dependency { block, step })
            .collect()
    }

    /// The other name that a chunk may have in place.
    fn alias(&self, location: Location) -> Option<Location> {
        let [input, output] = self.starts;
        let (other, from, to) = match location.buffer {
            Buffer::Input => (Buffer::Output, input, output),
            Buffer::Output => (Buffer::Input, output, input),
            Buffer::Scratch => return None,
        };
        Some(other.at((from + location.chunk).checked_sub(to)?))
    }

    fn push(&mut self, block: u32, kind: StepKind, dependency: Option<Dependency>) -> Dependency {
        if let Some(on) = dependency {
            self.blocks[on.block as usize].steps[on.step as usize].publishes = true;
            self.awaited.insert((block, on.block), on.step);
        }
        let steps = &mut self.blocks[block as usize].steps;
        let step = steps.len() as u32;
        steps.push(Step::new(kind, dependency));
        Dependency { block, step }
    }
}
