//! The tree that one chunk takes between a root and all ranks. Copies go down it, and sums go up.
//!
//! On two levels, the ranks in one place of each node are a *rail*, since they have the same network
//! device. A span crosses the network on one rail and once for each node, so a collective uses
//! all devices by giving each rail a span.

use super::{Build, ChannelPart};
use crate::ir::Chunk;

/// How the first of some ranks reaches the others.
#[derive(Clone, Copy)]
pub enum Shape {
    Chain,
    /// Two chains, which go round the ranks in opposite directions.
    BothWays,
    /// A binary tree. A position's height is its number of trailing zeros, so odd positions are
    /// leaves, each subtree is a run of neighbours, and the root has one child.
    Tree,
    Star,
    /// A star to the next few ranks, the [`helpers`], of which each serves one or two of the rest.
    TwoSteps,
}

/// How many of so many `ranks` pass a chunk on in [`Shape::TwoSteps`].
pub fn helpers(ranks: usize) -> usize {
    ((ranks - 1) / 2).max(1)
}

/// Parents with their children, for each round from the root outwards.
pub type Rounds = Vec<Vec<(u32, u32)>>;

impl Shape {
    pub fn rounds(self, ranks: &[u32]) -> Rounds {
        let heights = 0..ranks.len().next_power_of_two().ilog2();
        match self {
            Self::Chain => ranks.windows(2).map(|it| vec![(it[0], it[1])]).collect(),
            Self::BothWays => (1..=ranks.len() / 2)
                .map(|it| both_ways(ranks, it))
                .collect(),
            Self::Tree => heights.rev().map(|height| level(ranks, height)).collect(),
            Self::Star => vec![ranks[1..].iter().map(|&rank| (ranks[0], rank)).collect()],
            Self::TwoSteps => two_steps(ranks),
        }
    }
}

fn two_steps(ranks: &[u32]) -> Rounds {
    let (first, rest) = ranks.split_at(ranks.len().min(1 + helpers(ranks.len())));
    let parents = first[1..].iter().copied().cycle();
    let mut rounds = Shape::Star.rounds(first);
    rounds.push(parents.zip(rest.iter().copied()).collect());
    rounds
}

/// The ranks that are so many `hops` from the first, each behind its parent.
fn both_ways(ranks: &[u32], hops: usize) -> Vec<(u32, u32)> {
    let back = ranks.len() - hops;
    let backwards = (back > hops).then(|| (ranks[(back + 1) % ranks.len()], ranks[back]));
    let forwards = (ranks[hops - 1], ranks[hops]);
    [forwards].into_iter().chain(backwards).collect()
}

/// The ranks at `height` in the binary tree of `ranks`, each behind its parent.
fn level(ranks: &[u32], height: u32) -> Vec<(u32, u32)> {
    let bit = 1 << height;
    let edge = |child: usize| {
        // The parent is whichever of `child + bit` and `child - bit` is one level higher, or else
        // the latter if there is no such position.
        let above = ranks.get((child - bit) | (2 * bit));
        (*above.unwrap_or(&ranks[child - bit]), ranks[child])
    };
    (bit..ranks.len()).step_by(2 * bit).map(edge).collect()
}

pub struct Span {
    root: u32,
    rounds: Rounds,
}

impl Span {
    /// The span that reaches only its root.
    pub fn new(root: u32) -> Self {
        let rounds = Vec::new();
        Self { root, rounds }
    }

    /// Goes on from the first rank of each of `groups` to its others.
    pub fn then(mut self, shape: Shape, groups: impl IntoIterator<Item = Vec<u32>>) -> Self {
        let start = self.rounds.len();
        for ranks in groups {
            for (index, round) in (start..).zip(shape.rounds(&ranks)) {
                match self.rounds.get_mut(index) {
                    Some(others) => others.extend(round),
                    None => self.rounds.push(round),
                }
            }
        }
        self
    }

    /// Copies `chunk` of the root's input into every output.
    pub fn broadcast(&self, builder: &mut dyn Build, chunk: u32) {
        let root = self.root;
        builder.copy(Chunk::input(root, chunk), Chunk::output(root, chunk));
        self.copy_downwards(builder, chunk);
    }

    /// Sums `chunk` of all inputs into the root's output.
    pub fn reduce(&self, builder: &mut dyn Build, channel: ChannelPart, chunk: u32) {
        self.sum_upwards(builder, channel, chunk, |rank, chunk| match rank {
            _ if rank == self.root => Chunk::output(rank, chunk),
            _ => Chunk::scratch(rank, chunk),
        });
    }

    /// Sums `chunk` of all inputs into every output.
    pub fn all_reduce(&self, builder: &mut dyn Build, channel: ChannelPart, chunk: u32) {
        self.sum_upwards(builder, channel, chunk, Chunk::output);
        self.copy_downwards(builder, chunk);
    }

    /// Sums `chunk` of all inputs into the root's output, keeping each rank's sum in `partial`.
    fn sum_upwards(
        &self,
        builder: &mut dyn Build,
        channel: ChannelPart,
        chunk: u32,
        partial: impl Fn(u32, u32) -> Chunk,
    ) {
        let mut sums: Vec<_> = (0..channel.ranks).map(|r| Chunk::input(r, chunk)).collect();
        for round in self.rounds.iter().rev() {
            for &(parent, child) in round {
                let sum = partial(parent, chunk);
                builder.add(sums[child as usize], sums[parent as usize], sum);
                sums[parent as usize] = sum;
            }
            builder.end_round();
        }
        builder.copy(sums[self.root as usize], Chunk::output(self.root, chunk));
    }

    /// Copies `chunk` of the root's output into every other.
    fn copy_downwards(&self, builder: &mut dyn Build, chunk: u32) {
        for round in &self.rounds {
            for &(parent, child) in round {
                builder.copy(Chunk::output(parent, chunk), Chunk::output(child, chunk));
            }
            builder.end_round();
        }
    }
}
