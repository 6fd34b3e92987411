//! Binary trees, which reach every rank in a logarithmic number of hops. Each node has a tree of its
//! ranks, and their roots form a tree of the nodes. In both, positions are counted from the root,
//! and a position's height is its number of trailing zeros. So odd positions are leaves, and each
//! subtree is a run of neighbours. Reduce sums towards the root and broadcast copies away from it.
//! All-reduce does both, on two trees that carry half the data each. Their roots are one node and
//! one rank apart, which makes the leaves of one the inner ranks of the other and evens out the
//! traffic. It also sums the halves in different orders, so a request can ask for one tree.

use super::{Build, ChannelPart};
use crate::ir::Chunk;

/// The most trees in an all-reduce.
pub const TREES: u32 = 2;

pub fn all_reduce(builder: &mut dyn Build, channel: ChannelPart) {
    for half in 0..channel.trees {
        if half > 0 {
            builder.end_channel();
        }
        let nodes = &channel.nodes.turned(half as usize, half as usize);
        let (root, chunk) = (nodes.members()[0][0], channel.chunk(half));
        let tree = ChannelPart {
            nodes,
            root,
            ..channel
        };
        sum_upwards(builder, tree, chunk, Chunk::output);
        copy_downwards(builder, tree, chunk);
    }
}

pub fn reduce(builder: &mut dyn Build, channel: ChannelPart) {
    let partial = |rank, chunk| match rank {
        _ if rank == channel.root => Chunk::output(rank, chunk),
        _ => Chunk::scratch(rank, chunk),
    };
    sum_upwards(builder, channel, channel.chunk(0), partial);
}

pub fn broadcast(builder: &mut dyn Build, channel: ChannelPart) {
    let (root, chunk) = (channel.root, channel.chunk(0));
    builder.copy(Chunk::input(root, chunk), Chunk::output(root, chunk));
    copy_downwards(builder, channel, chunk);
}

/// Sums `chunk` of all inputs into the root's output, keeping each rank's sum in `partial`.
fn sum_upwards(
    builder: &mut dyn Build,
    channel: ChannelPart,
    chunk: u32,
    partial: impl Fn(u32, u32) -> Chunk,
) {
    let mut sums: Vec<_> = (0..channel.ranks).map(|r| Chunk::input(r, chunk)).collect();
    for level in levels(channel) {
        for (child, parent) in level {
            let sum = partial(parent, chunk);
            builder.add(sums[child as usize], sums[parent as usize], sum);
            sums[parent as usize] = sum;
        }
        builder.end_round();
    }
    builder.copy(
        sums[channel.root as usize],
        Chunk::output(channel.root, chunk),
    );
}

/// Copies `chunk` of the root's output into every other.
fn copy_downwards(builder: &mut dyn Build, channel: ChannelPart, chunk: u32) {
    for level in levels(channel).into_iter().rev() {
        for (child, parent) in level {
            builder.copy(Chunk::output(parent, chunk), Chunk::output(child, chunk));
        }
        builder.end_round();
    }
}

/// For each height from the leaves up, its ranks with their parents.
fn levels(channel: ChannelPart) -> Vec<Vec<(u32, u32)>> {
    let nodes = channel.nodes.members();
    let heights = |count: usize| 0..count.next_power_of_two().ilog2();
    let within = heights(nodes.iter().map(Vec::len).fold(1, usize::max)).map(|height| {
        nodes
            .iter()
            .flat_map(|ranks| level(ranks, height))
            .collect()
    });
    let roots: Vec<_> = nodes.iter().map(|ranks| ranks[0]).collect();
    let between = heights(roots.len()).map(|height| level(&roots, height).collect());
    within.chain(between).collect()
}

/// The ranks at `height` in the tree of `ranks`, with their parents.
fn level(ranks: &[u32], height: u32) -> impl Iterator<Item = (u32, u32)> {
    let bit = 1 << height;
    (bit..ranks.len()).step_by(2 * bit).map(move |child| {
        // The parent is whichever of `child + bit` and `child - bit` is one level higher, or else
        // the latter if there is no such position.
        let above = ranks.get((child - bit) | (2 * bit));
        (ranks[child], *above.unwrap_or(&ranks[child - bit]))
    })
}
