//! Turns operations that run one after another into blocks that may run at once.
//!
//! Each step lands in a random block that can take it, and waits for the earlier steps of its rank
//! that touch the same chunks.

use std::collections::{BTreeMap, HashMap};

use fastrand::Rng;
use oxccl::algorithms::{Block, Buffer, Dependency, Location, Rank, Schedule, Step, StepKind};

/// Chunks by rank, whether they are scratch, and place when input and output overlap.
type Cell = (u32, bool, u32);

pub(super) struct Lowering {
    pub schedule: Schedule,
    rng: Rng,
    /// The last step to write each chunk, and then those that have read it since.
    accesses: HashMap<Cell, Vec<(Dependency, bool)>>,
}

impl Lowering {
    pub fn new(schedule: Schedule, rng: Rng) -> Self {
        Self {
            schedule,
            rng,
            accesses: HashMap::new(),
        }
    }

    /// Adds a copy or a reduction within one rank.
    pub fn local(&mut self, rank: u32, kind: StepKind, count: u32) {
        let blocks = &mut self.schedule.programs[rank as usize].blocks;
        let block = self.rng.usize(..=blocks.len());
        if block == blocks.len() {
            blocks.push(Block::default());
        }
        self.append(rank, block, kind, count);
    }

    /// Adds steps of distinct ranks, each of which receives from the one before.
    pub fn chain(&mut self, hops: &[(u32, StepKind)], count: u32) {
        let peers = |at: usize| {
            let rank_at = |index: usize| hops.get(index).map(|&(rank, _)| Rank(rank));
            (at.checked_sub(1).and_then(rank_at), rank_at(at + 1))
        };
        let first = self.rng.u32(..2);
        let fits = |channel: &u32| {
            let mut hops = hops.iter().enumerate();
            hops.all(|(at, &(rank, _))| !self.takers(rank, *channel, peers(at)).is_empty())
        };

        let channel = (first..).find(fits).unwrap();
        self.schedule.channels = self.schedule.channels.max(channel + 1);
        for (at, &(rank, kind)) in hops.iter().enumerate() {
            let (recv, send) = peers(at);
            let takers = self.takers(rank, channel, (recv, send));
            let id = self.rng.choice(takers).unwrap();
            let blocks = &mut self.schedule.programs[rank as usize].blocks;
            blocks.resize_with(blocks.len().max(id + 1), Block::default);
            let block = &mut blocks[id];
            (block.recv, block.send) = (recv.or(block.recv), send.or(block.send));
            block.channel = channel;
            self.append(rank, id, kind, count);
        }
    }

    /// The blocks that could take a step with these peers, a new one included. A connection has
    /// one block at each end.
    fn takers(&self, rank: u32, channel: u32, peers: (Option<Rank>, Option<Rank>)) -> Vec<usize> {
        let blocks = &self.schedule.programs[rank as usize].blocks;
        let end_suits = |id: usize, wanted: Option<Rank>, end: fn(&Block) -> Option<Rank>| {
            let owns = |block: &Block| block.channel == channel && end(block) == wanted;
            let is_free = || blocks.get(id).is_none_or(|block| end(block).is_none());
            let owner = blocks.iter().position(owns);
            wanted.is_none() || owner.map_or_else(is_free, |owner| owner == id)
        };
        let suits = |&id: &usize| {
            blocks.get(id).is_none_or(|block| block.channel == channel)
                && end_suits(id, peers.0, |block| block.recv)
                && end_suits(id, peers.1, |block| block.send)
        };
        (0..=blocks.len()).filter(suits).collect()
    }

    fn cells(&self, rank: u32, first: Location, count: u32) -> impl Iterator<Item = Cell> + use<> {
        let (input, output) = self.schedule.collective.in_place_starts(rank as usize);
        let share = match first.buffer {
            Buffer::Input => input as u32,
            Buffer::Output => output as u32,
            Buffer::Scratch => 0,
        };
        let start = share * self.schedule.share_chunks() + first.chunk;
        (start..start + count).map(move |chunk| (rank, first.buffer == Buffer::Scratch, chunk))
    }

    fn append(&mut self, rank: u32, block: usize, kind: StepKind, count: u32) {
        let operands = [(kind.source(), false), (kind.destination(), true)];
        let mut touched = Vec::new();
        for (first, writes) in operands {
            let cells = first.into_iter().flat_map(|at| self.cells(rank, at, count));
            touched.extend(cells.map(|cell| (cell, writes)));
        }
        let mut waits: BTreeMap<u32, u32> = BTreeMap::new();
        for (cell, writes) in &touched {
            for (earlier, wrote) in self.accesses.get(cell).into_iter().flatten() {
                if (*writes || *wrote) && earlier.block as usize != block {
                    let step = waits.entry(earlier.block).or_default();
                    *step = earlier.step.max(*step);
                }
            }
        }

        let blocks = &mut self.schedule.programs[rank as usize].blocks;
        let step = |kind, count, wait: Option<(u32, u32)>| Step {
            kind,
            count,
            dependency: wait.map(|(block, step)| Dependency { block, step }),
            publishes: false,
            line: 0,
        };
        for (&other, &position) in &waits {
            blocks[other as usize].steps[position as usize].publishes = true;
        }
        let (last_wait, steps) = (waits.pop_last(), &mut blocks[block].steps);
        steps.extend(
            waits
                .into_iter()
                .map(|wait| step(StepKind::Nop, 0, Some(wait))),
        );
        let this = Dependency {
            block: block as u32,
            step: steps.len() as u32,
        };
        steps.push(step(kind, count, last_wait));

        for (cell, writes) in touched {
            let accesses = self.accesses.entry(cell).or_default();
            accesses.retain(|_| !writes);
            accesses.push((this, writes));
        }
    }
}
